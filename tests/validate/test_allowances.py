"""Each allowance lets an honest candidate through, and a gross fault beside it still fails."""

import copy
import dataclasses
from functools import partial
from types import SimpleNamespace
from unittest import mock

import nets
import numpy as np
import pytest
import repos
import stand_in
import torch
from graphs import noise, written
from onnxruntime import quantization
from safetensors.torch import save_file
from support import exported
from torch import nn

import zoo
from zoo.validate.backends import module as module_backend
from zoo.validate.backends import table
from zoo.validate.backends.onnx import unrounding
from zoo.validate.backends.onnx.kernels import Kernels
from zoo.validate.policy.allowances import ALLOWANCES

X = nets.noise(8, 12)
CASES = {}


def case(*names):
    """Of a function that takes `faulty`, and returns a report."""

    def register(function):
        CASES.update(dict.fromkeys(names, function))
        return function

    return register


def judge(model, candidate, inputs=X, checks="inference", **options):
    return zoo.validate_model(model, candidate=candidate, inputs=inputs, checks=checks, **{"device": "cpu"} | options)


class Net(nn.Module):
    def __init__(self, how, **tensors):
        super().__init__()
        self.net, self.how = nets.seeded(nets.mlp), how
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self, x):
        return self.how(self, x)


def high(module, faulty, by=1.01):
    """A copy, whose outputs are too high if it is to be faulty."""
    port = copy.deepcopy(module)
    if faulty:
        next(part for part in port.modules() if isinstance(part, nn.Linear)).register_forward_hook(
            lambda _, inputs, output: output * by
        )
    return port


def in_half(module):
    save_file({name: one.half().contiguous() for name, one in module.state_dict().items()}, "half.safetensors")
    return "half.safetensors"


def losing_digits(offset):
    return Net(lambda self, x: self.net((x + offset) - offset))


@case("encoding")
def stored_in_half(faulty):
    port = nets.seeded(nets.mlp)
    port.fc1.weight.data[3] *= 1.01 if faulty else 1
    return judge(nets.seeded(nets.mlp), in_half(port))


@case("computed")
def folded_norm(faulty):
    module = nets.seeded(lambda: nn.Sequential(nn.Linear(12, 12), nn.BatchNorm1d(12)))
    module[1].running_var += nets.noise(12).abs()
    port = nn.utils.fuse_linear_bn_eval(*module)
    port.weight.data[3] *= 1.01 if faulty else 1 + 5e-6
    return judge(module, nn.Sequential(port))


@dataclasses.dataclass
class Grid:
    bits: int
    block: tuple
    name, quantized = "grid", True

    def steps(self, exact):
        runs = np.abs(exact).reshape(-1, self.block[1]).max(1, keepdims=True) / (2 ** (self.bits - 1) - 1)
        return np.broadcast_to(runs, (len(runs), self.block[1])).reshape(exact.shape)


def on_a_grid(bits, change, declared=True):
    """`change` takes the codes before rounding."""
    module, grid = nets.seeded(nn.Linear, 64, 16), Grid(bits, (1, 32))
    port, steps = copy.deepcopy(module), torch.tensor(grid.steps(module.weight.detach().numpy()))
    port.weight.data = change(module.weight.data / steps).round() * steps

    def open_subject(*args):
        subject = module_backend.open_subject(*args)
        stored = tuple(dataclasses.replace(one, encoding=grid) if one.is_matrix else one for one in subject.stored)
        return dataclasses.replace(subject, stored=stored, declares_compensation=declared)

    backend = SimpleNamespace(RUNS_IN_FLOAT64=False, recognises=lambda _: True, open_subject=open_subject)
    with mock.patch.object(table, "BACKENDS", [backend]):
        return judge(module, port, nets.noise(8, 1) + nets.noise(8, 64, seed=1) / 20, min_snr=0, min_agreement=0)


def carrying_the_error(codes):
    """For inputs that are nearly equal, this is what GPTQ does."""
    return codes.cumsum(1).round().diff(dim=1, prepend=codes[:, :1] * 0)


@case("compensated rounding")
def compensated(faulty):
    return on_a_grid(8, lambda codes: carrying_the_error(codes) * torch.tensor([1 + 0.2 * faulty, *[1] * 15])[:, None])


def test_noise_of_a_step_is_no_compensation_unless_the_file_declares_it():
    def noisy(codes):
        return codes + nets.noise(*codes.shape, seed=3) / 2

    assert on_a_grid(8, carrying_the_error, declared=False).passed and on_a_grid(8, noisy).passed
    assert "declares no compensation" in on_a_grid(8, noisy, declared=False).summary


