"""Other refactors than those that the pairing was written for. Each passes, and fails with a gradient 1% off."""

import copy
from functools import partial

import nets
import pytest
import refactors
import torch
from support import check
from torch import nn
from torch.nn import functional

import zoo

X = nets.noise(4, 6, 32)
judge = partial(zoo.validate_model, inputs=X, device="cpu")


class Made(nn.Module):
    def __init__(self, how, **parts):
        super().__init__()
        self.how = how
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part.detach().clone()) if torch.is_tensor(part) else part)

    def forward(self, x):
        return self.how(self, x)


def linear(weight, bias=None):
    layer = nn.Linear(*weight.shape[::-1], bias=bias is not None)
    layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
    return layer


def attend(q, k, v):
    heads = (one.unflatten(-1, (-1, 8)).transpose(1, 2) for one in (q, k, v))
    return functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)


def a_layer_for_each_head():
    heads = nn.ModuleList(nn.ModuleList(nn.Linear(32, 8, bias=False) for _ in "qkv") for _ in range(4))
    old = Made(lambda self, x: torch.cat([attend(*(one(x) for one in head)) for head in self.heads], -1), heads=heads)
    joined = linear(torch.cat([head[at].weight for at in range(3) for head in heads]))
    return old, Made(lambda self, x: attend(*self.qkv(x).chunk(3, -1)), qkv=joined)


def torchs_attention_cut_up():
    old = Made(lambda self, x: self.mha(x, x, x)[0], mha=nn.MultiheadAttention(32, 4, batch_first=True))
    parts = map(linear, old.mha.in_proj_weight.chunk(3), old.mha.in_proj_bias.chunk(3))
    out = linear(old.mha.out_proj.weight, old.mha.out_proj.bias)
    return old, Made(lambda self, x: self.o(attend(*(one(x) for one in self.qkv))), o=out, qkv=nn.ModuleList(parts))


def stacked_experts():
    experts = nn.ModuleList(nn.Linear(32, 16) for _ in range(6))
    old = Made(lambda self, x: torch.stack([one(x).tanh() for one in self.experts], 2), experts=experts)
    weights, biases = torch.stack([one.weight.T for one in experts]), torch.stack([one.bias for one in experts])
    return old, Made(lambda self, x: (torch.einsum("btd,edh->bteh", x, self.w) + self.b).tanh(), w=weights, b=biases)


def convolution_as_a_product():
    old = Made(lambda self, x: self.conv(x.mT).mT.relu(), conv=nn.Conv1d(32, 32, 1))
    return old, Made(lambda self, x: self.conv(x).relu(), conv=linear(old.conv.weight[..., 0], old.conv.bias))


def transposed_under_its_name():
    old = Made(lambda self, x: self.fc(x), fc=nn.Linear(32, 32))
    layer = Made(lambda self, x: x @ self.weight + self.bias, weight=old.fc.weight.T.contiguous(), bias=old.fc.bias)
    return old, Made(lambda self, x: self.fc(x), fc=layer)


def rotary_pairs_as_halves():
    old = Made(lambda self, x: (y := self.wq(x))[..., ::2] * y[..., 1::2].cos(), wq=nn.Linear(32, 32))
    order = torch.arange(32).view(16, 2).T.flatten()
    halves = linear(old.wq.weight[order], old.wq.bias[order])
    return old, Made(lambda self, x: (y := self.q_proj(x))[..., :16] * y[..., 16:].cos(), q_proj=halves)


def a_tie_under_other_names():
    table = nn.Linear(32, 32, bias=False)
    old = Made(lambda self, x: self.table(x).tanh() @ self.table.weight, table=table)
    first, second = linear(table.weight), nn.Linear(32, 32, bias=False)
    second.weight = first.weight
    return old, Made(lambda self, x: self.a(x).tanh() @ self.b.weight, a=first, b=second)


def inputs_side_by_side():
    old = Made(
        lambda self, x: self.a(x[..., :20]) + self.b(x[..., 20:]), a=nn.Linear(20, 40, False), b=nn.Linear(12, 40)
    )
    return old, Made(lambda self, x: self.both(x), both=linear(torch.cat([old.a.weight, old.b.weight], 1), old.b.bias))


def zeros_at_the_start():
    parts = nn.ModuleList(linear(torch.zeros(32, 32), torch.zeros(32)) for _ in range(6))
    old = Made(
        lambda self, x: sum((at + 1) * x * (one(x) + at).sin() for at, one in enumerate(self.parts)), parts=parts
    )

    def joined(self, x):
        return sum((at + 1) * x * (one + at).sin() for at, one in enumerate(self.all(x).chunk(6, -1)))

    return old, Made(joined, all=linear(torch.zeros(192, 32), torch.zeros(192)))


KINDS = [a_layer_for_each_head, torchs_attention_cut_up, stacked_experts, convolution_as_a_product]
KINDS += [transposed_under_its_name, rotary_pairs_as_halves, a_tie_under_other_names, inputs_side_by_side]
KINDS += [zeros_at_the_start]


@pytest.mark.parametrize("the_other_way", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_it_passes_and_a_wrong_gradient_fails(kind, the_other_way):
    torch.manual_seed(0)
    model, port = kind()[:: -1 if the_other_way else 1]
    report = judge(model, candidate=port, optimizer="sgd:momentum=0.9", strict=True)
    assert report.passed and check(report, "training.update").compared == len([*model.parameters()]), report.summary
    port = copy.deepcopy(port)
    next(port.parameters()).register_hook(lambda gradient: gradient * 1.01)
    assert check(judge(model, candidate=port), "training.gradients").fails


@pytest.mark.parametrize("executor", ["recompute", "export", pytest.param("data-parallel", marks=pytest.mark.slow)])
def test_a_refactor_under_an_executor_and_as_a_saved_run(executor):
    model = refactors.model(1, like_a_library=True)
    assert judge(model, candidate=refactors.Refactor(model), executor=executor, save_run="port.run").passed
    assert check(zoo.validate_model(model, run="port.run"), "training.gradients").status == "passed"


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_a_fault_in_a_module_that_the_user_compiled_is_no_crash():
    model = refactors.model(2)
    port = torch.compile(refactors.Refactor(model, "scale"), backend="eager")
    assert judge(model, candidate=port, checks="inference").culprit == "1"
