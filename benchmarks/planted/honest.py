"""Ports that compute the same function in another way. None of them may fail."""

import math
from functools import partial

import torch
from torch import nn
from torch.nn import functional

from planted.subjects import Attention


def rewritten(forwards):
    def port(subject):
        module = subject.copy()
        for layer in module.modules():
            for kind, forward in forwards.items():
                if isinstance(layer, kind):
                    setattr(layer, "attend" if kind is Attention else "forward", partial(forward, layer))
        return module

    return port


def conv_in_halves(layer, x):
    """The kernel's first row, then the rest."""
    first = torch.zeros_like(layer.weight)
    first[:, : (layer.weight.shape[1] + 1) // 2, :1] = 1
    return layer._conv_forward(x, layer.weight * first, None) + layer._conv_forward(
        x, layer.weight * (1 - first), layer.bias
    )


def linear_reversed(layer, x):
    return functional.linear(x.flip(-1), layer.weight.flip(-1), layer.bias)


class NativeConvolution(torch.autograd.Function):
    """torch's own kernels, in place of oneDNN's or cuDNN's."""

    @staticmethod
    def forward(ctx, x, weight, layer):
        ctx.save_for_backward(x, weight)
        ctx.settings = layer.stride, layer.padding, layer.dilation, False, (0, 0), layer.groups
        with native_kernels():
            return torch.convolution(x, weight, None, *ctx.settings)

    @staticmethod
    def backward(ctx, gradient):
        with native_kernels():
            return torch.ops.aten.convolution_backward(
                gradient, *ctx.saved_tensors, None, *ctx.settings, (True, True, False)
            )


def conv_natively(layer, x):
    output = NativeConvolution.apply(x, layer.weight, layer)
    return output if layer.bias is None else output + layer.bias[:, None, None]


class native_kernels:
    def __enter__(self):
        self.before = torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled, torch._C._get_nnpack_enabled()
        self.set(False, False, False)

    def __exit__(self, *exception):
        self.set(*self.before)

    def set(self, mkldnn, cudnn, nnpack):
        torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled = mkldnn, cudnn
        torch._C._set_nnpack_enabled(nnpack)


def channels_last(subject):
    """For the transformer, which has no channels, every matrix is stored transposed."""
    module = subject.copy()
    if subject.image_size:
        module.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous(memory_format=torch.channels_last))
        return module.to(memory_format=torch.channels_last)
    for parameter in module.parameters():
        parameter.data = parameter.data.t().contiguous().t()
    return module


def batch_norm_by_hand(layer, x):
    mean, variance = layer.running_mean, layer.running_var
    if layer.training:
        variance, mean = torch.var_mean(x, (0, 2, 3), correction=0)
        count = x.numel() / x.shape[1]
        layer.running_mean.lerp_(mean.detach(), layer.momentum)
        layer.running_var.lerp_(variance.detach() * count / (count - 1), layer.momentum)
        layer.num_batches_tracked += 1
    scale = layer.weight * (variance + layer.eps).rsqrt()
    return (x - mean[:, None, None]) * scale[:, None, None] + layer.bias[:, None, None]


def layer_norm_by_hand(layer, x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + layer.eps).sqrt() * layer.weight + layer.bias


def max_pool_by_windows(layer, x):
    padded = functional.pad(x, [layer.padding] * 4, value=-math.inf)
    windows = padded.unfold(2, layer.kernel_size, layer.stride).unfold(3, layer.kernel_size, layer.stride)
    return windows.flatten(-2).max(-1).values


HONEST = {
    "another summation order": rewritten({nn.Conv2d: conv_in_halves, nn.Linear: linear_reversed}),
    "another back end": rewritten(
        {
            nn.Conv2d: conv_natively,
            Attention: lambda _, *parts: functional.scaled_dot_product_attention(*parts),
        }
    ),
    "channels-last": channels_last,
    "other operators": rewritten(
        {
            nn.BatchNorm2d: batch_norm_by_hand,
            nn.LayerNorm: layer_norm_by_hand,
            nn.ReLU: lambda _, x: torch.maximum(x, x.new_zeros(())),
            nn.ReLU6: lambda _, x: torch.where(x > 0, x, 0).clamp(max=6),
            nn.GELU: lambda _, x: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
            nn.MaxPool2d: max_pool_by_windows,
            nn.Linear: lambda layer, x: torch.einsum("...i,oi->...o", x, layer.weight) + layer.bias,
        }
    ),
}
