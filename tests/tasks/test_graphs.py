"""Axes that vary, and graphs with a cache. Each is driven here as a server would, without zoo."""

import json
import shutil
from pathlib import Path

import nets
import numpy as np
import onnx
import onnxruntime
import pytest
import repos
import torch
from support import check, failed, unchecked
from torch import nn

import zoo


def run(path, **inputs):
    session = onnxruntime.InferenceSession(path)
    names = [item.name for item in session.get_outputs()]
    return dict(zip(names, session.run(None, {name: np.asarray(held) for name, held in inputs.items()}), strict=True))


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_dynamic_frees_an_axis_and_the_others_are_printed():
    module = nets.seeded(lambda: nn.Sequential(nn.Conv1d(2, 3, 1), nn.Tanh()))
    result = zoo.convert_checkpoint(module, "a.onnx", inputs=noise(4, 2, 9), dynamic=["input:-1"])
    assert "these axes are fixed: input:1 is 2" in result.notes
    np.testing.assert_allclose(
        run("a.onnx", input=noise(1, 2, 31))["output"], module(noise(1, 2, 31)).detach(), atol=1e-6
    )


@pytest.mark.parametrize(
    ("axis", "message"),
    [
        ("x:1", "inputs are input"),
        ("input", "INPUT:AXIS"),
        ("input:2", "count from 0"),
        ("input:1", "can't be exported"),
    ],
)
def test_an_axis_that_cannot_vary_is_refused(axis, message):
    with pytest.raises(zoo.BadInput, match=message):
        zoo.convert_checkpoint(nn.Linear(4, 2), "a.onnx", inputs=noise(3, 4), dynamic=axis)
    assert not Path("a.onnx").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("whisper", {"input_features": noise(1, 16, 100), "decoder_input_ids": torch.arange(7)[None]}),
        ("wav2vec2", {"input_values": noise(3, 21001)}),
        (
            "detr",
            {"pixel_values": noise(1, 3, 131, 77), "pixel_mask": (torch.arange(77) < 60).long().expand(1, 131, 77)},
        ),
    ],
)
def test_a_tasks_own_axes_vary(name, inputs):
    zoo.convert_checkpoint(repos.saved(name), "a.onnx")
    np.testing.assert_allclose(
        run("a.onnx", **inputs)["logits"], zoo.load_model("repo")(**inputs).logits.detach(), atol=1e-4
    )


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = repos.saved("llama", str(tmp_path_factory.mktemp("llama") / "repo"), num_hidden_layers=1)
    zoo.convert_checkpoint(folder, graph := f"{folder}.onnx", kv_cache=True)
    return folder, graph


def test_a_greedy_loop_on_a_left_padded_batch_is_transformers_own(llama):
    tokens, mask = np.array([[5, 6, 7, 8], [0, 0, 9, 10]]), np.array([[1, 1, 1, 1], [0, 0, 1, 1]])
    given = {"input_ids": torch.tensor(tokens), "attention_mask": torch.tensor(mask)}
    expected = zoo.load_model(llama[0]).generate(**given, max_new_tokens=6, eos_token_id=None, do_sample=False)[:, 4:]
    cache, written = {f"past_key_values.0.{part}": np.zeros((2, 2, 0, 8), np.float32) for part in ("key", "value")}, []
    for _ in range(6):
        positions = (mask.cumsum(1) - 1).clip(0)[:, -tokens.shape[1] :]
        outputs = run(llama[1], input_ids=tokens, attention_mask=mask, position_ids=positions, **cache)
        assert list(outputs) == ["logits", "present.0.key", "present.0.value"]
        cache = {name: outputs[name.replace("past_key_values", "present")] for name in cache}
        written.append(tokens := outputs["logits"][:, -1:].argmax(-1))
        mask = np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
    assert np.concatenate(written, 1).tolist() == expected.tolist()


def rewired(path, name, *nodes):
    """The graph's nodes get `changed` in the place of an input."""
    model = onnx.load(path)
    for node in model.graph.node:
        node.input[:] = ["changed" if given == name else given for given in node.input]
    for node in reversed(nodes):
        model.graph.node.insert(0, node)
    onnx.save(model, "changed.onnx")
    return "changed.onnx"


