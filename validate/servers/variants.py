"""The reference as servers round it, honestly or not, and with another rotary base."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from zoo.validate.core.runtime import Tensors
from zoo.validate.servers.scoring import Variant

_RUN, _ROTARY_BASES = 32, (10_000, 100_000, 500_000, 1_000_000)
Rounding = Callable[[torch.Tensor], torch.Tensor]


def _in_runs(values: torch.Tensor, levels: int) -> torch.Tensor:
    """The largest of each 32 values gets the last code, as in llama.cpp's Q4_0."""
    runs = values.reshape(-1, _RUN if values.shape[-1] % _RUN == 0 else values.shape[-1])
    steps = (runs.gather(1, runs.abs().argmax(1, keepdim=True)) / -levels).half().to(runs.dtype)
    return (runs / steps).nan_to_num_(0, 0, 0).round_().clamp_(-levels, levels - 1).mul_(steps).view(values.shape)


def _as_it_is(values: torch.Tensor) -> torch.Tensor:
    return values


@dataclass(eq=False)
class _Rounded(TorchFunctionMode):
    weights: Rounding = _as_it_is
    inputs: Rounding = _as_it_is
    results: Rounding = _as_it_is
    cache: Rounding = _as_it_is
    vocabulary: int = 0  # A head of this many rows is spared.

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.linear and len(args[1]) != self.vocabulary:
            args = (self.inputs(args[0]), self.weights(args[1]), *args[2:])
        elif function is torch.addmm:
            args = (args[0], self.inputs(args[1]), self.weights(args[2].T).T)
        elif getattr(function, "__name__", "") == "_grouped_mm":  # of experts
            args = (self.inputs(args[0]), self.weights(args[1].mT).mT, *args[2:])
        elif function is functional.scaled_dot_product_attention:
            args = (args[0], self.cache(args[1]), self.cache(args[2]), *args[3:])
        else:
            return function(*args, **kwargs)
        return self.results(function(*args, **kwargs))


def _in_8_bits(values: torch.Tensor) -> torch.Tensor:
    return _in_runs(values, 128)


def _in_4_bits(values: torch.Tensor) -> torch.Tensor:
    return _in_runs(values, 8)


def _in_bfloat16(values: torch.Tensor) -> torch.Tensor:
    return values.bfloat16().to(values.dtype)


HONEST = Variant(mode=_Rounded(_in_8_bits, _in_8_bits, _in_bfloat16, _in_bfloat16))
FOUR_BIT_CACHE = Variant(mode=_Rounded(cache=_in_4_bits))


def four_bit_weights(vocabulary: int) -> Variant:
    return Variant(mode=_Rounded(weights=_in_4_bits, vocabulary=vocabulary))


def other_rotations(weights: Tensors) -> Iterator[tuple[int, Variant]]:
    """With no scaling."""
    own = {name: held for name, held in weights.items() if name.endswith("inv_freq")}
    for base in _ROTARY_BASES if own else ():
        changed = {name: (base ** -(torch.arange(len(held)) / len(held))).to(held) for name, held in own.items()}
        if not all(torch.allclose(changed[name], own[name], 1e-3, 0) for name in own):
            yield base, Variant(changed)
