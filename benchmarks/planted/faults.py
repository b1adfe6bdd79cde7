"""Faults of the kinds that ports and kernels have, each in one layer."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

SLIGHTLY = 1.001


@dataclass(frozen=True)
class Fault:
    part: str
    name: str
    site: str
    plant: Callable[[nn.Module], object] | None = None
    optimizer_group: dict | None = None  # the faulty layer's settings in the optimizer

    def __str__(self):
        return f"{self.part}: {self.name}"

    def port(self, subject):
        """The faulty module, and the keywords of validate_model that go with it."""
        module, site = subject.copy(), subject.sites[self.site]
        if self.plant:
            self.plant(module.get_submodule(site))
            return module, {}

        def make_optimizer(model):
            own = set(model.get_submodule(site).parameters())
            groups = [[held for held in model.parameters() if (held in own) == faulty] for faulty in (False, True)]
            return torch.optim.SGD([{"params": groups[0]}, {"params": groups[1], **self.optimizer_group}], lr=0.1)

        return module, {"candidate_optimizer": make_optimizer}


class ChangeGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, change):
        ctx.change = change
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.change(gradient), None


def scaled(x):
    return x * SLIGHTLY


def one_nan(x):
    mask = torch.zeros(x.shape, device=x.device)
    mask.view(-1)[mask.numel() // 3] = torch.nan
    return x + mask


def last_lost(axis):
    return lambda x: x.index_fill(axis, torch.tensor([x.shape[axis] - 1], device=x.device), 0)


def rounded_to(dtype):
    return lambda x: x + (x.to(dtype).to(x.dtype) - x).detach()


def on_output(change):
    return lambda layer: layer.register_forward_hook(lambda _, inputs, output: change(output))


def on_input(change):
    return lambda layer: layer.register_forward_pre_hook(lambda _, inputs: change(inputs[0]))


def on_input_gradient(change):
    return on_input(lambda x: ChangeGradient.apply(x, change))


def on_weight_gradient(change):
    return lambda layer: layer.weight.register_hook(change)


def on_weight(change):
    return lambda layer: layer.weight.data.copy_(change(layer.weight.data))


def setting(**values):
    return lambda layer: vars(layer).update(values)


def computing(forward):
    """`forward` gets the layer's own forward, then its input."""

    def plant(layer):
        own = layer.forward
        layer.forward = lambda x: forward(own, x)

    return plant


def biased_running_variance(layer):
    def forward(x):
        before = layer.running_var.clone()
        output = type(layer).forward(layer, x)
        if layer.training:
            layer.running_var = before.lerp(x.detach().var((0, 2, 3), correction=0), layer.momentum)
        return output

    layer.forward = forward


def unbiased_normalization(layer):
    def forward(x):
        axes = (0, 2, 3) if x.ndim == 4 else (-1,)
        if x.ndim == 4 and not layer.training:
            return type(layer).forward(layer, x)
        shape = (-1, 1, 1) if x.ndim == 4 else (-1,)
        type(layer).forward(layer, x)
        normal = (x - x.mean(axes, keepdim=True)) / (x.var(axes, keepdim=True) + layer.eps).sqrt()
        return normal * layer.weight.view(shape) + layer.bias.view(shape)

    layer.forward = forward


def attention_scaled_twice(layer):
    layer.attend = lambda query, key, value: type(layer).attend(layer, query * SLIGHTLY, key, value)


def straight_through(own, x):
    return x + (own(x.clone()) - x).detach()


FAULTS = [
    Fault("forward", "output 0.1% off", "weighted", on_output(scaled)),
    Fault("forward", "weight 0.1% off", "weighted", on_weight(scaled)),
    Fault("forward", "a lost slice", "weighted", on_output(last_lost(1))),
    Fault("forward", "one NaN", "weighted", on_output(one_nan)),
    Fault("forward", "bfloat16 input", "weighted", on_input(rounded_to(torch.bfloat16))),
    Fault("forward", "TF32-like input", "weighted", on_input(rounded_to(torch.float16))),
    Fault("forward", "replicate padding", "conv", setting(padding_mode="replicate")),
    Fault("forward", "flipped kernel", "conv", on_weight(lambda weight: weight.flip(2, 3))),
    Fault("forward", "epsilon 1e-3", "norm", setting(eps=1e-3)),
    Fault("forward", "unbiased variance", "norm", unbiased_normalization),
    Fault(
        "forward",
        "activation leaks 0.1%",
        "activation",
        computing(lambda own, x: 1e-3 * x.clamp(max=0) + own(x.clone())),
    ),
    Fault("forward", "ReLU cuts at 0.005", "relu", computing(lambda own, x: (x > 0.005) * own(x))),
    Fault("forward", "tanh GELU", "gelu", setting(approximate="tanh")),
    Fault("forward", "dropout left on", "activation", on_output(lambda x: functional.dropout(x, 0.001))),
    Fault(
        "forward",
        "pool pads on one side",
        "pool",
        computing(lambda _, x: functional.max_pool2d(x, 3, 2, ceil_mode=True)),
    ),
    Fault("forward", "block 0.1% off", "block", on_output(scaled)),
    Fault("forward", "attention scale 0.1% off", "attention", attention_scaled_twice),
    Fault("weight gradient", "0.1% off", "weighted", on_weight_gradient(scaled)),
    Fault("weight gradient", "norm's 0.1% off", "norm", on_weight_gradient(scaled)),
    Fault("weight gradient", "a lost slice", "weighted", on_weight_gradient(last_lost(0))),
    Fault("weight gradient", "one NaN", "weighted", on_weight_gradient(one_nan)),
    Fault("weight gradient", "bfloat16", "weighted", on_weight_gradient(rounded_to(torch.bfloat16))),
    Fault("weight gradient", "missing", "weighted", lambda layer: layer.weight.requires_grad_(False)),
    Fault("input gradient", "0.1% off", "weighted", on_input_gradient(scaled)),
    Fault("input gradient", "last sample lost", "weighted", on_input_gradient(last_lost(0))),
    Fault("input gradient", "one NaN", "norm", on_input_gradient(one_nan)),
    Fault("input gradient", "float16", "norm", on_input_gradient(rounded_to(torch.float16))),
    Fault("input gradient", "missing", "weighted", on_input(torch.detach)),
    Fault("input gradient", "activation passed straight through", "activation", computing(straight_through)),
    Fault("buffers", "momentum 0.101", "batch norm", setting(momentum=0.101)),
    Fault("buffers", "momentum on the old value", "batch norm", setting(momentum=0.9)),
    Fault("buffers", "never updated", "batch norm", setting(momentum=0.0)),
    Fault("buffers", "updated twice", "batch norm", computing(lambda own, x: (own(x.detach()), own(x))[1])),
    Fault("buffers", "biased running variance", "batch norm", biased_running_variance),
    Fault("update", "learning rate 0.1% off", "weighted", optimizer_group={"lr": 0.1 * SLIGHTLY}),
    Fault("update", "stray weight decay", "norm", optimizer_group={"weight_decay": 1e-4}),
    Fault("update", "layer left out", "weighted", optimizer_group={"lr": 0.0}),
]


def faults_for(subject):
    return [fault for fault in FAULTS if fault.site in subject.sites]
