"""Finds what each of a candidate's tensors stands for: by name, then by value, and last by shape."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from difflib import SequenceMatcher
from functools import cache, cached_property, partial
from typing import NamedTuple

import torch

from zoo.validate.core import metrics
from zoo.validate.core.forms import PIECES, Form, Part, as_it_is, parts_of, pieces_of
from zoo.validate.core.origins import Origin
from zoo.validate.core.stored import Weight

_SAMPLED = 512
_NEAR_MATRIX, _NEAR_VECTOR = 0.25, 0.05  # Many vectors are all near 1.
_SAME_SIGNS, _FEWEST_SIGNS = 0.9, 32
_OFFERED = 6


class _Sampled(NamedTuple):
    parts: list[Part]
    samples: torch.Tensor
    norms: torch.Tensor
    signs: torch.Tensor
    by_bytes: dict[bytes, list[int]]  # so that an exact copy costs no search


class Counterparts:
    """Offers forms, the likeliest first. Computed origins cost a run of the reference, so they come late."""

    def __init__(self, stored: dict[str, Origin], computed: Callable[[], list[Origin]]) -> None:
        self.stored, self.computed = stored, computed

    def named(self, weight: Weight) -> Form | None:
        """Under the same name and in the same shape."""
        origin = self.stored.get(weight.counterpart or "")
        fits = origin is not None and origin.values.shape == weight.values.shape
        return Form((Part(origin),), weight.values.shape) if origin and fits else None

    def by_name(self, weight: Weight) -> list[Form]:
        origins = self._named.get(weight.counterpart or "", [])
        shape = weight.values.shape
        parts = [part for origin in origins for part in parts_of(origin) if part.share == 1]
        forms = [Form((part,), shape) for part in parts if _shape(part) == _squeezed(shape)]
        return forms or [Form((Part(o),), shape) for o in origins if o.values.numel() == shape.numel()]

    def by_value(self, weight: Weight) -> list[Form]:
        values, shape = weight.values, weight.values.shape
        if not values.is_floating_point():
            same = (o for o in self.stored.values() if o.values.shape == shape and torch.equal(o.values, values))
            return [Form((Part(origin),), shape) for origin in same]
        forms = [Form((part,), shape) for part in self._near(values, weight.is_matrix)]
        for count, side_by_side in ((count, way) for count in PIECES for way in (False, True)):
            if not forms and (shape[-1:].numel() if side_by_side else shape.numel()) % count == 0:
                pieces = pieces_of(values, count, side_by_side)
                is_matrix = sum(size > 2 for size in shape) > 1  # Two directions' biases are no matrix.
                found = [next(iter(self._near(piece, is_matrix)), None) for piece in pieces]
                if is_matrix and any(found):
                    found = self._completed(found)
                forms += [Form(tuple(filter(None, found)), shape, side_by_side)] if all(found) else []
        return forms

    def as_bias(self, weight: Weight, matrix: Origin) -> list[Form]:
        biases = (o for o in self._origins if o.matrix == matrix.name and o.norm == matrix.norm)
        return [Form((Part(o),), weight.values.shape) for o in biases if o.values.numel() == weight.values.numel()]

    def by_shape(self, weight: Weight, free: Iterable[str]) -> list[Form]:
        """Of the first free matrix that could have this shape."""
        for name in free:
            origins = (o for o in self._named.get(name, ()) if o.values.numel() == weight.values.numel())
            parts = [part for origin in origins for part in parts_of(origin) if part.share == 1]
            if fitting := [part for part in parts if _shape(part) == _squeezed(weight.values.shape)]:
                return [Form((part,), weight.values.shape) for part in fitting]
        return []

    def _completed(self, found: list[Part | None]) -> list[Part | None]:
        """A piece that is like nothing stands for a sibling of the others, so that it is not passed over."""
        known = next(filter(None, found))
        taken = {part.origin.name for part in found if part}
        alike = [o for o in self.stored.values() if o.values.shape == known.origin.values.shape and o.name not in taken]
        alike.sort(key=lambda origin: -SequenceMatcher(None, origin.name, known.origin.name).ratio())
        siblings = (replace(known, origin=origin) for origin in alike if known.share == 1)
        return [part or next(siblings, None) for part in found]

    @cached_property
    def _origins(self) -> list[Origin]:
        return [origin for origin in (*self.stored.values(), *self.computed()) if origin.values.is_floating_point()]

    @cached_property
    def _named(self) -> dict[str, list[Origin]]:
        found: dict[str, list[Origin]] = {}
        for origin in self._origins:
            found.setdefault(origin.name, []).append(origin)
        return found

    @cached_property
    def _samples(self) -> Callable[[int], _Sampled]:
        by_size: dict[int, list[Part]] = {}
        for part in (part for origin in self._origins for part in parts_of(origin)):
            by_size.setdefault(part.size, []).append(part)
        return cache(partial(_sampled_parts, by_size))

    def _near(self, values: torch.Tensor, is_matrix: bool) -> list[Part]:
        parts, samples, norms, signs, by_bytes = self._samples(values.numel())
        if not parts:
            return []
        sample = _sample(values)
        if equal := by_bytes.get(sample.numpy().tobytes()):
            return [parts[at] for at in equal[:_OFFERED]]
        distances = torch.cdist(samples, sample[None], compute_mode="donot_use_mm_for_euclid_dist")[:, 0] / norms
        near = distances < (_NEAR_MATRIX if is_matrix else _NEAR_VECTOR)
        if is_matrix and not near.any() and min(int((sample < 0).sum()), int((sample > 0).sum())) > _FEWEST_SIGNS / 4:
            # Rescaled channels keep their signs.
            own = sample.sign().float()
            counted = signs.abs() @ own.abs()
            near = (counted >= _FEWEST_SIGNS) & ((signs @ own + counted) / 2 > _SAME_SIGNS * counted)

        def rank(at: int) -> float:
            return float(distances[at]) + 1e-7 * _oddness(parts[at])

        return [parts[at] for at in sorted(near.nonzero()[:, 0].tolist(), key=rank)[:_OFFERED]]


def with_rows_of(weight: Weight, origin: Origin) -> Iterator[torch.Tensor]:
    """A table that was padded or cut short, with the origin's number of rows. The missing ones are zeros."""
    values, exact = weight.values, origin.values
    if values.ndim == exact.ndim == 2 and values.shape[1] == exact.shape[1] and len(values) != len(exact):
        yield torch.cat([values, values.new_zeros(exact.shape)])[: len(exact)]


def _sampled_parts(by_size: dict[int, list[Part]], size: int) -> _Sampled:
    parts = by_size.get(size, []) if size else []
    samples = torch.stack([_sample(part.arrange(part.origin.values)) for part in parts] or [torch.zeros(0)])
    by_bytes: dict[bytes, list[int]] = {}
    for at in sorted(range(len(parts)), key=lambda at: _oddness(parts[at])):
        by_bytes.setdefault(samples[at].numpy().tobytes(), []).append(at)
    return _Sampled(parts, samples, samples.norm(dim=1).clamp(min=1e-30), samples.sign().float(), by_bytes)


def _oddness(part: Part) -> int:
    """Of parts that are as near, a whole and plain one is the likelier."""
    return (part.arrange is not as_it_is) + (part.share < 1)


def _sample(values: torch.Tensor) -> torch.Tensor:
    return metrics.sample(values, _SAMPLED).nan_to_num(0, 1e9, -1e9)


def _shape(part: Part) -> list[int]:
    return _squeezed(part.arrange(part.origin.values).shape)


def _squeezed(shape: torch.Size) -> list[int]:
    return [size for size in shape if size != 1]
