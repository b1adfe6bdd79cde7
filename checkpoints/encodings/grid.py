"""Codes on a grid that is stretched to fit each block of values."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np


class Spacing(NamedTuple):
    """A grid's step near a value is the larger of two shares."""

    of_value: float
    of_largest: float  # of the largest magnitude in the value's block


def integers(bits: float) -> Spacing:
    return Spacing(0, 1 / max(2 ** (bits - 1) - 1, 0.5))


FP4 = Spacing(1 / 2, 0.5 / 6)
MX_FP4 = Spacing(1 / 2, 1 / 6)  # A power of two can be nearly twice the ideal scale.


@dataclass(frozen=True)
class Grid:
    name: str
    bits: float  # of a code, without its share of the scales
    spacing: Spacing
    block: tuple[int, ...] | int  # its size along each of the last axes, or in the flattened tensor
    quantized: bool = True
    of_scales: "Grid | None" = None  # Where their own rounding matters, it adds this grid's steps.

    def transposed(self, shape: tuple[int, ...]) -> "Grid":
        """For a tensor of this shape once its last two axes are swapped."""
        if isinstance(self.block, int):  # Such runs wrap round the rows, so only the whole tensor bounds them.
            return replace(self, block=shape[::-1])
        *leading, rows, columns = (1, *self.block) if len(self.block) == 1 else self.block
        return replace(
            self, block=(*leading, columns, rows), of_scales=self.of_scales and self.of_scales.transposed(shape)
        )

    def steps(self, exact: np.ndarray) -> np.ndarray:
        return np.asarray(self._near(np.abs(exact)) if exact.size else exact)

    def _near(self, sizes: np.ndarray) -> np.ndarray:
        of_value, of_largest = self.spacing
        if not of_largest:
            steps = sizes * of_value
        elif isinstance(self.block, int):
            steps = _block_maxima(sizes.reshape(-1), (self.block,)).reshape(sizes.shape) * of_largest
        else:
            steps = _block_maxima(sizes, self.block) * of_largest
        steps = np.maximum(sizes * of_value, steps) if of_value and of_largest else steps
        return np.asarray(steps + self.of_scales._near(sizes) if self.of_scales else steps)


def _block_maxima(sizes: np.ndarray, block: tuple[int, ...]) -> np.ndarray:
    largest = sizes
    axes = [(axis, length) for axis, length in zip(range(-1, -sizes.ndim - 1, -1), block[::-1], strict=False)]
    for axis, length in axes:
        largest = np.maximum.reduceat(largest, np.arange(0, sizes.shape[axis], length), axis)
    for axis, length in axes:
        largest = np.take(largest, np.arange(sizes.shape[axis]) // length, axis)
    return largest
