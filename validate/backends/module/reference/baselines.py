"""The runs that show what a candidate's arithmetic alone costs on this model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from zoo.validate.backends.module.eager import EagerRuntime
from zoo.validate.core.runtime import HALVES, Runtime, Setup
from zoo.validate.devices.accelerators import is_gpu

# The positions of the arguments that are multiplied.
_FACTORS: dict[str, tuple[int, ...]] = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2)}
_FACTORS |= {"convolution": (0, 1), "convolution_backward": (0, 1, 2)}
_BITS_DROPPED = 13


def baselines(module: nn.Module, candidate: Runtime, channels_last: bool) -> Iterator[EagerRuntime]:
    """The reference's code on the CPU, in the candidate's arithmetic and layout. The first that runs counts."""
    arithmetic = candidate.arithmetic
    kind = _Rounding if (is_gpu(candidate.device) and arithmetic != "fp32") or arithmetic == "int8" else EagerRuntime
    cast = [kind(module, dtype=candidate.stored_type)] if candidate.stored_type and arithmetic in HALVES else []
    for runtime in (*cast, kind(module, precision=arithmetic, dtype=torch.float32)):
        runtime.channels_last, runtime.workarounds.lenient, runtime.is_a_standard = channels_last, True, True
        yield runtime


class _Rounding(EagerRuntime):
    @contextmanager
    def prepared(self, setup: Setup, sparing: bool = False) -> Iterator[None]:
        with super().prepared(setup, sparing), _Products(self.precision):
            yield


class _Products(TorchDispatchMode):
    """A GPU sums in float32, where a CPU's half-precision kernels may not. TF32 keeps ten bits of each factor."""

    def __init__(self, arithmetic: str) -> None:
        super().__init__()
        self.tf32, self.int8 = arithmetic == "tf32", arithmetic == "int8"

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        factors, kwargs = _FACTORS.get(func.__name__.partition(".")[0], ()), kwargs or {}
        if factors and self.int8:
            given = (_in_eight_bits(item) if at == factors[0] else item for at, item in enumerate(args))
            return _in_eight_bits(func(*given, **kwargs))
        if factors and (half := args[factors[0]].dtype) in HALVES.values() and not kwargs.keys() & {"out"}:
            wide = func(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs)
            return tree_map_only(torch.Tensor, lambda result: result.to(half), wide)
        return func(
            *(_rounded(item) if self.tf32 and at in factors else item for at, item in enumerate(args)), **kwargs
        )


def _rounded(values: torch.Tensor) -> torch.Tensor:
    if values.dtype != torch.float32 or values.is_sparse:
        return values
    half = 1 << (_BITS_DROPPED - 1)
    return ((values.view(torch.int32) + half) & -(1 << _BITS_DROPPED)).view(torch.float32)


def _in_eight_bits(values: torch.Tensor) -> torch.Tensor:
    sizes = values[values.isfinite()] if values.is_floating_point() else values.new_zeros(0)
    step = float(sizes.max().clamp(min=0) - sizes.min().clamp(max=0)) / 255 if sizes.numel() else 0.0
    return (values / step).round_().mul_(step) if step else values
