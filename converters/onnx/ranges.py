"""The arithmetic of static int8: ranges of activations, and rounding of weights."""

import math
from dataclasses import dataclass

import torch

_CODES = 255
_BLOCK = 128
ENOUGH_DRAWS = 12000
MOST_HEADROOM = 2.0
DAMPING = 0.3  # A few samples can't pin the inputs' covariance down.
CLIP_PENALTY = 1e9  # Later inputs reach further than the calibration's, so clipping is priced up.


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


def best_range(values: torch.Tensor) -> Range:
    """Balances the error of rounding most values against that of clipping a few."""
    lowest, highest = min(float(values.min()), 0.0), max(float(values.max()), 0.0)
    span, flat = highest - lowest, values.reshape(-1)
    channel_axis = 1 if values.ndim > 3 else -1
    if not span:
        return Range.spanning(0.0, 1.0)
    if (headroom := min(math.sqrt(ENOUGH_DRAWS * values.shape[channel_axis] / flat.numel()), MOST_HEADROOM)) > 1:
        return Range.spanning(lowest * headroom, highest * headroom)
    counts = torch.histc(flat, 2048, lowest, highest).double()
    centres = lowest + (torch.arange(2048) + 0.5).double() * span / 2048
    shares = torch.linspace(0.2, 1.0, 33).double()
    lows, highs = lowest * shares[:, None], highest * shares[:, None]
    below = ((lows - centres).clamp(min=0).square() * counts).sum(1)
    above = ((centres - highs).clamp(min=0).square() * counts).sum(1)
    rounding = int(flat.count_nonzero()) * ((highs.T - lows) / _CODES).square() / 12
    low, high = divmod(int((CLIP_PENALTY * (below[:, None] + above) + rounding).argmin()), len(shares))
    return Range.spanning(float(lows[low]), float(highs[high]))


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
