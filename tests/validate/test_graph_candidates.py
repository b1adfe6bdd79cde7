"""A graph, or a module, against a graph. The honest candidates come from ONNX Runtime's own tools."""

import copy
import logging
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from graphs import noise, with_a_fault, written
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.transformers import float16, optimizer
from onnxruntime.transformers.onnx_model import OnnxModel
from support import check, exported, failed
from torch import nn

import zoo

SHAPE = (3, 16, 16)


def convolutional():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16)]
    net = nn.Sequential(
        *layers,
        nn.Hardsigmoid(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(64, 32),
        nn.GELU(),
        nn.Linear(32, 10),
    )
    for norm in (net[1], net[4]):
        for held in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            held.data.uniform_(0.5, 1.5)
    return net.eval()


class InOrder(nn.Module):
    def __init__(self, bert):
        super().__init__()
        self.bert = bert.eval()
        self.eval()

    def forward(self, ids, mask, types):
        return self.bert(input_ids=ids, attention_mask=mask, token_type_ids=types)[0]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A convolutional network whose batch norms are not folded, and BERT."""
    import transformers

    folder = tmp_path_factory.mktemp("graphs")
    how = {"dynamo": False, "opset_version": 17}
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}, "do_constant_folding": False}
    torch.onnx.export(convolutional(), (torch.randn(2, *SHAPE),), folder / "conv.onnx", **how, **axes)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.BertConfig(vocab_size=300, **sizes, initializer_range=0.1, attn_implementation="eager")
    bert, names = (
        transformers.BertModel(config, add_pooling_layer=False).eval(),
        ["input_ids", "attention_mask", "token_type_ids"],
    )
    tokens = {name: torch.tensor([[1, 1, 1], [1, 1, 0]]) for name in names}
    axes = {"input_names": names, "dynamic_axes": {name: {0: "n", 1: "t"} for name in names}}
    torch.onnx.export(
        InOrder(bert), tuple(tokens.values()), folder / "bert.onnx", output_names=["last_hidden_state"], **how, **axes
    )
    return folder


def validate(source, candidate, **options):
    shape = {"input_shape": (9,)} if "bert" in str(source) else {}
    return zoo.validate_model(source, candidate=candidate, device="cpu", **shape, **options)


def optimized(level):
    def make(source, dest):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}")
        options.optimized_model_filepath, options.log_severity_level = dest, 4
        onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])

    return make


def fused(source, dest):
    optimizer.optimize_model(str(source), "bert", 2, 32).save_model_to_file(dest)


def halved(source, dest):
    model = OnnxModel(float16.convert_float_to_float16(onnx.load(source), keep_io_types=True))
    model.topological_sort()
    onnx.save(model.model, dest)


def dynamic(source, dest):
    quantization.quantize_dynamic(source, dest, per_channel=True, weight_type=quantization.QuantType.QUInt8)


def static(form):
    class Reader(quantization.CalibrationDataReader):
        def __init__(self):
            self.batches = ({"x": noise(16, *SHAPE, seed=seed)} for seed in range(4))

        def get_next(self):
            return next(self.batches, None)

    def make(source, dest):
        optimized("BASIC")(source, "folded.onnx")
        kinds = dict.fromkeys(("activation_type", "weight_type"), quantization.QuantType.QUInt8)
        quantization.quantize_static("folded.onnx", dest, Reader(), getattr(quantization.QuantFormat, form), **kinds)

    return make


def four_bits(source, dest):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, accuracy_level=4)
    quantizer.process()
    onnx.save(quantizer.model.model, dest)


TOOLS = {
    "conv": [optimized("EXTENDED"), optimized("ALL"), halved, dynamic, static("QDQ"), static("QOperator")],
    "bert": [optimized("EXTENDED"), fused, halved, dynamic, four_bits],
}


@pytest.mark.parametrize(("name", "at"), [(name, at) for name, tools in TOOLS.items() for at in range(len(tools))])
def test_what_onnx_runtimes_tools_make_passes(sources, name, at, caplog):
    caplog.set_level(logging.CRITICAL)
    TOOLS[name][at](source := sources / f"{name}.onnx", "b.onnx")
    report = validate(source, "b.onnx")
    assert report.passed, report.summary
    lacking = [gap.what for gap in report.unchecked if gap.what.startswith("operators")]
    assert all("nchwc" in what for what in lacking)  # Its blocks are as wide as this CPU's registers.
    assert validate(shutil.copy("b.onnx", f"{name}.onnx"), None).passed


@pytest.mark.parametrize("name", TOOLS)
def test_a_fault_in_any_node_is_placed(sources, name):
    source = sources / f"{name}.onnx"
    nodes = [
        node
        for node in onnx.load(source).graph.node
        if node.op_type in ("Conv", "Gemm", "MatMul", "Erf", "Softmax", "Relu")
    ]
    for node in nodes[:: 1 + len(nodes) // 5]:
        assert validate(source, with_a_fault(source, "b.onnx", node.name, 1.002)).culprit == "planted"


def test_a_fault_is_placed_where_no_name_is_shared_and_cut_down(sources):
    model = onnx.load(source := sources / "conv.onnx")
    names = {name: f"v{at}" for at, name in enumerate(name for node in model.graph.node[:-1] for name in node.output)}
    for at, node in enumerate(model.graph.node):
        node.input[:], node.output[:] = ([names.get(one, one) for one in side] for side in (node.input, node.output))
        node.name = ""
        if node.op_type == "HardSigmoid":
            node.attribute[0].f, culprit = 0.2, f"HardSigmoid (v{at})"
    onnx.save(model, "b.onnx")
    report = validate(source, "b.onnx", repro="out")
    assert report.culprit == culprit
    assert [node.op_type for node in onnx.load("out/repro.onnx").graph.node] == ["HardSigmoid"]


@pytest.mark.parametrize("tool", [halved, dynamic, fused])
def test_rounding_hides_no_fault(sources, tool):
    source = sources / "bert.onnx"
    node = [node for node in onnx.load(source).graph.node if node.op_type == "Erf"][1]
    tool(with_a_fault(source, "wrong.onnx", node.name, 1.01), "b.onnx")
    report = validate(source, "b.onnx")
    assert not report.passed and report.culprit.startswith("planted"), report.summary


def test_a_row_of_a_table_that_no_token_reaches_is_compared_and_its_node_named(sources):
    model = onnx.load(source := sources / "bert.onnx")
    table = next(one for one in model.graph.initializer if one.dims[0] == 300)
    values = numpy_helper.to_array(table).copy()
    values[299] *= 1.01
    table.CopyFrom(numpy_helper.from_array(values, table.name))
    onnx.save(model, "b.onnx")
    report = zoo.validate_model(source, candidate="b.onnx", device="cpu", inputs={"input_ids": np.array([[1, 2, 3]])})
    assert (failed(report), report.culprit) == (["weights.tensors"], "/bert/embeddings/word_embeddings/Gather")


@pytest.mark.parametrize("is_folded", [False, True])
def test_the_candidate_may_be_a_module(sources, is_folded):
    net = convolutional()
    source = exported(net, torch.randn(2, *SHAPE)) if is_folded else sources / "conv.onnx"
    report = validate(source, net)
    assert report.passed and check(report, "weights.tensors").compared, report.summary
    assert validate(source, copy.deepcopy(net).half()).passed
    net[9].approximate = "tanh"
    assert not validate(source, net).passed
    net[9].approximate = "none"
    net[3].weight.data[3] *= 1.01
    assert not validate(source, net).passed


def test_weights_alone_are_no_candidate_for_a_graph(sources):
    torch.save(convolutional().state_dict(), "b.pt")
    with pytest.raises(zoo.BadInput, match=r"no code to run b\.pt"):
        validate(sources / "conv.onnx", "b.pt")


def test_a_folder_stands_for_its_graph_and_gives_its_tokenizer(sources):
    import tokenizers

    Path("bert/onnx").mkdir(parents=True)
    shutil.copy(sources / "bert.onnx", "bert/onnx/model.onnx")
    shutil.copy(sources / "conv.onnx", "bert/onnx/other.onnx")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0, "[UNK]": 1, "red": 2, "fox": 3}, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save("bert/tokenizer.json")
    Path("data").mkdir()
    Path("data/lines.txt").write_text("red fox\nfox fox red\n")
    report = zoo.validate_model("bert", data="data", device="cpu")
    assert report.passed and (report.task, report.batch) == (
        "embed",
        "input_ids [2, 3], attention_mask [2, 3], token_type_ids [2, 3] (data)",
    )
    Path("bert/onnx/model.onnx").rename("bert/onnx/first.onnx")
    with pytest.raises(zoo.BadInput, match=r"several graphs.*bert/onnx/first\.onnx"):
        zoo.validate_model("bert", device="cpu")


def test_a_factor_that_a_norm_undoes_on_one_path_is_placed_by_the_other():
    body = "h = MatMul(x, w) n = LpNormalization(h) turned = Neg(h) y = Add(n, turned)"
    source = written(f"g (float[N, 8] x) => (float[N, 8] y) {{ {body} }}", w=noise(8, 8))
    assert zoo.validate_model(source, candidate=with_a_fault(source, "b.onnx", "h"), device="cpu").culprit == "planted"
