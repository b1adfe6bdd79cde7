from pathlib import Path

import nets
import onnx
import pytest
import repos
import torch
from support import factory

import zoo
from zoo.converters.onnx import files

MODES = [{}, {"dtype": "fp16"}, *({"quantize": f"int8-{kind}"} for kind in ("weights", "dynamic", "static"))]


def assert_valid(result):
    graphs = [path for path in result.files if path.suffix == ".onnx"]
    assert graphs
    for path in graphs:
        onnx.checker.check_model(onnx.load(path), full_check=True)


@pytest.mark.parametrize("options", MODES, ids=str)
def test_each_mode_is_valid_with_its_side_file(options, monkeypatch):
    monkeypatch.setattr(files, "SIDE_FILE_PAST", 100)
    monkeypatch.setattr(files, "_INLINE_UP_TO", 100)
    result = zoo.convert_checkpoint(
        factory("mlp"), "a.onnx", inputs=torch.randn(40, *nets.mlp().fc1.weight.shape[1:]), **options
    )
    assert len(result.files) == 2
    assert_valid(result)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "t5"])
@pytest.mark.parametrize("options", MODES[:-1], ids=str)
def test_each_mode_is_valid_with_a_cache(name, options):
    floors = {"max_kl": 1} if "quantize" in options else {}
    assert_valid(zoo.convert_checkpoint(repos.saved(name), "out/", kv_cache=True, **floors, **options))


@pytest.mark.slow
def test_four_bits_are_valid():
    source = repos.saved("llama", intermediate_size=64)
    assert_valid(zoo.convert_checkpoint(source, "a.onnx", quantize="int4-weights", kv_cache=True, min_agreement=0))


def test_another_tools_order_and_stale_shapes_are_mended():
    zoo.convert_checkpoint(factory("mlp"), "a.onnx")
    graph = onnx.load("a.onnx")
    graph.graph.node.reverse()
    graph.graph.value_info[-1].type.tensor_type.shape.dim[-1].dim_value += 1
    onnx.save(graph, "a.onnx")
    assert_valid(zoo.convert_checkpoint("a.onnx", "b.onnx", quantize="int8-weights"))


def test_a_graph_that_only_onnx_runtime_takes_is_not_published():
    zoo.convert_checkpoint(factory("mlp"), "a.onnx")
    graph = onnx.load("a.onnx")
    graph.graph.output[0].type.tensor_type.shape.dim[1].dim_value += 1
    onnx.save(graph, "a.onnx")
    with pytest.raises(zoo.CheckFailed, match="ONNX's own checker"):
        zoo.convert_checkpoint("a.onnx", "b.onnx", quantize="int8-weights")
    assert not Path("b.onnx").exists()


def test_an_invalid_export_is_not_published(monkeypatch):
    def with_a_stale_shape(graph, path, write=files.write):
        graph.graph.value_info[-1].type.tensor_type.shape.dim[-1].dim_value += 1
        return write(graph, path)

    monkeypatch.setattr(files, "write", with_a_stale_shape)
    with pytest.raises(zoo.CheckFailed, match="ONNX's own checker"):
        zoo.convert_checkpoint(factory("mlp"), "a.onnx")
    assert not list(Path().iterdir())
