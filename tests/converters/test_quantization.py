from pathlib import Path

import nets
import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from support import factory

import zoo
from zoo.converters.quantize.rounding import round_weights
from zoo.models.build import build
from zoo.options import BatchOptions, ModelOptions
from zoo.pipeline.convert.photographs import with_shipped_photographs
from zoo.tasks.base import Samples
from zoo.tasks.table import task_of

RESNET, SHAPE = factory("resnet"), ["--input-shape", "3,16,16"]
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("int8-weights", "safetensors"),
        ("int8-weights", "onnx"),
        ("int8-dynamic", "pt"),
        ("int8-dynamic", "onnx"),
        ("int8-static", "onnx"),
    ],
)
def test_the_figures_printed_are_those_of_the_file(mode, suffix, cli):
    done = cli("convert", RESNET, f"a.{suffix}", "--quantize", mode, *SHAPE, "--json")
    assert done.status == 0, done.err
    quality = done.json["quality"]
    assert (
        30 < quality["snr_db"] < 80
        and quality["top1_agreement"] > 0.8
        and "shipped photographs" in quality["measured_on"]
    )
    judged = cli("validate", RESNET, "--candidate", f"a.{suffix}", *SHAPE, "--json").json
    snr = next(check for check in judged["checks"] if check["unit"] == "dB")
    assert judged["passed"] and snr["error"] == pytest.approx(quality["snr_db"])
    assert cli("validate", RESNET, "--candidate", f"a.{suffix}", *SHAPE, "--min-snr", 90).status == 1


def test_int8_weights_are_within_half_a_step_and_load_into_the_model(cli):
    state = nets.seeded(nets.mlp).state_dict()
    state["fc1.weight"][3] = 0
    torch.save(state, "a.pt")
    quality = cli("convert", "a.pt", "b.npz", "--quantize", "int8-weights", "--json").json["quality"]
    loaded = zoo.load_model(factory("mlp"), checkpoint="b.npz").state_dict()
    for name in ("fc1.weight", "fc2.weight"):
        error = loaded[name] - state[name]
        assert (error.abs() <= state[name].abs().amax(1, keepdim=True) / 254 * 1.001).all()
        assert quality["tensor_snr_db"][name] == pytest.approx(
            20 * float((state[name].norm() / error.norm()).log10()), abs=0.01
        )
    assert torch.equal(loaded["fc1.bias"], state["fc1.bias"])


@pytest.mark.parametrize("options", [{}, {"dtype": "fp16"}, {"dtype": "bf16"}, {"quantize": "int8-weights"}])
def test_a_weight_that_is_off_fails_in_a_file_of_any_precision(options):
    state = zoo.load_checkpoint(RESNET)
    for factor, culprit in ((1.0, None), (1.01, "blocks.0.conv")):
        torch.save(state | {"blocks.0.conv.weight": state["blocks.0.conv.weight"] * factor}, "a.pt")
        zoo.convert_checkpoint("a.pt", "b.safetensors", force=True, **options)
        report = zoo.validate_model(RESNET, candidate="b.safetensors", input_shape=(3, 16, 16), device="cpu")
        assert (report.passed, report.culprit) == (culprit is None, culprit)


def test_a_candidate_with_a_tensor_missing_fails(cli):
    torch.save({name: held for name, held in zoo.load_checkpoint(factory("mlp")).items() if name != "fc2.bias"}, "a.pt")
    done = cli("validate", factory("mlp"), "--candidate", "a.pt")
    assert done.status == 1 and "fc2.bias" in done.out


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("int8-weights", "pt"), ("int8-dynamic", "pt"), ("int8-dynamic", "onnx"), ("int8-static", "onnx")],
)
def test_below_the_floor_the_sensitive_layer_is_named_and_can_be_spared(mode, suffix, cli):
    state, inputs = nets.seeded(nets.mlp).state_dict(), nets.noise(100, 12)
    state["fc1.weight"][:, 0], inputs[:, 0] = 500, 0  # A weight that is never used takes up the whole range.
    torch.save(state, "a.pt")
    np.savez("inputs.npz", input=inputs)
    command = [
        "convert",
        "a.pt",
        f"b.{suffix}",
        "--model",
        factory("mlp"),
        "--quantize",
        mode,
        "--inputs",
        "inputs.npz",
    ]
    done = cli(*command)
    assert done.status == 1 and "alone:\n  fc1 " in done.err and not Path(f"b.{suffix}").exists()
    assert cli(*command, "--keep-float", "fc9").status == 2
    assert cli(*command, "--keep-float", "fc1").status == 0


