"""`zoo convert a.onnx b.onnx`, with no source."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import every_node, in_onnx_runtime, noise, written
from onnx import helper, numpy_helper

import zoo

NET = """g (float[BATCH,4,8,8] x) => (float[BATCH,10] y) {
    c = Conv(x, k) r = Relu(c) f = Reshape(r, flat) h = MatMul(f, w) t = Tanh(h) y = Gemm<transB=1>(t, v, b) }"""
BRANCH = """g (float[N,32] x) => (float[N,32] y) { y = If(yes) <
    then_branch = one () => (float[N,32] a) { h = MatMul(x, w) a = Tanh(h) },
    else_branch = other () => (float[N,32] b) { b = Sigmoid(x) }> }"""
MODES = {
    "fp16": ({"dtype": "fp16"}, "Cast"),
    "int8-weights": ({"quantize": "int8-weights"}, "DequantizeLinear"),
    "int8-dynamic": ({"quantize": "int8-dynamic"}, "MatMulInteger"),
    "int8-static": ({"quantize": "int8-static", "inputs": noise(40, 4, 8, 8)}, "QuantizeLinear"),
    "int4-weights": ({"quantize": "int4-weights", "keep_float": "make_h", "min_agreement": 0.3}, "MatMulNBits"),
}


def net(batch="N", opset=18):
    weights = {"k": noise(8, 4, 3, 3) / 6, "w": noise(288, 32) / 20, "v": noise(10, 32), "b": 3 * noise(10)}
    flat = np.array([-1 if batch == "N" else 1, 288])
    return written(NET.replace("BATCH", batch), opset=opset, flat=flat, **weights)


def as_paddle_writes_it():
    """An old opset, a fixed batch, nodes without names, weights in nodes, and a size of -1."""
    model = onnx.load(net("1", opset=11))
    for stored in model.graph.initializer:
        model.graph.node.insert(0, helper.make_node("Constant", [], [stored.name], value=stored))
    for node in model.graph.node:
        node.name = node.name * (node.name == "make_h")
    del model.graph.initializer[:]
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_value = -1
    onnx.save(model, "a.onnx")
    return "a.onnx"


def with_a_side_file():
    onnx.save(onnx.load(net()), "a.onnx", save_as_external_data=True, location="a.onnx_data")
    return "a.onnx"


@pytest.mark.parametrize("source", [with_a_side_file, as_paddle_writes_it])
@pytest.mark.parametrize("mode", MODES)
def test_each_mode_is_judged_against_the_graph_that_it_was_made_from(source, mode):
    options, operator = MODES[mode]
    result = zoo.convert_checkpoint(source(), "b.onnx", **options)
    assert operator in [node.op_type for node in onnx.load("b.onnx").graph.node] and result.quality.passed
    found, wanted = (in_onnx_runtime(path, {"x": noise(1, 4, 8, 8)})[0] for path in ("b.onnx", "a.onnx"))
    assert 0 < np.linalg.norm(found - wanted) < 0.15 * np.linalg.norm(wanted)
    assert zoo.validate_model("a.onnx", candidate="b.onnx", device="cpu").passed


@pytest.mark.parametrize("mode", ["fp16", "int8-weights", "int8-dynamic"])
def test_weights_inside_a_branch_shrink_too(mode):
    model = onnx.load(written(BRANCH, yes=np.array(True)))
    model.graph.node[0].attribute[0].g.initializer.append(numpy_helper.from_array(noise(32, 32) / 6, "w"))
    onnx.save(model, "a.onnx")
    zoo.convert_checkpoint("a.onnx", "b.onnx", **MODES[mode][0])
    made = onnx.load("b.onnx").graph
    stored = [
        *made.initializer,
        *(one for node in every_node(made) for item in node.attribute for one in item.g.initializer),
    ]
    assert {numpy_helper.to_array(one).itemsize for one in stored if len(one.dims) == 2} == {2 if mode == "fp16" else 1}


def test_four_bits_are_calibrated_on_real_samples():
    path = written("g (float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }", w=noise(64, 64))
    alike = (noise(600, 4) @ noise(4, 64) + noise(600, 64) / 10).astype("f4")
    for name, inputs in (("plain", None), ("fitted", alike[:300])):
        zoo.convert_checkpoint(path, f"{name}.onnx", quantize="int4-weights", inputs=inputs, min_agreement=0)
    exact, plain, fitted = (in_onnx_runtime(f"{name}.onnx", {"x": alike[300:]})[0] for name in ("a", "plain", "fitted"))
    assert np.linalg.norm(fitted - exact) < 0.6 * np.linalg.norm(plain - exact)


def test_an_open_size_is_asked_for_unless_only_weights_are_rounded():
    path = written("g (float[N,T,16] x) => (float[N,T,16] y) { y = MatMul(x, w) }", w=noise(16, 16))
    with pytest.raises(zoo.BadInput, match="--input-shape N,16"):
        zoo.convert_checkpoint(path, "b.onnx", dtype="fp16")
    assert "--input-shape" in zoo.convert_checkpoint(path, "b.onnx", quantize="int8-weights").unchecked[0]["why"]
    assert zoo.convert_checkpoint(path, "c.onnx", dtype="fp16", input_shape=(3, 16)).quality.passed


def test_a_result_below_its_floor_or_a_source_in_float16_leaves_no_file():
    with pytest.raises(zoo.CheckFailed, match="discarded"):
        zoo.convert_checkpoint(net(), "b.onnx", quantize="int8-dynamic", min_snr=90)
    zoo.convert_checkpoint("a.onnx", "half.onnx", dtype="fp16")
    with pytest.raises(zoo.BadInput, match="fp16 already"):
        zoo.convert_checkpoint("half.onnx", "b.onnx", dtype="fp16")
    assert not Path("b.onnx").exists()
