from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from halves import Normed, error, in_its_own_types, parsed
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel
from support import check

import zoo
from zoo.validate.backends.onnx.session import OnnxRuntime

X = np.float32([[300, 1e-4, 0.1, -7], [1.5, -2049, 3, 0.3]])
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
SQUARE = "s = Mul(h, h) r = Sqrt(s)"
FUNCTION = f'<domain: "own", opset_import: ["" : 20]> size (h) => (r) {{ {SQUARE} }}'
BODIES = {
    "overflow and underflow": SQUARE,
    "a sum that absorbs": "k = Constant<value_int = 2048>() f = CastLike(k, h) a = Add(h, f) r = Sub(a, f)",
    "a cast there and back": "w = Cast<to = 1>(h) s = Mul(w, w) n = Cast<to = 10>(s) b = Cast<to = 1>(n)"
    " q = Sqrt(b) r = Cast<to = 10>(q)",
    "a product": "t = Transpose(h) p = MatMul(t, h) q = Abs(p) o = Sqrt(q) r = Sqrt(o)",
    "a branch": "c = Constant<value = bool {1}>() r = If(c) <then_branch = a () => (float16[2, 4] p)"
    " { s = Mul(h, h) p = Sqrt(s) }, else_branch = b () => (float16[2, 4] q) { q = Abs(h) }>",
    "a loop": "n = Constant<value = int64 {2}>() on = Constant<value = bool {1}>() r = Loop(n, on, h) <body = b"
    " (int64 i, bool c, float16[2, 4] g) => (bool d, float16[2, 4] p) { d = Identity(c) s = Mul(g, g) p = Sqrt(s) }>",
    "a function": "r = own.size(h)",
    "a sequence": "l = SplitToSequence(h) j = ConcatFromSequence<axis = 0>(l) s = Mul(j, j) r = Sqrt(s)",
}


def saved(body):
    text = f"(float[2, 4] x) => (float[N, 4] y) {{ h = Cast<to = 10>(x) {body} y = Cast<to = 1>(r) }}"
    onnx.save(graph := parsed(text, FUNCTION), "a.onnx")
    return graph


@pytest.mark.parametrize("case", BODIES)
def test_it_rounds_as_onnx_reference_does(case):
    expected = in_its_own_types(saved(BODIES[case]), x=X)
    runtime = OnnxRuntime(Path("a.onnx"))
    np.testing.assert_array_equal(runtime.compute({"x": X})[0], expected)
    assert not np.allclose(runtime.float_copy().compute({"x": X})[0], expected, rtol=1e-2)


def test_an_operator_of_the_runtimes_own_is_rounded_too():
    graph = saved("g = com.microsoft.Gelu(h) s = Mul(g, g) r = Sqrt(s)")
    graph.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    onnx.save(graph, "a.onnx")
    assert OnnxRuntime(Path("a.onnx")).compute({"x": X})[0][0, 0] == np.inf


def test_float16_beside_integers_is_rounded_too():
    saved(f"{SQUARE} codes, scale, zero = DynamicQuantizeLinear(x)")
    runtime = OnnxRuntime(Path("a.onnx"))
    assert runtime.arithmetic == "int8" and runtime.compute({"x": X})[0][0, 0] == np.inf


def stock_float16(model, x):
    torch.onnx.export(model, (x,), "full.onnx", dynamo=False, input_names=["x"], dynamic_axes={"x": {0: "n"}})
    graph = OnnxModel(convert_float_to_float16(onnx.load("full.onnx"), keep_io_types=True))
    graph.topological_sort()
    return graph.model


@pytest.mark.parametrize("side_file", [False, True])
@pytest.mark.parametrize(("size", "works"), [(1, True), (800, False), (1e-4, False)])
def test_another_tools_graph_is_judged_in_float16(size, works, side_file):
    model, x = Normed(size, 0).eval(), torch.randn(8, 16)
    graph = stock_float16(model, x)
    exact = model(x).detach()
    assert (error(in_its_own_types(graph, x=x.numpy()), exact) < 1e-2) == works
    onnx.save(graph, "half.onnx", save_as_external_data=side_file, size_threshold=100)
    plain = onnxruntime.InferenceSession("half.onnx", providers=["CPUExecutionProvider"])
    assert error(plain.run(None, {"x": x.numpy()})[0], exact) < 1e-2
    report = zoo.validate_model(model, inputs=x, candidate="half.onnx", device="cpu")
    assert report.passed == works, report.summary
    assert any("can't hold" in note and "Mul" in note for note in report.notes) == (size == 800)


@pytest.mark.parametrize(("size", "epsilon"), [(2**-8, 1e-5), (64**-0.25, 1)])
def test_a_constant_that_rounds_to_few_bits_is_no_fault(size, epsilon):
    model, x = Normed(size, epsilon).eval(), torch.randn(8, 16)
    onnx.save(stock_float16(model, x), "half.onnx")
    report = zoo.validate_model(model, inputs=x, candidate="half.onnx", device="cpu")
    assert report.passed and check(report, "inference.float32 outputs").error > 1e-5, report.summary


@pytest.mark.parametrize("node", ["ReduceSum(h)", "MatMul(h, t)", "Gemm(h, t)"])
def test_a_sum_inside_a_node_does_not_stall(node):
    body = f"h = Cast<to = 10>(x) t = Transpose(h) r = {node} y = Cast<to = 1>(r)"
    onnx.save(parsed(f"(float[1, 8192] x) => (float[1, 1] y) {{ {body} }}"), "a.onnx")
    assert OnnxRuntime(Path("a.onnx")).compute({"x": np.ones((1, 8192), "f4")})[0] == 8192