def constant(name, value):
    return onnx.helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(np.array(value)))


def test_a_graph_with_a_cache_is_judged_as_it_is_served(llama):
    node = onnx.helper.make_node
    report = zoo.validate_model(llama[0], candidate=llama[1], device="cpu")
    assert report.passed and "weights" not in unchecked(report), report.summary
    assert all(
        check(report, f"inference.{name}").compared for name in ("cached decoding", "left padding", "far positions")
    )

    from_zero = [node("ReduceMin", ["position_ids"], ["first"]), node("Sub", ["position_ids", "first"], ["changed"])]
    unmasked = [constant("one", 1), node("Max", ["attention_mask", "one"], ["changed"])]
    stale = [constant("most", np.float32(0.99)), node("Mul", ["past_key_values.0.value", "most"], ["changed"])]
    for name, nodes, caught_by in (
        ("position_ids", from_zero, "cached decoding"),
        ("attention_mask", unmasked, "left padding"),
        ("past_key_values.0.value", stale, "cached decoding"),
    ):
        found = failed(zoo.validate_model(llama[0], candidate=rewired(llama[1], name, *nodes), device="cpu"))
        assert found[0] == f"inference.{caught_by}"


def test_a_graph_whose_cache_is_wrong_is_not_published(llama, monkeypatch):
    from zoo.converters.onnx import cached

    original = cached._Step._cache
    monkeypatch.setattr(
        cached._Step,
        "_cache",
        lambda step, inputs, side: original(step, {n: 1.01 * t for n, t in inputs.items()}, side),
    )
    with pytest.raises(zoo.CheckFailed, match="cached decoding"):
        zoo.convert_checkpoint(llama[0], "a.onnx", kv_cache=True)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "name", ["whisper", pytest.param("t5", marks=pytest.mark.slow), pytest.param("bart", marks=pytest.mark.slow)]
)
def test_an_encoder_and_a_cached_decoder(name):
    repos.saved(name)
    with pytest.raises(zoo.BadInput, match="ends in /"):
        zoo.convert_checkpoint("repo", "a.onnx", kv_cache=True)
    result = zoo.convert_checkpoint("repo", "out/", kv_cache=True)
    laid_out = {"out/onnx/encoder_model.onnx", "out/onnx/decoder_model_merged.onnx", "out/config.json"}
    assert laid_out <= set(map(str, result.files))
    shutil.copytree("out/onnx", "flat")
    for candidate in ("out", "flat", "out/onnx/decoder_model_merged.onnx"):
        report = zoo.validate_model("repo", candidate=candidate, device="cpu")
        assert report.passed and check(report, "inference.cached decoding").compared, report.summary
    assert not zoo.validate_model(repos.saved(name, "other", seed=1), candidate="out", device="cpu").passed


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "gemma", "t5"])
@pytest.mark.parametrize("options", [{"quantize": "int8-dynamic"}, {"quantize": "int8-weights"}, {"dtype": "fp16"}])
def test_smaller_graphs_with_a_cache(name, options):
    zoo.convert_checkpoint(repos.saved(name), "out/", kv_cache=True, **options)
    report = zoo.validate_model("repo", candidate="out", device="cpu")
    assert report.passed and check(report, "inference.float32 cached decoding").compared, report.summary


@pytest.mark.slow
def test_a_folder_of_graphs_has_the_config_of_the_model_that_was_exported():
    source = Path(repos.saved("gpt2"), "config.json")
    zoo.convert_checkpoint("repo", "same/", kv_cache=True)
    assert Path("same/config.json").read_bytes() == source.read_bytes()
    zoo.convert_checkpoint("repo", "other/", kv_cache=True, model_args={"layer_norm_epsilon": 0.5})
    changed = json.loads(source.read_text()) | {"layer_norm_epsilon": 0.5}
    assert json.loads(Path("other/config.json").read_text()) == changed


def test_only_a_model_that_generates_has_a_cache():
    with pytest.raises(zoo.BadInput, match="generates"):
        zoo.convert_checkpoint(repos.saved("bert"), "a.onnx", kv_cache=True)
