"""How much of a small change to a weight is left once the result is rounded to a narrow type."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from zoo.checkpoints import arrays, floats
from zoo.checkpoints.tensor import Tensor


class Rounded(NamedTuple):
    """The squared norms of an update, and of the error that rounding adds."""

    update: float
    error: float

    @property
    def share(self) -> float:
        """What survives: 1 less the update's relative error."""
        return max(0.0, 1 - math.sqrt(self.error / self.update)) if self.update else 1.0


def rounded(before: Tensor, after: Tensor, dtype: str) -> Rounded:
    """Rows that only one of the two has, as for added tokens, are no update."""
    update = error = 0.0
    for (_, old), (_, new) in zip(floats.runs(before), floats.runs(after), strict=False):
        old, new = old[: new.size], new[: old.size]
        with np.errstate(all="ignore"):
            update += _squares(new - old)
            error += _squares(_in_type(new, dtype) - new)
    return Rounded(update, error)


def total(parts: Iterable[Rounded]) -> Rounded:
    return Rounded(*map(sum, zip(*parts, strict=True)))


def is_exact_in(tensor: Tensor, dtype: str) -> bool:
    with np.errstate(all="ignore"):
        return all(np.array_equal(_in_type(run, dtype), run, equal_nan=True) for _, run in floats.runs(tensor))


def _in_type(run: np.ndarray, dtype: str) -> np.ndarray:
    return run.astype(arrays.numpy_dtype(dtype)).astype(run.dtype)


def _squares(run: np.ndarray) -> float:
    return float(np.square(run, dtype=np.float64).sum())