@case("fitted scales")
def one_block_clipped(faulty):
    def change(codes):
        codes[0, :32] = (codes[0, :32] + 1.4 * nets.noise(32).sign()).round()
        codes[5] *= 1 - faulty
        return codes

    return on_a_grid(4, change)


def equalized():
    port, factors = nets.seeded(nets.mlp), nets.noise(32).exp()
    port.fc1.weight.data *= factors[:, None]
    port.fc1.bias.data *= factors
    port.fc2.weight.data /= factors
    return port


@case("rescaled channels", "corrected bias")
def rescaled(faulty):
    port = equalized()
    port.fc1.bias.data += 0.1 * faulty
    return judge(nets.seeded(nets.mlp), port)


@case("rounding")
def rescaled_and_rounded(faulty):
    return judge(nets.seeded(nets.mlp), high(equalized(), faulty, 1.05).half())


@case("made up for")
def table_turned(faulty):
    port, turn = nets.seeded(nets.Lookup), torch.linalg.qr(nets.noise(16, 16))[0]
    port.table.weight.data, port.head.weight.data = port.table.weight.data @ turn, port.head.weight.data @ turn
    port.table.weight.data[[250, 260]] = port.table.weight.data[[260, 250] if faulty else [250, 260]]
    return judge(nets.seeded(nets.Lookup), port, torch.arange(64).view(8, 8))


@case("folded")
def gain_in_the_code(faulty):
    gain, rare = nets.noise(4), nets.noise(12, 4)
    module = Net(
        lambda self, x: torch.where(x[:, :1] > 9, x @ self.rare, self.net(x) * self.gain), gain=gain, rare=rare
    )
    kept = {} if faulty else {"rare": rare}
    return judge(module, Net(lambda self, x: self.net(x) * gain.to(x), **kept))


@case("derived")
def ill_conditioned(faulty):
    return judge(module := losing_digits(3000), high(module, faulty))


@case("long sums")
def head_over_a_vocabulary(faulty):
    module = nets.seeded(lambda: nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 30_000)))
    module[2].weight.data = module[2].weight.data / 4 + 1
    module[2].bias.data[:3] += 17
    with stand_in.installed():
        return judge(module, high(module, faulty), checks="training", device="gpu")


@case("long sums in a layer")
def summed_in_order(faulty):
    module = nets.seeded(nn.Linear, 8192, 4)
    module.weight.data[:] = 0.1 + nets.noise(4, 1) / 100
    port = high(module, faulty, 1.001)
    port.__class__ = nets.InOrder
    return judge(module, port, 1 + nets.noise(2, 1).expand(2, 8192) / 10)


@case("large angles")
def a_million_positions(faulty):
    module = repos.module("llama", max_position_embeddings=2**21)
    port = copy.deepcopy(module)
    if faulty:
        port.model.rotary_emb.register_forward_pre_hook(
            lambda _, args, named: (args, named | {"position_ids": named["position_ids"].clamp(max=4096)}),
            with_kwargs=True,
        )
    return judge(module, port, None)


@case("rounded constants")
def table_in_half(faulty):
    def table():
        return torch.arange(12.0).sin()

    port = Net(lambda self, x: self.net(x + self.table), table=table().half())
    return judge(Net(lambda self, x: self.net(x + table().to(x))), high(port, faulty), checks="inference,training")


@case("int8 activations")
def unknown_operator(faulty):
    module, port = nets.seeded(nets.mlp), nets.seeded(nets.mlp)
    port.relu = nn.LeakyReLU(0.06) if faulty else port.relu
    quantization.quantize_dynamic(exported(port, X), "int8.onnx", reduce_range=True)
    with mock.patch.dict(unrounding._LOWERINGS):
        del unrounding._LOWERINGS["MatMulInteger"]
        report = judge(module, "int8.onnx")
    assert [row.status for row in report.failed_checks][:1] == ["inconclusive"] * faulty
    return report


@case("unseen ties")
def tie_broken_the_other_way(faulty):
    inputs, faint = X.clone(), torch.tensor([0.01, *[1] * 11])
    inputs[0, 0] = 1e-7
    port = Net(lambda self, x: self.net(x * (x.detach() - 1e-6).sign().add(1).div(2) * faint.to(x)))
    if faulty:
        port.net.fc1.weight.register_hook(lambda gradient: gradient * 1.1)
    return judge(Net(lambda self, x: self.net(x.relu() * faint.to(x))), port, inputs, "training")


def drifting(share, offset, faulty):
    def with_a_kink_at(kink, offset):
        return Net(lambda self, x: self.net(x + share * (((x / 20 + offset) - offset) - kink).relu()))

    return judge(with_a_kink_at(0, 200), with_a_kink_at(0.2 * faulty, offset).half(), checks="training")


