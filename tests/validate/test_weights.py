"""Weights are compared for every kind of candidate, also where the batch does not reach them."""

import copy
from functools import partial

import nets
import numpy as np
import onnx
import pytest
import torch
from planted import by_kind
from planted.kinds import KINDS
from safetensors.torch import save_file
from support import check, exported, failed, unchecked
from torch import nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval, parametrizations, parametrize

import zoo

IDS = torch.arange(48).view(8, 6)


class Experts(nn.Module):
    """The batch reaches the first 48 rows of the table, and never the spare expert."""

    def __init__(self):
        super().__init__()
        self.table, self.used, self.spare = nn.Embedding(300, 16), nn.Linear(16, 8), nn.Linear(16, 8)

    def forward(self, ids):
        x = self.table(ids)
        return torch.where(ids[..., None] < 200, self.used(x), self.spare(x)).mean(1)


def as_file(module, dtype=torch.float32):
    save_file({name: held.to(dtype) for name, held in module.state_dict().items()}, "file.safetensors")
    return "file.safetensors"


def as_packed_file(module):
    torch.save(torch.ao.quantization.quantize_dynamic(module).state_dict(), "packed.pt")
    return "packed.pt"


def as_int8_graph(module):
    zoo.convert_checkpoint(exported(module, IDS), "int8.onnx", quantize="int8-weights", force=True)
    return "int8.onnx"


FORMS = {
    "module": lambda module: module,
    "half module": lambda module: module.half(),
    "packed module": torch.ao.quantization.quantize_dynamic,
    "file": as_file,
    "bf16 file": partial(as_file, dtype=torch.bfloat16),
    "packed file": as_packed_file,
    "graph": lambda module: exported(module, IDS),
    "int8 graph": as_int8_graph,
}
FAULTS = {
    "table": lambda module: module.table.weight.data[299].neg_(),
    "spare": lambda module: module.spare.weight.data[3].mul_(1.1),
}


@pytest.mark.parametrize("form", FORMS)
def test_what_the_batch_does_not_reach_is_compared(form):
    judge = partial(zoo.validate_model, nets.seeded(Experts), inputs=IDS, device="cpu")
    honest = judge(candidate=FORMS[form](nets.seeded(Experts)))
    assert honest.passed and check(honest, "weights.tensors").compared == 5, honest.summary
    assert "weights" not in unchecked(honest)
    for place, plant in FAULTS.items():
        plant(faulty := nets.seeded(Experts))
        report = judge(candidate=FORMS[form](faulty))
        assert ("weights.tensors" in failed(report), report.culprit) == (True, place)


@pytest.mark.parametrize("scale", [1e3, 0.05], ids=["lost", "coarse"])
def test_a_file_does_not_choose_its_own_step(scale):
    state = nets.seeded(Experts).state_dict()
    scales = state["table.weight"].abs().amax(1) / 127
    scales[250] = scales[250] * 20 if scale < 1 else scale
    codes = torch.quantize_per_channel(state["table.weight"], scales, torch.zeros(300).long(), 0, torch.qint8)
    torch.save(state | {"table.weight": codes}, "wide.pt")
    report = zoo.validate_model(nets.seeded(Experts), candidate="wide.pt", inputs=IDS, device="cpu")
    assert failed(report) == ["weights.tensors"] and "from row 250" in report.summary


def test_a_float32_tensor_keeps_its_limit_among_narrow_ones():
    state = nets.seeded(Experts).half().state_dict() | {"spare.bias": nets.seeded(Experts).spare.bias.data * 1.00002}
    save_file(state, "mixed.safetensors")
    report = zoo.validate_model(nets.seeded(Experts), candidate="mixed.safetensors", inputs=IDS, device="cpu")
    assert check(report, "weights.tensors").failures == ["spare.bias"]


@pytest.mark.parametrize("form", ["half module", "packed module", "int8 graph"])
def test_a_fault_in_the_code_does_not_hide_in_the_rounding(form):
    faulty = nets.seeded(Experts)
    faulty.register_forward_hook(lambda _, inputs, output: output + 2e-4 * output.square())
    report = zoo.validate_model(nets.seeded(Experts), candidate=FORMS[form](faulty), inputs=IDS, device="cpu")
    assert "inference.float32 outputs" in failed(report) and "inference.signal to noise" not in failed(report)


def test_tensors_that_no_node_uses_vouch_for_nothing():
    right, wrong = nets.seeded(Experts), nets.seeded(Experts)
    FAULTS["table"](wrong)
    graph = onnx.load(exported(wrong, IDS))
    spares = {"right": right.table.weight.detach().numpy(), "half": np.ones((9, 9), np.float16)}
    graph.graph.initializer.extend(onnx.numpy_helper.from_array(values, name) for name, values in spares.items())
    onnx.save(graph, "spare.onnx")
    report = zoo.validate_model(right, candidate="spare.onnx", inputs=IDS, device="cpu")
    assert failed(report) == ["weights.tensors"] and check(report, "inference.outputs").limit == 1e-5
    assert unchecked(report)["tensors of the graph"] == "right, half"


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(12, 12)
        self.register_buffer("mask", torch.ones(12, 12).tril())

    def forward(self, x):
        return functional.linear(x, self.weight * self.mask, self.bias + 1)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(12, 2)

    def forward(self, x):
        return self.attention(x, x * 2, x * 3)[0]


