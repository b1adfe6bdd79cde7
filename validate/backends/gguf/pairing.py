"""Finds what each tensor of a GGUF file is made of, in any architecture.

Names say where to look, and values which layout it has. Whether llama.cpp reads it that way shows when it runs.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from zoo.models.paging import in_float32, paged
from zoo.validate.backends.gguf import names
from zoo.validate.backends.gguf.layouts import Layout, in_slabs, is_near, layouts_of
from zoo.validate.core.forms import Form, Part, as_it_is
from zoo.validate.core.origins import Origin
from zoo.validate.core.runtime import Tensors, widened
from zoo.validate.core.stored import Weight

_SAME = 1e-4  # A vector is stored in float32, so it is the model's but for the last digits.
_ANOTHER_FACTOR = 0.08  # Rounding moves the size of a row by less.
_MULTIPLIER = re.compile("multiplier|scale")


class Change(NamedTuple):
    """What a converter computes once, for llama.cpp not to do it at each token."""

    apply: Callable[[torch.Tensor], torch.Tensor]
    undo: Callable[[torch.Tensor], torch.Tensor]


_NONE = Change(as_it_is, as_it_is)
_OF_SMALL_TENSORS = (
    Change(lambda held: held + 1, lambda held: held - 1),  # Gemma's norms
    Change(lambda held: -held.exp(), lambda held: (-held).log()),  # a state space's decay
    Change(torch.exp, torch.log),
)


class Pairing:
    def __init__(self, weights: Tensors, config: Any, rotary_heads: int | None = None) -> None:
        """With `rotary_heads`, the size of a head, queries and keys are known to have their halves interleaved."""
        self.weights = {name: held for name, held in weights.items() if held.is_floating_point() and held.numel()}
        self.names, self.rotary_heads = names.Names(self.weights), rotary_heads
        self.factors = _factors_in(config)
        self.origins: dict[tuple[str, Change], Origin] = {}
        self.taken: set[str] = set()

    def forms(self, stored: Sequence[Weight]) -> dict[str, Form]:
        found: dict[str, Form] = {}
        for find in (self._scaled, self._by_name, self._by_value, self._joined, self._at_fault):
            for weight in (one for one in stored if one.name not in found and one.values.numel()):
                if parts := find(weight):
                    found[weight.name] = Form(tuple(parts), weight.values.shape)
                    self.taken |= {part.origin.name for part in parts}
        return found

    def _by_name(self, weight: Weight) -> list[Part]:
        named = self._free_first(self.names.named(weight.name))
        if self.rotary_heads and re.search(r"\.attn_[qk]\.", weight.name):
            for name in (name for name in named if self.weights[name].shape == weight.values.shape):
                rows = torch.arange(len(weight.values)).view(-1, 2, self.rotary_heads // 2).mT.flatten()
                return [Part(self._origin(name), Layout(rows))]
        return self._among(weight, named)

    def _by_value(self, weight: Weight) -> list[Part]:
        return self._among(weight, self._free_first(self.names.beside(weight.name)))

    def _among(self, weight: Weight, sources: Sequence[str], changes: Sequence[Change] = ()) -> list[Part]:
        """A vector's few values are near to many, so it has to be exact."""
        values, is_exact = weight.values, not weight.is_lossy
        changes = changes or (_NONE, *_OF_SMALL_TENSORS * (is_exact and not re.search("attn|ffn|embd", _kind(weight))))
        for name, change in itertools.product(sources, changes):
            if (self.weights[name].squeeze().ndim > 1) != weight.is_matrix:
                continue
            for part in self._parts(values, self._origin(name, change), names.is_a_table(weight.name)):
                if weight.is_matrix and change not in _OF_SMALL_TENSORS:
                    return [part]
                if torch.allclose(
                    values.flatten(), part.arrange(part.origin.values).flatten(), _rounding(weight), 1e-7
                ):
                    return [part]
        return []

    def _parts(self, values: torch.Tensor, origin: Origin, in_order: bool) -> Iterator[Part]:
        whole = origin.values
        if whole.squeeze().shape == values.squeeze().shape and is_near(in_slabs(values, 1), in_slabs(whole, 1)):
            yield Part(origin)
        for layout in layouts_of(values, whole, in_order):
            yield Part(origin, layout, values.numel() / whole.numel())

    def _joined(self, weight: Weight) -> list[Part]:
        """Several whole tensors, one after the other: experts, or queries, keys and values."""
        rest, parts = weight.values.flatten(), []
        free = [name for name in self.names.beside(weight.name) if name not in self.taken]
        while len(rest):
            fitting = (name for name in free if self.weights[name].numel() <= len(rest))
            pieces = ((name, rest[: self.weights[name].numel()].view(self.weights[name].shape)) for name in fitting)
            found = (self._among(Weight(weight.name, piece, weight.encoding), [name]) for name, piece in pieces)
            if not (part := next(filter(None, found), None)):
                return []
            parts += part
            free.remove(part[0].origin.name)
            rest = rest[part[0].size :]
        return parts

    def _scaled(self, weight: Weight) -> list[Part]:
        """Each run of rows by what the config states, and by nothing else."""
        for name in self.names.beside(weight.name) if len(self.factors) > 1 else ():
            if (exact := widened(self.weights[name])).shape != weight.values.shape or exact.ndim != 2:
                continue
            ratios = (weight.values * exact).sum(1) / exact.square().sum(1)
            jumps = (ratios.log().diff().abs() > _ANOTHER_FACTOR).nonzero().flatten() + 1
            runs = ratios.tensor_split(jumps) if len(jumps) < len(self.factors) else ()
            stated = [self.factors[(self.factors - run.mean()).abs().argmin()].expand(len(run)) for run in runs]
            if stated and (factors := torch.cat(stated)[:, None]).ne(1).any():
                change = Change(partial(torch.mul, other=factors), partial(torch.div, other=factors))
                if (ratios / factors[:, 0]).mean().sub(1).abs() < _ANOTHER_FACTOR / 4:
                    return self._among(weight, [name], [change])
        return []

    def _at_fault(self, weight: Weight) -> list[Part]:
        """It is no rounding of anything, so it is compared with what it is nearest to."""
        free = [name for name in self.names.beside(weight.name) if name not in self.taken]
        parts = [
            Part(self._origin(name, change))
            for name in [name for name in self.names.named(weight.name) if name in free] or free
            for change in (_NONE, *_OF_SMALL_TENSORS * (not weight.is_matrix))
            if self.weights[name].numel() == weight.values.numel()
        ]
        distances = [(part.origin.values.flatten() - weight.values.flatten()).nan_to_num(1e9).norm() for part in parts]
        return [parts[int(torch.stack(distances).argmin())]] if parts else []

    def _free_first(self, sources: Sequence[str]) -> list[str]:
        return sorted(sources, key=self.taken.__contains__)

    def _origin(self, name: str, change: Change = _NONE) -> Origin:
        if (name, change) not in self.origins:
            values = paged(change.apply(in_float32(self.weights[name])))
            self.origins[name, change] = Origin(name, values, (name,), change.undo, change is not _NONE)
        return self.origins[name, change]


def _kind(weight: Weight) -> str:
    return weight.name if weight.is_matrix else ""


def _rounding(weight: Weight) -> float:
    return 2.0**-7 if weight.is_lossy else _SAME


def _factors_in(config: Any) -> torch.Tensor:
    stated = (value for key, value in config.to_dict().items() if _MULTIPLIER.search(key))
    numbers = [one for value in stated for one in (value if isinstance(value, list) else [value])]
    numbers = [float(one) for one in numbers if type(one) in (int, float) and one > 0]
    products = {math.prod(some) for count in range(3) for some in itertools.combinations(numbers, count)}
    return torch.tensor(sorted(products), dtype=torch.float32)