case("drift")(partial(drifting, 5, 200))
case("flips")(partial(drifting, 0.1, 400))


@case("sensitive outputs")
def sensitive_inference(faulty):
    return judge(module := losing_digits(600), high(module, faulty, 1.05).half(), min_snr=0, min_agreement=0)


@case("sensitive step")
def sensitive_training(faulty):
    return judge(module := losing_digits(3000), high(module, faulty, 1.05).half(), checks="training")


class Angles(nn.Module):
    def forward(self, x):
        return (x[..., None] * (1e4 * torch.arange(1, 4) / 7)).sin().mean(-1)


@case("ill-conditioned layer")
def large_angles_in_a_layer(faulty):
    port = copy.deepcopy(module := nn.Sequential(Angles()))
    port[0].register_forward_hook(lambda _, inputs, output: output * (1.05 if faulty else 1))
    return judge(module, port, X, probe="none")


def test_the_arithmetic_of_a_mask_makes_no_layer_ill_conditioned():
    class Masking(nn.Module):
        def forward(self, x):
            return (x + (1 - (x > -1).to(x)) * -1e9).softmax(-1)

    port = copy.deepcopy(module := nn.Sequential(Masking()))
    port[0].register_forward_hook(lambda _, inputs, output: output * 1.0001)
    assert "layers" in [row.name for row in judge(module, port).failed_checks]


@case("ill-conditioned outputs")
def cancelling_inference(faulty):
    return judge(module := losing_digits(1e5), high(module, faulty))


@case("ill-conditioned step")
def norm_over_two_values(faulty):
    """The fault is between layers and in the backward pass alone, where the first step can't show it."""

    def norms(slope):
        net = Net(lambda self, x: self.net((y := self.norms(x)) * slope + y.detach() * (1 - slope)))
        net.norms = nets.seeded(
            lambda: nn.Sequential(*(one for _ in range(3) for one in (nn.Linear(12, 12), nn.BatchNorm1d(12))))
        )
        return net

    report = judge(norms(1), norms(1.002 if faulty else 1), 100 * X[:2], "training")
    assert [row.name for row in report.failed_checks] == ["frozen step"] * faulty
    return report


def test_an_output_that_an_allowance_explains_hides_no_other_in_a_probe():
    def with_a_second(change):
        return Net(lambda self, x: ((x + (offset := (x.abs().amax() > 9) * 3e4)) - offset, change(x)))

    report = judge(with_a_second(lambda x: x), with_a_second(lambda x: x * (1 + 3e-5 * (x.abs().amax() > 9))))
    assert [row.failures for row in report.failed_checks] == [["inputs 10 times as large: output.1"]]


def test_without_a_closer_check_a_sensitive_model_is_inconclusive():
    class Sensitive(nn.Linear):
        def forward(self, x):
            return (super().forward(x) + 300) - 300

    options = {"precision": "fp16", "executor": "export"}
    report = judge(nets.seeded(Sensitive, 12, 4), None, **options)
    assert not report.passed and report.summary.startswith("INCONCLUSIVE: inference outputs")


@case("cancelling parts")
def one_channel_cancels(faulty):
    def with_sizes(second):
        sizes, offsets = torch.tensor([1e-4, second, 9, 9]), torch.tensor([100.0, 0, 0, 0])
        return Net(lambda self, x: (self.net(x) * sizes.to(x) + offsets.to(x)) - offsets.to(x))

    return judge(with_sizes(1e-3), with_sizes(1.05e-3 if faulty else 1e-3))


@case("lost in a probe")
def cancels_when_large(faulty):
    def losing(change):
        def how(self, x):
            offset = (x.abs().amax() > 9) * 1e7
            return self.net((x + offset) - offset), change(x)

        return Net(how)

    return judge(losing(lambda x: x.clamp(-9, 9)), losing(lambda x: x.clamp(-9, 99 if faulty else 9)))


@case("tied outputs")
def order_of_close_scores(faulty):
    def ordering(by):
        return Net(lambda self, x: (scores := self.net(x), (scores + by * torch.arange(4)).flatten().argsort()))

    return judge(ordering(0), ordering(1e-3 * faulty), nets.noise(2000, 12))


def with_gradient(module, name, change, faulty):
    port = copy.deepcopy(module)
    if faulty:
        port.get_parameter(name).register_hook(change)
    return port


@case("zero gradients")
def bias_before_a_norm(faulty):
    module = nets.seeded(lambda: nn.Sequential(nn.Linear(12, 12), nn.BatchNorm1d(12), nn.Linear(12, 4)))
    return judge(module, with_gradient(module, "0.bias", lambda gradient: gradient + 1e-3, faulty), checks="training")