@pytest.mark.parametrize("make", [Masked, Attending, lambda: parametrizations.weight_norm(nn.Linear(12, 12))])
def test_weights_that_an_exporter_computes_or_cuts_up_are_recognised(make):
    module, inputs = nets.seeded(make), nets.noise(8, 12)
    judge = partial(zoo.validate_model, module, inputs=inputs, device="cpu")
    report = judge(candidate=exported(module, inputs))
    assert report.passed and "weights" not in unchecked(report), report.summary
    max((faulty := nets.seeded(make)).parameters(), key=torch.numel).data[-1, 0] += 0.01
    assert "weights.tensors" in failed(judge(candidate=exported(faulty, inputs)))


def test_a_port_without_its_parametrization_passes():
    module = nets.seeded(lambda: parametrizations.weight_norm(nn.Linear(12, 12)))
    module.parametrizations.weight.original0.data *= torch.linspace(1, 2, 12)[:, None]
    port = nn.Linear(12, 12)
    port.load_state_dict({"weight": module.weight, "bias": module.bias})
    assert parametrize.is_parametrized(module)
    assert zoo.validate_model(module, candidate=port, inputs=nets.noise(8, 12), checks="inference", device="cpu")


def test_a_folded_norm_is_compared_through_its_convolution():
    module = nets.seeded(nets.smallnet)
    module.bn2.running_var.copy_(torch.linspace(0.5, 2, 16))
    port = copy.deepcopy(module)
    port.conv2, port.bn2 = fuse_conv_bn_eval(port.conv2, port.bn2), nn.Identity()
    judge = partial(zoo.validate_model, module, input_shape=(3, 8, 8), checks="inference", device="cpu")
    report = judge(candidate=port)
    assert report.passed and "weights" not in unchecked(report)
    port.conv2.weight.data[2] *= 1.001
    assert check(judge(candidate=port), "weights.tensors").failures == ["conv2.weight"]


def test_channels_may_be_rescaled_between_neighbours_and_not_on_one_side():
    module, factors = nets.seeded(nets.mlp), torch.linspace(0.5, 2, 32)
    module.fc1.bias.data[7] = -100  # That channel is never active, so the outputs can't show its fault.
    port = copy.deepcopy(module)
    port.fc1.weight.data *= factors[:, None]
    port.fc1.bias.data *= factors
    port.fc2.weight.data /= factors
    judge = partial(zoo.validate_model, module, inputs=nets.noise(8, 12), checks="inference", device="cpu")
    assert judge(candidate=port).passed
    port.fc2.weight.data[:, 7] *= 1.2
    assert failed(judge(candidate=port)) == ["weights.tensors"]


class Scaled(nn.Linear):
    def __init__(self, state):
        super().__init__(12, 4)
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


@pytest.mark.parametrize("other", [{"labels": ["b", "a"], "cut": 0.5}, {"labels": ["a", "b"], "cut": 0.6}, {}])
def test_extra_state_is_compared(other):
    own = {"labels": ["a", "b"], "cut": 0.5}
    judge = partial(zoo.validate_model, nets.seeded(Scaled, own), inputs=nets.noise(8, 12), device="cpu")
    for state, wrong in ((own, []), (other, ["weights.extra state"])):
        torch.save(nets.seeded(Scaled, state).state_dict(), "state.pt")
        assert failed(judge(candidate="state.pt")) == failed(judge(candidate=nets.seeded(Scaled, state))) == wrong


@pytest.mark.parametrize("form", ["module", "file", "bf16 file", "half module", "graph"])
def test_a_saved_run_keeps_its_verdict(form):
    for plant, wrong in ((lambda module: None, []), (FAULTS["table"], ["weights.tensors"])):
        plant(module := nets.seeded(Experts))
        made = zoo.validate_model(
            nets.seeded(Experts), candidate=FORMS[form](module), inputs=IDS, device="cpu", save_run="a.run"
        )
        again = zoo.validate_model(nets.seeded(Experts), run="a.run")
        assert failed(again) == failed(made) == wrong
        errors = [{row.key: row.error for row in report.checks} for report in (made, again)]
        assert errors[0] == pytest.approx(errors[1], abs=1e-12)
        assert {entry.what for entry in again.unchecked} == {entry.what for entry in made.unchecked}


@pytest.mark.parametrize("kind", KINDS)
def test_drawn_faults_and_honest_twins(kind):
    for seed in range(6):
        honest, faulty = (by_kind.run(kind, seed, faulty) for faulty in (False, True))
        assert honest["passed"] and faulty["caught"], (honest, faulty)


@pytest.mark.parametrize(("seed", "model", "way"), [(300020, "recurrent", "dynamic"), (300015, "convolutional", "QDQ")])
def test_seven_bit_lstms_and_calibrated_ranges_are_no_alarm(seed, model, way):
    found = by_kind.run("Quantized or fp16 ONNX", seed, faulty=False)
    assert (found["model"], found["way"], found["passed"]) == (model, way, True), found


def test_a_quantized_model_is_compared_with_its_file():
    module = torch.ao.quantization.quantize_dynamic(nets.seeded(Experts))
    judge = partial(zoo.validate_model, module, inputs=IDS, device="cpu")
    assert check(judge(candidate=as_packed_file(nets.seeded(Experts))), "weights.tensors").compared == 5
    FAULTS["spare"](faulty := nets.seeded(Experts))
    assert failed(judge(candidate=as_packed_file(faulty))) == ["weights.tensors"]


def test_equal_tensors_that_a_graph_stores_once_are_all_decoded():
    layer, inputs = nets.seeded(nn.Linear, 12, 12), nets.noise(8, 12)
    module = nn.Sequential(layer, nn.Tanh(), copy.deepcopy(layer))
    zoo.convert_checkpoint(exported(module, inputs), "int8.onnx", quantize="int8-weights")
    report = zoo.validate_model(module, candidate="int8.onnx", inputs=inputs, device="cpu")
    assert report.passed and check(report, "inference.float32 outputs").limit == 1e-5, report.summary
