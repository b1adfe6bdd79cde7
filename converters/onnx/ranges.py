"""The arithmetic of static int8: ranges of activations, and rounding of weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

_CODES = 255
_BLOCK = 128
_ENOUGH_DRAWS = 12_000  # of one channel, to trust its extremes
_MOST_HEADROOM = 2.0
DAMPING = 0.3  # A few samples can't pin the inputs' covariance down.


@dataclass(frozen=True)
class Range:
    """Of uint8 codes: value = (code - zero_point) * scale."""

    scale: float
    zero_point: int

    @classmethod
    def spanning(cls, lowest: float, highest: float) -> "Range":
        scale = float(torch.tensor(max((highest - lowest) / _CODES, 1e-12), dtype=torch.float32))
        return cls(scale, round(-lowest / scale))

    def rounded(self, values: torch.Tensor) -> torch.Tensor:
        return (values / self.scale).round_().clamp_(-self.zero_point, _CODES - self.zero_point).mul_(self.scale)


def headroom(shape: Sequence[int]) -> float:
    """Late layers have few values for each sample, and answer to things that the calibration never showed."""
    if len(shape) < 2 or len(shape) == 3:  # A transformer's extremes are in fixed channels, and show in any sentence.
        return 1.0
    return min(max(math.sqrt(_ENOUGH_DRAWS * shape[1] / math.prod(shape)), 1.0), _MOST_HEADROOM)


def range_of(values: torch.Tensor) -> Range:
    lowest, highest = (float(end) * headroom(values.shape) for end in torch.aminmax(values))
    return Range.spanning(min(lowest, 0.0), max(highest, 0.0) if lowest or highest else 1.0)


def round_weights(weights: torch.Tensor, scales: torch.Tensor, covariance: torch.Tensor, largest: int) -> torch.Tensor:
    """Rounds one input's weights at a time, and lets the inputs still to come make up for the error (GPTQ).

    `weights` is (groups, outputs, inputs), `scales` (groups, outputs), and `covariance` (groups, inputs, inputs).
    """
    count = weights.shape[-1]
    energy = covariance.diagonal(dim1=1, dim2=2)
    order = energy.sum(0).argsort(descending=True, stable=True)
    damped = covariance[:, order][:, :, order]
    damped.diagonal(dim1=1, dim2=2).add_(DAMPING * energy.mean(1, keepdim=True) + 1e-20)
    # The upper Cholesky factor of the inverse, from one factorization of the reversed matrix.
    lower = torch.linalg.cholesky(damped.flip(1, 2)).flip(1, 2)
    spread = torch.linalg.solve_triangular(lower, torch.eye(count).expand_as(lower), upper=True)
    spread = spread / spread.diagonal(dim1=1, dim2=2)[:, :, None]
    pending = (weights / scales[:, :, None])[:, :, order].transpose(1, 2).contiguous()
    codes = torch.empty_like(pending)
    for start in range(0, count, _BLOCK):
        end = min(start + _BLOCK, count)
        for at in range(start, end):
            codes[:, at] = pending[:, at].round().clamp_(-largest, largest)
            pending[:, at] -= codes[:, at]
            pending[:, at + 1 : end] -= spread[:, at, at + 1 : end, None] * pending[:, at, None]
        pending[:, end:] -= spread[:, start:end, end:].transpose(1, 2) @ pending[:, start:end]
    return codes.transpose(1, 2)[:, :, order.argsort()]