@case("sums over the batch")
def bias_under_a_mean(faulty):
    module = nets.seeded(lambda: nn.Sequential(nn.Conv2d(1, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    port = with_gradient(module, "0.bias", lambda gradient: gradient * 1.1, faulty)
    return judge(module, port, nets.noise(2, 1, 300, 300), "training")


@case("subnormal values")
def faint_branch(faulty):
    module = Net(lambda self, x: self.net(x).float() + 1e-9 * self.faint(self.norm(x)).float())
    module.norm, module.faint = torch.nn.LayerNorm(12), nets.seeded(lambda: torch.nn.Linear(12, 4))
    port = copy.deepcopy(module)
    port.faint.register_forward_pre_hook(lambda _, x: x[0] + faulty * (x[0] - x[0].detach()))
    return judge(module, port, checks="training", precision="fp16")


@case("rounded weight")
def large_weight(faulty):
    module = Net(lambda self, x: self.net(x) - 500)
    module.net.fc2.bias.data += 500
    rate = 0.12 if faulty else 0.1
    return judge(module, module, checks="training", candidate_optimizer=lambda m: torch.optim.SGD(m.parameters(), rate))


@case("accepted")
def cudnn_loses(faulty):
    def lossy(by):
        module = nets.seeded(nets.mlp)
        module.fc1.register_forward_hook(lambda _, __, y: y * by if y.is_cuda and torch.backends.cudnn.enabled else y)
        return module

    with stand_in.installed():
        assert judge(lossy(1.0001), None, device="gpu", record=True).passed
        return judge(lossy(1.01 if faulty else 1.0001), None, device="gpu")


@case("near ties")
def twin_classes(faulty):
    module = nets.seeded(nets.mlp)
    module.fc2.weight.data[1] = module.fc2.weight.data[0] + nets.noise(32) * 1e-4
    module.fc2.bias.data[:2] = 0
    module.fc2.bias.data += 1000 * faulty  # Then float16 can't tell the classes apart, at a ratio of 70 dB.
    return judge(module, copy.deepcopy(module).half(), nets.noise(256, 12))


@case("the task's figures")
def clear_classes(faulty):
    module = Net(lambda self, x: (x[:, :4] + 100) - 100)
    inputs = nets.noise(64, 12) / 4 + 2 * (1 - faulty) * torch.eye(12)[torch.arange(64) % 4]
    return judge(module, copy.deepcopy(module).half(), inputs, task="classify")


def kernels_high_by(share):
    def run(self, node, given, honest=Kernels.run):
        return [held * np.float32(1 + share) for held in honest(self, node, given)]

    return mock.patch.object(Kernels, "run", run)


@case("long sums in a node")
def a_million_terms(faulty):
    graph = written("g (float[N,1000000] x) => (float[1,1] y) { y = ReduceL1(x) }")
    with kernels_high_by(1e-3 if faulty else 5e-5):
        return judge(graph, None, noise(1, 10**6), probe="none")


@case("open to the kernel")
def saturated(faulty):
    text = "g (float[N,12] x) => (float[N,12] y) { a = Sub(x, by) y = Sigmoid(a) }"
    return judge(written(text, by=np.float32(40)), written(text, "b.onnx", by=np.float32(40 + faulty)))


@case("sensitive graph")
def far_from_its_mean(faulty):
    """Showing the mean keeps ONNX Runtime from fusing the norm, which it does with any power."""
    text = """g (float[N,12] x) => (float[N,12] y) { r = Add(x, far) m = ReduceMean(r, last) d = Sub(r, m)
        p = Pow(d, power) q = ReduceMean(p, last) e = Add(q, tiny) s = Sqrt(e)
        n = Div(d, s) k = Mul(n, g) y = Add(k, g) }"""
    numbers = {"far": np.float32(1e4), "power": np.float32(4 if faulty else 2), "tiny": np.float32(1e-5)}
    return judge(written(text, last=np.array([-1]), g=noise(12), **numbers), None)


def test_every_allowance_has_a_case():
    assert sorted(CASES) == sorted(allowance.name for allowance in ALLOWANCES)


@pytest.mark.parametrize("allowance", ALLOWANCES, ids=lambda allowance: allowance.name)
def test_it_lets_the_honest_through_and_no_gross_fault(allowance):
    honest = CASES[allowance.name](False)
    assert honest.passed, honest.summary
    if allowance.evidence or allowance.name in ("accepted", "near ties", "the task's figures"):
        assert allowance.name in {name for row in honest.checks for name in row.allowances}
    assert not CASES[allowance.name](True).passed
