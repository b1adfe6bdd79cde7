"""A few numbers that stand for a tensor, so that a trace need not keep its values."""

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch

T = TypeVar("T")
_WIDTH, _PROJECTIONS = 1024, 12
_WAVES = np.array([[1.3, 0.4], [2.1, 1.7], [2.9, 3.1], [3.7, 5.0]], np.float32)  # frequency and phase
_MASK = -5e3  # Below this a value is a mask, whose size each type chooses for itself.
_ANOTHER_LAYOUT, _MOST_APART = 0.3, 1e-3


class Sketch(NamedTuple):
    size: int
    norm: float
    ordered: np.ndarray  # random projections of the values at unit norm: their distance is about that of the tensors
    unordered: np.ndarray  # sums that no transposition changes
    is_constant: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Sketch":
        real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        values = real.detach().to("cpu", torch.float32).resolve_neg().numpy().ravel()
        if not ((low := values.min()) > _MASK and values.max() < np.inf):
            values = np.nan_to_num(np.where(values <= _MASK, -1, values), nan=7, posinf=1).astype(np.float32)
            low = values.min()
        size, peak = len(values), max(-float(low), float(high := values.max()), 1e-37)
        rows = np.zeros((-(-size // _WIDTH), min(size, _WIDTH)), np.float32)
        flat = np.divide(values, peak, out=rows.reshape(-1)[:size])
        norm = float(np.sqrt(np.square(rows).sum(dtype=np.float64))) or 1.0
        ordered = (_signs(len(rows)) @ rows).astype(np.float64) @ _projection()[: rows.shape[1]] / norm
        flat *= size**0.5 / norm
        # Between a random error, which grows with the root of the size, and a bias, which grows with the size.
        sums = [np.sin(flat * frequency + phase).sum(dtype=np.float64) / size**0.75 for frequency, phase in _WAVES]
        return cls(size, norm * peak, ordered, np.array(sums), bool(low == high))

    def distance(self, other: "Sketch") -> float:
        return float(np.linalg.norm(self.ordered * (self.norm / other.norm) - other.ordered))

    def apart(self, other: "Sketch") -> float:
        """In the same order, or else in any."""
        return max(abs(self.norm / other.norm - 1), self.from_a_multiple(other))

    def from_a_multiple(self, other: "Sketch") -> float:
        if (ordered := float(np.linalg.norm(self.ordered - other.ordered))) < _ANOTHER_LAYOUT:
            return ordered
        unordered = float(np.abs(self.unordered - other.unordered).max())
        return unordered if unordered <= _MOST_APART else ordered


class Pool(Generic[T]):
    """Finds what holds the same values as a sketch, by its size and norm."""

    def __init__(self, entries: Iterable[tuple[Sketch, T]]) -> None:
        self.by_size: dict[int, list[tuple[Sketch, T]]] = defaultdict(list)
        for entry in sorted(entries, key=lambda entry: entry[0].norm):
            self.by_size[entry[0].size].append(entry)
        self.norms = {size: np.array([one.norm for one, _ in found]) for size, found in self.by_size.items()}
        self.sums = {size: np.array([one.unordered[0] for one, _ in found]) for size, found in self.by_size.items()}

    def same_as(self, sketch: Sketch, tolerance: float) -> Iterable[T]:
        if sketch.size not in self.norms:
            return ()
        low, high = np.searchsorted(self.norms[sketch.size], sketch.norm * np.array([1 - tolerance, 1 + tolerance]))
        # What a norm gives has one norm, so this narrows them down.
        near = np.abs(self.sums[sketch.size][low:high] - sketch.unordered[0]) <= 4 * tolerance * sketch.size**0.25
        entries = (self.by_size[sketch.size][low + at] for at in near.nonzero()[0])
        return (held for other, held in entries if sketch.apart(other) <= tolerance)

    def has_a_multiple(self, sketch: Sketch, tolerance: float) -> bool:
        return any(sketch.from_a_multiple(other) <= tolerance for other, _ in self.by_size.get(sketch.size, ()))


@lru_cache(64)
def _signs(count: int) -> np.ndarray:
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), count)


@lru_cache(1)
def _projection() -> np.ndarray:
    return np.random.default_rng(1).standard_normal((_WIDTH, _PROJECTIONS)) / _PROJECTIONS**0.5
