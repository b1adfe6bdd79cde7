"""Finds a port's matrix among the model's row by row: joined from unequal parts, interleaved by head, or stacked."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch

from zoo.validate.core.forms import Form, Part
from zoo.validate.core.origins import Origin
from zoo.validate.core.stored import Weight

_SIGNS = 62  # Rounding keeps a value's sign, so those of a row's first values are its key.
_ALIKE, _NEAR = 8, 0.25


def _by_first_axis(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten(1)


def _by_last_axis(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten(0, -2)


def _as_a_row(vector: torch.Tensor) -> torch.Tensor:
    return vector[None]


def _turned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.mT.flatten(0, -2)


View = Callable[[torch.Tensor], torch.Tensor]


class _Index(NamedTuple):
    """Of all the model's rows of one width. A row's number counts through the sources."""

    sources: list[tuple[Origin, View]]
    owners: torch.Tensor  # by row: its source
    starts: torch.Tensor  # by source: its first row
    heads: torch.Tensor  # by row: its first values
    keys: torch.Tensor  # sorted
    rows: torch.Tensor  # in the order of the keys


class Rows:
    def __init__(self, origins: Iterable[Origin]) -> None:
        self.origins = [one for one in origins if one.values.ndim and one.values.is_floating_point()]
        self._index = cache(self._indexed)

    def forms_of(self, weight: Weight) -> list[Form]:
        found = []
        for view in _views(weight.values) if weight.values.is_floating_point() else ():
            rows = view(weight.values)
            if (index := self._index(rows.shape[1])) and (numbers := _numbers(rows, index)) is not None:
                owners, taken = index.owners[numbers], numbers.sort()[0]
                parts = []
                for at in owners.unique().tolist():
                    origin, its_view = index.sources[at]
                    parts.append(_part(origin, its_view, taken[index.owners[taken] == at] - index.starts[at]))
                found.append(Form(tuple(parts), weight.values.shape, view is _turned, numbers.argsort().argsort()))
        return found

    def _indexed(self, width: int) -> _Index | None:
        sources = [
            (origin, view)
            for origin in self.origins
            for view in _views(origin.values)
            if view(origin.values.to("meta")).shape[1] == width
        ]
        if not sources or not width:
            return None
        heads = [view(origin.values)[:, :_SIGNS].float() for origin, view in sources]
        counts, every = torch.tensor([len(one) for one in heads]), torch.cat(heads)
        owners = torch.arange(len(counts)).repeat_interleave(counts)
        return _Index(sources, owners, counts.cumsum(0) - counts, every, *_keys(every).sort(stable=True))


def keeps_order(form: Form) -> bool:
    """Of each tensor's rows, and of tensors that differ only in a number, as experts do."""
    if form.order is None:
        return True
    places = form.order.argsort().split([part.size * len(form.order) // form.shape.numel() for part in form.parts])
    last: dict[str, int] = {}
    for part, own in zip(form.parts, places, strict=True):
        pattern = re.sub(r"\d+", "0", part.origin.name)
        if (own.diff() < 0).any() or own[0] < last.get(pattern, -1):
            return False
        last[pattern] = int(own[0])
    return True


def following(vector: Weight, matrix: Form, bias_of: Callable[[Origin], Origin | None]) -> list[Form]:
    """A bias that is laid out as its matrix's rows or columns are. Its own values may all be zeros."""
    biases = [bias_of(part.origin) for part in matrix.parts]
    if not all(biases):
        return []
    sizes = torch.tensor([part.origin.values.numel() for part in matrix.parts])
    starts = sizes.cumsum(0) - sizes
    numbers = matrix.joined([part.places + start for part, start in zip(matrix.parts, starts, strict=True)])
    lines = [numbers.movedim(axis, 0).reshape(size, -1)[:, 0] for axis, size in enumerate(numbers.shape)]
    lines += [numbers.flatten(0, -2)[:, 0], numbers.mT.flatten(0, -2)[:, 0]] * (numbers.ndim > 2)  # stacked experts
    forms = []
    for line in (line for line in lines if len(line) == vector.values.numel()):
        owners = torch.searchsorted(starts, line.contiguous(), right=True) - 1
        found = [
            _along_an_axis(line[owners == at] - starts[at], part.origin, bias)
            for at, (part, bias) in enumerate(zip(matrix.parts, filter(None, biases), strict=True))
        ]
        if all(found):
            order = owners.argsort(stable=True).argsort() if (owners.diff() < 0).any() else None
            forms.append(Form(tuple(filter(None, found)), vector.values.shape, order=order))
    return forms


def _along_an_axis(places: torch.Tensor, matrix: Origin, bias: Origin) -> Part | None:
    for size, indices in zip(matrix.values.shape, torch.unravel_index(places, matrix.values.shape), strict=True):
        if size == bias.values.numel() and 0 < len(indices) == len(indices.unique()):
            return Part(bias) if torch.equal(indices, torch.arange(size)) else _part(bias, _as_a_column, indices)
    return None


def _as_a_column(vector: torch.Tensor) -> torch.Tensor:
    return vector.reshape(-1, 1)


def _views(tensor: torch.Tensor) -> Sequence[View]:
    return (_as_a_row,) if tensor.ndim == 1 else (_by_first_axis, _turned, _by_last_axis)[: tensor.ndim]


def _keys(heads: torch.Tensor) -> torch.Tensor:
    return (heads.signbit().long() << torch.arange(heads.shape[1])).sum(1)


def _numbers(rows: torch.Tensor, index: _Index) -> torch.Tensor | None:
    """A row that is like none, or like many, continues its neighbours' run."""
    heads = rows[:, :_SIGNS].float()
    first, count = torch.searchsorted(index.keys, _keys(heads)), len(index.rows)
    alike = index.rows[(first[:, None] + torch.arange(_ALIKE)).clamp(max=count - 1)]
    distances, best = ((index.heads[alike] - heads[:, None]).norm(dim=2) / heads.norm(dim=1, keepdim=True)).min(1)
    numbers, is_known = alike.gather(1, best[:, None])[:, 0], distances < _NEAR
    if 2 * int(is_known.sum()) < len(rows):
        return None
    places = torch.arange(len(rows))
    known = places[is_known]
    nearest = known[(torch.searchsorted(known, places, right=True) - 1).clamp(min=0)]
    numbers = numbers[nearest] + places - nearest
    return numbers if 0 <= numbers.min() <= numbers.max() < count and len(numbers.unique()) == len(rows) else None


def _part(origin: Origin, view: View, rows: torch.Tensor) -> Part:
    return Part(origin, partial(_rows_of, view, rows), len(rows) / len(view(origin.values.to("meta"))))


def _rows_of(view: View, rows: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return view(tensor)[rows.to(tensor.device)]
