"""The one allowance for a gradient that is a long sum, over the batch and the image. It follows the terms' sizes."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from zoo.models.batch import named_tensors
from zoo.validate.core.metrics import EPSILON

_NOTHING = 1e-12


def rounding_of_sums(
    layer: nn.Module, like: torch.Tensor, incoming: Iterable[torch.Tensor], given: torch.Tensor, channels_last: bool
) -> torch.Tensor:
    """What may be lost in a parameter's gradient of this shape and type. `given` is the layer's input."""
    shape = like.shape
    # On a CPU, a layer norm sums its gradients in its input's type.
    types = [held.dtype for held in (like, given) if held.is_floating_point() and isinstance(layer, nn.LayerNorm)]
    epsilon = max([EPSILON, *(torch.finfo(kind).eps / 2 for kind in types)])
    is_vector = sum(size > 1 for size in shape) <= 1
    channels = shape.numel() if is_vector else shape[0]
    in_float64 = isinstance(layer, _BatchNorm) and not channels_last  # as torch sums there
    lost = torch.zeros(channels, dtype=torch.float64)
    if isinstance(layer, nn.LayerNorm) and given.shape[-len(shape) :] == shape:  # Those of its gain, too.
        normalized = torch.layer_norm(given.double(), shape)
        incoming = [one for terms in incoming if terms.shape == given.shape for one in (terms, terms * normalized)]
    for terms in incoming:
        axes = {axis % terms.ndim for axis in (1, -1) if terms.ndim > 1 and terms.shape[axis] == channels}
        for rows in [terms.movedim(axis, 0).reshape(channels, -1) for axis in axes]:
            lost += _lost(rows.detach().double(), epsilon, repeats=is_vector and not in_float64) / len(axes)
    if is_vector:
        return lost.view(shape)
    size = float(given.detach().abs().mean()) if given.is_floating_point() else 0.0
    return (lost * size).nan_to_num(0, 0).view(-1, *[1] * (len(shape) - 1))


def _lost(rows: torch.Tensor, epsilon: float, repeats: bool) -> torch.Tensor:
    """Each term is rounded. So is each partial sum: at random, or to one side while the terms stay the same to it."""
    partial_sums = rows.cumsum(1).abs_()
    lost = 2 * (rows.abs().sum(1) + partial_sums.norm(dim=1))
    if repeats:
        same = (rows.diff(dim=1).abs_() <= epsilon * partial_sums[:, 1:]) & (rows[:, 1:] != 0)
        lost += (partial_sums[:, 1:] * (same | _cancels(rows, partial_sums))).sum(1)
    return (epsilon * lost).nan_to_num(0, 0)


def _cancels(rows: torch.Tensor, partial_sums: torch.Tensor) -> torch.Tensor:
    """To nothing, in float64. A norm then took the terms' mean out, and each carries the rounding of that sum."""
    return partial_sums[:, -1:] < _NOTHING * rows.abs().sum(1, keepdim=True)


@contextmanager
def noting_sums(module: nn.Module, names: Iterable[str], channels_last: bool) -> Iterator[dict[str, torch.Tensor]]:
    """Yields the allowances of these parameters, which a backward pass fills in."""
    found: dict[str, torch.Tensor] = {}

    def add(name: str, layer: nn.Module, given: torch.Tensor, incoming: torch.Tensor) -> None:
        lost = rounding_of_sums(layer, module.get_parameter(name), [incoming], given, channels_last)
        found[name] = found[name] + lost if name in found else lost

    def watch(name: str, layer: nn.Module, args: Any, result: Any) -> None:
        for _, output in named_tensors("", result):
            if output.requires_grad and args and isinstance(args[0], torch.Tensor):
                output.register_hook(partial(add, name, layer, args[0].detach()))

    with ExitStack() as hooks:
        for name in names:
            layer = module.get_submodule(name.rpartition(".")[0])
            if not isinstance(layer, torch.jit.ScriptModule):
                hooks.callback(layer.register_forward_hook(partial(watch, name)).remove)
        yield found
