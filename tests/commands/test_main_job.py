"""On the real pretrained ResNet-18."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import zoo

pytestmark = pytest.mark.hub


def test_convert_reload_and_validate(cli):
    for suffix in ("safetensors", "pt", "npz", "onnx"):
        assert cli("convert", "resnet18", f"resnet18.{suffix}").status == 0
    assert (
        cli("diff", "resnet18.safetensors", "resnet18.pt").status == cli("diff", "resnet18", "resnet18.npz").status == 0
    )
    copies = (
        zoo.load_checkpoint("resnet18.safetensors"),
        torch.load("resnet18.pt", weights_only=True),
        np.load("resnet18.npz"),
    )
    assert list(map(len, copies)) == [122] * 3
    report = cli("validate", "resnet18", "--device", "cpu", "--json").json
    assert report["passed"] and report["tolerances"] == "recorded", report["summary"]
    assert cli("validate", "resnet18", "--candidate", "resnet18.onnx", "--device", "cpu").status == 0

    state = load_file("resnet18.safetensors")
    save_file(state | {"layer3.0.conv2.weight": state["layer3.0.conv2.weight"] * 1.01}, "wrong.safetensors")
    done = cli("validate", "resnet18", "--candidate", "wrong.safetensors", "--input-shape", "3,64,64")
    assert done.status == 1 and "It starts in layer3.0.conv2. A second run gives the same values." in done.out


@pytest.mark.slow
def test_static_int8_reaches_its_target_on_photographs_that_it_has_not_seen():
    assert zoo.convert_checkpoint("resnet18", "int8.onnx", quantize="int8-static").quality.snr_db >= 30


@pytest.mark.parametrize(("largest_code", "passes"), [(127, True), pytest.param(31, False, marks=pytest.mark.slow)])
def test_torchs_own_int8_weights_keep_their_floor_and_six_bits_do_not(largest_code, passes):
    state = zoo.load_model("resnet18").state_dict()
    for name, weight in state.items():
        if weight.ndim > 1:
            scales = weight.flatten(1).abs().amax(1).clamp(min=1e-30) / largest_code
            state[name] = torch.quantize_per_channel(weight, scales, torch.zeros(len(scales)).long(), 0, torch.qint8)
    torch.save(state, "int8.pt")
    report = zoo.validate_model("resnet18", candidate="int8.pt", checks="inference", device="cpu")
    assert ("top-1 agreement" not in [row.name for row in report.failed_checks]) == report.passed == passes


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["channels-last", "export", "recompute", "data-parallel"])
def test_executors(executor):
    report = zoo.validate_model("resnet18", executor=executor, input_shape=(3, 96, 96), checks="training", device="cpu")
    assert report.passed, report.summary