def test_dynamic_recurrent_layers_load_and_run():
    model = factory("Recurrent")
    zoo.convert_checkpoint(model, "a.safetensors", quantize="int8-dynamic", input_shape=(5, 8))
    module, inputs = zoo.load_model(model, checkpoint="a.safetensors"), nets.noise(4, 5, 8)
    assert "Quantized" in repr(module.lstm) and "Quantized" in repr(module.gru)
    torch.testing.assert_close(module(inputs), zoo.load_model(model)(inputs), atol=0.02, rtol=0)


def test_static_runs_integer_kernels_and_holds_the_users_images_apart(cli):
    Path("images").mkdir()
    for at in range(10):
        Image.fromarray(np.random.default_rng(at).integers(0, 255, (20, 20, 3), np.uint8)).save(f"images/{at}.PNG")
    Path("images/notes.txt").write_text("stray")
    quality = cli("convert", RESNET, "a.onnx", "--quantize", "int8-static", "--data", "images", *SHAPE, "--json").json[
        "quality"
    ]
    assert quality["calibrated_on"] == "8 other images of images and 56 crops of shipped photographs"
    assert quality["measured_on"] == "2 images of images"
    onnx.checker.check_model("a.onnx")
    options = ["--candidate", "a.onnx", "--device", "cpu", "--runs", 2, "--expect-kernels", "QLinearConv", "--json"]
    found = cli("bench", RESNET, *SHAPE, *options).json
    assert found["passed"] and "Conv" not in [kernel["name"] for kernel in found["results"][0]["kernels"]]


@pytest.mark.parametrize(("count", "gain", "size"), [(8, 4.0, 64), (8, 0.1, 8), (32, 4.0, 32)])
def test_the_shipped_photographs_join_a_few_images_unless_they_would_widen_the_ranges(count, gain, size):
    task = task_of(build(RESNET, ModelOptions()), BatchOptions(input_shape=(3, 16, 16)))
    own = task.batch_of(task.shipped("test")[0][:count], "data").mapped(lambda held: held * gain)
    found = with_shipped_photographs(task, Samples([own], "mine"))
    assert found.pieces[0].size == size and ("56 crops" in found.description) == (size == 64)
    torch.testing.assert_close(found.pieces[0].rows(slice(count)).tensors, own.tensors, rtol=0, atol=0)


def test_static_never_calibrates_on_noise(cli):
    done = cli("convert", factory("mlp"), "a.onnx", "--quantize", "int8-static")
    assert done.status == 2 and "never on noise" in done.err


def test_an_onnx_file_is_quantized_without_its_model(cli):
    cli("convert", factory("mlp"), "a.onnx")
    quality = cli("convert", "a.onnx", "b.onnx", "--quantize", "int8-weights", "--json").json["quality"]
    assert list(quality["tensor_snr_db"]) == ["fc1.weight", "fc2.weight"]
    assert cli("validate", factory("mlp"), "--candidate", "b.onnx").status == 0


def test_compensated_rounding_beats_plain_rounding_on_correlated_inputs():
    inputs, weights = nets.noise(2000, 8) @ nets.noise(8, 200, seed=1), 20 * nets.noise(1, 16, 200, seed=2)
    codes = round_weights(weights, torch.ones(1, 16), (inputs.T @ inputs)[None], 127)
    assert torch.equal(codes, codes.round())
    assert (inputs @ (codes - weights)[0].T).norm() < 0.6 * (inputs @ (weights.round() - weights)[0].T).norm()


def test_static_weights_leave_room_for_16_bit_sums_where_inputs_take_both_signs():
    np.savez("inputs.npz", input=nets.noise(20, 3, 16, 16))
    zoo.convert_checkpoint(RESNET, "a.onnx", quantize="int8-static", inputs="inputs.npz")
    codes = [onnx.numpy_helper.to_array(held) for held in onnx.load("a.onnx").graph.initializer if len(held.dims) == 4]
    assert [np.abs(held).max() for held in codes] == [63, 127, 127]
