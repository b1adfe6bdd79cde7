from contextlib import nullcontext
from pathlib import Path

import nets
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from support import ROOT, factory

import zoo
from zoo.converters.onnx import export, files
from zoo.models.onnx.graph import read_outline
from zoo.pipeline.convert import graphs

RESNET = [factory("resnet"), "--input-shape", "3,16,16"]


def run(path, **inputs):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, inputs)[0]


def scale_weight(graph, name, factor=1.01):
    tensor = next(tensor for tensor in graph.graph.initializer if tensor.name == name)
    tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * np.float32(factor), name))


def test_skipping_rules_changes_no_byte_and_an_outline_lacks_only_the_values(cli, monkeypatch):
    assert cli("convert", RESNET[0], "a.onnx", *RESNET[1:]).status == 0
    monkeypatch.setattr(export, "skipping_other_operators", nullcontext)
    assert cli("convert", RESNET[0], "b.onnx", *RESNET[1:]).status == 0
    graph = onnx.load("b.onnx")
    assert onnx.load("a.onnx") == graph and "BatchNormalization" not in {node.op_type for node in graph.graph.node}
    for tensor in graph.graph.initializer:
        tensor.ClearField("raw_data")
    assert read_outline(Path("b.onnx")) == graph


def test_stock_onnx_runtime_runs_it_at_any_batch_and_the_bytes_repeat(cli):
    for name in "ab":
        assert cli("convert", RESNET[0], f"{name}.onnx", *RESNET[1:], "--opset", 21).status == 0
    assert Path("a.onnx").read_bytes() == Path("b.onnx").read_bytes() and bytes(ROOT) not in Path("a.onnx").read_bytes()
    onnx.checker.check_model("a.onnx")
    assert onnx.load("a.onnx").opset_import[0].version == 21
    inputs = nets.noise(7, 3, 16, 16)
    np.testing.assert_allclose(
        run("a.onnx", input=inputs.numpy()), zoo.load_model(RESNET[0])(inputs).detach(), atol=1e-5
    )
    assert cli("inspect", "a.onnx", "--json").json["provenance"]["source"] == "nets.py:resnet"


@pytest.mark.parametrize("layer", ["stem.0", "blocks.1.conv", "head.3"])
def test_a_wrong_graph_fails_and_the_first_wrong_layer_is_named(layer, cli):
    cli("convert", RESNET[0], "a.onnx", *RESNET[1:])
    report = cli("validate", *RESNET, "--candidate", "a.onnx", "--json").json
    assert report["passed"] and (report["checks"][-1]["stage"], report["checks"][-1]["status"]) == (
        "training",
        "not applicable",
    )
    assert cli("validate", *RESNET, "--candidate", "a.onnx", "--checks", "training").status == 1
    scale_weight(graph := onnx.load("a.onnx"), f"{layer}.weight")
    Path("wrong.bin").write_bytes(graph.SerializeToString())
    done = cli("validate", *RESNET, "--candidate", "wrong.bin", "--json")
    assert (done.status, done.json["culprit"]) == (1, layer)


@pytest.mark.parametrize("options", [[], ["--quantize", "int8-weights"]])
def test_a_wrong_export_leaves_no_file(options, cli, monkeypatch):
    honest = graphs.export

    def export(*arguments, **options):
        scale_weight((exported := honest(*arguments, **options)).graph, "fc1.weight", 1.001)
        return exported

    monkeypatch.setattr(graphs, "export", export)
    done = cli("convert", factory("mlp"), "a.onnx", *options)
    assert done.status == 1 and "starts in fc1" in done.err and not list(Path().iterdir())


def test_a_model_that_cannot_be_exported_gets_a_short_reason(cli):
    done = cli("convert", factory("Branching"), "a.onnx")
    assert done.status == 2 and "branches on a tensor's values" in done.err and len(done.err) < 200


@pytest.mark.parametrize(
    "options", [["--dtype", "bf16"], ["--opset", "9"], ["--shard-size", "1MB"], ["--min-snr", "30"]]
)
def test_an_option_that_cannot_work_is_refused(options, cli):
    assert cli("convert", factory("mlp"), "a.onnx", *options).status == 2


def test_fp16_halves_the_weights(cli):
    assert cli("convert", factory("mlp"), "a.onnx", "--dtype", "fp16", "--json").json["quality"]["snr_db"] > 50
    assert {tensor.data_type for tensor in onnx.load("a.onnx").graph.initializer} == {onnx.TensorProto.FLOAT16}
    assert cli("validate", factory("mlp"), "--candidate", "a.onnx").status == 0


@pytest.mark.parametrize(("name", "largest"), [("fc2.bias", 1e6), ("fc2.weight", 1e6), ("fc2.weight", 3e-7)])
def test_fp16_keeps_a_weight_that_it_cannot_hold(name, largest):
    state = nets.mlp().state_dict()
    state[name] *= largest / state[name].abs().max()
    torch.save(state, "odd.pt")
    assert "fc2/Gemm" in zoo.convert_checkpoint("odd.pt", "a.onnx", model=factory("mlp"), dtype="fp16").kept_in_float32
    written = zoo.load_checkpoint("a.onnx")
    assert torch.equal(written[name], state[name]) and written["fc1.weight"].dtype == torch.float16


def test_fp16_spares_what_is_named():
    zoo.convert_checkpoint(factory("mlp"), "a.onnx", dtype="fp16", keep_float="fc2")
    written = zoo.load_checkpoint("a.onnx")
    assert [written[f"fc{at}.weight"].dtype for at in (1, 2)] == [torch.float16, torch.float32]


def test_a_side_file_is_replaced_with_its_graph(monkeypatch):
    monkeypatch.setattr(files, "SIDE_FILE_PAST", 100)
    for seed in (0, 1):
        written = zoo.convert_checkpoint(factory("mlp"), "a.onnx", seed=seed, force=True).files
        assert len(written) == 2 and sorted(Path().iterdir()) == sorted(written)
        assert zoo.validate_model(factory("mlp"), candidate="a.onnx", seed=seed, device="cpu").passed
    assert zoo.validate_model(factory("mlp"), candidate="a.onnx", device="cpu").culprit == "fc1"
    assert torch.equal(zoo.load_checkpoint("a.onnx")["fc1.weight"], zoo.load_model(factory("mlp"), seed=1).fc1.weight)


@pytest.mark.real_gpu("ONNX Runtime's CUDA provider")
def test_the_cuda_provider_runs_it():
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("this ONNX Runtime has no CUDA provider")
    assert "GPU" in zoo.convert_checkpoint(RESNET[0], "a.onnx", input_shape=(3, 16, 16), device="gpu").checks[0]
