import nets
import pytest
import torch
from safetensors.torch import load_file
from support import raw_bytes
from torch.ao import quantization
from torchvision.models.quantization import resnet18

import zoo

pytestmark = pytest.mark.filterwarnings("ignore")


def static_resnet(seed):
    module = nets.seeded(resnet18, seed=seed)
    module.fuse_model()
    module.qconfig = quantization.get_default_qconfig("x86")
    quantization.prepare(module, inplace=True)(nets.noise(2, 3, 32, 32, seed=seed))
    return quantization.convert(module, inplace=True), nets.noise(2, 3, 32, 32, seed=9)


def dynamic_recurrent(seed):
    return quantization.quantize_dynamic(nets.seeded(nets.Recurrent, seed=seed)), nets.noise(2, 5, 8)


@pytest.mark.parametrize("make", [static_resnet, dynamic_recurrent])
@pytest.mark.parametrize("suffix", ["safetensors", "npz"])
def test_a_quantized_model_gives_identical_outputs_after_a_round_trip(make, suffix, cli):
    module, inputs = make(0)
    torch.save(module.state_dict(), "a.pt")
    zoo.convert_checkpoint("a.pt", f"b.{suffix}")
    zoo.convert_checkpoint(f"b.{suffix}", "c.pt")
    assert cli("diff", "a.pt", "c.pt").status == 0
    # torch's own files of packed recurrent layers need weights_only=False too.
    for state in (zoo.load_checkpoint(f"b.{suffix}"), torch.load("c.pt", weights_only=make is static_resnet)):
        assert state._metadata == module.state_dict()._metadata
        fresh = make(1)[0]
        assert not torch.equal(fresh(inputs), module(inputs))
        fresh.load_state_dict(state)
        assert torch.equal(fresh(inputs), module(inputs))


@pytest.mark.parametrize("dtype", [torch.qint8, torch.quint8, torch.qint32])
@pytest.mark.parametrize("suffix", ["safetensors", "npz", "pt"])
def test_codes_scales_and_zero_points(dtype, suffix):
    values, scales = nets.noise(2, 3), torch.tensor([0.1, 0.02, 1 / 3], dtype=torch.float64)
    state = {
        "whole": torch.quantize_per_tensor(values, 1 / 30, 3, dtype),
        "channels": torch.quantize_per_channel(values, scales, torch.tensor([1, 0, 7]), 1, dtype),
    }
    torch.save(state, "a.pt")
    zoo.convert_checkpoint("a.pt", f"b.{suffix}")
    zoo.convert_checkpoint(f"b.{suffix}", "floats.safetensors", dtype="fp32")
    found, floats = zoo.load_checkpoint(f"b.{suffix}"), zoo.load_checkpoint(f"b.{suffix}", dequantize=True)
    for name, tensor in state.items():
        assert found[name].dtype == dtype and torch.equal(found[name], tensor)
        assert (
            raw_bytes(floats[name])
            == raw_bytes(tensor.dequantize())
            == raw_bytes(load_file("floats.safetensors")[name])
        )


def test_stock_safetensors_inspect_and_diff_see_the_scales(cli):
    codes = torch.tensor([1, 2], dtype=torch.int8)
    for name, scale in (("a", 0.5), ("b", 0.25)):
        torch.save({"w": torch._make_per_tensor_quantized_tensor(codes, scale, 0)}, f"{name}.pt")
    zoo.convert_checkpoint("a.pt", "a.safetensors")
    assert {name: held.tolist() for name, held in load_file("a.safetensors").items()} == {
        "w": [],
        "w.q_codes": [1, 2],
        "w.q_scale": 0.5,
        "w.q_zero_point": 0,
    }
    assert "scale 0.5" in cli("inspect", "a.safetensors").out
    assert cli("diff", "a.safetensors", "b.pt", "--json").json["differences"][0]["kind"] == "quantization"
