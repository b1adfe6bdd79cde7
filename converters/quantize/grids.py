"""Grids on which runs of a row share a step: value = code * step + offset. Each finds the steps that suit a matrix."""

from dataclasses import dataclass
from typing import Protocol

import torch

_VALUES_AT_ONCE = {"cpu": 1 << 16, "cuda": 1 << 22}  # On a CPU, few enough to stay in its cache.
_SHIFTS = (0.0, 0.4, -0.4, 0.8, -0.8)  # in steps
_SHIFTS_OF_COARSE_GRIDS = tuple(0.2 * count for count in range(-7, 8))


@dataclass(frozen=True)
class Scales:
    steps: torch.Tensor  # by row and run
    offsets: torch.Tensor
    fields: tuple[torch.Tensor, ...] = ()  # what a file stores, where that is not the steps themselves

    def of_each_weight(self, run: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.steps.repeat_interleave(run, 1), self.offsets.repeat_interleave(run, 1)


class Grid(Protocol):
    @property
    def smallest(self) -> int: ...

    @property
    def largest(self) -> int: ...

    @property
    def run(self) -> int: ...

    def fit(self, weights: torch.Tensor, importance: torch.Tensor) -> Scales:
        """`importance` weighs the squared errors of each column."""


@dataclass(frozen=True)
class Symmetric:
    """With `levels`, the steps of `runs` runs are whole multiples of one float16, from -levels to levels - 1."""

    smallest: int
    largest: int
    run: int
    runs: int = 1
    levels: int = 0
    step_type: torch.dtype = torch.float16

    def fit(self, weights: torch.Tensor, importance: torch.Tensor) -> Scales:
        shares = importance.view(-1, self.run)
        steps = torch.cat([self._searched(part, shares) for part in _in_parts(weights, self.run)])
        if not self.levels:
            return Scales(steps.to(self.step_type).float(), torch.zeros_like(steps))
        grouped = steps.view(len(steps), -1, self.runs)
        unit = _in_half(_extreme(grouped) / -self.levels)
        multiples = _codes(grouped, unit, -self.levels, self.levels - 1)
        return Scales((multiples * unit).view_as(steps), torch.zeros_like(steps), (unit, multiples))

    def _searched(self, runs: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        """The largest value lands on, near or past the grid's longer end, and the best of those steps wins."""
        extreme, weighted = _extreme(runs), runs * shares
        best, most = torch.zeros_like(extreme), torch.zeros_like(extreme)
        for shift in _SHIFTS_OF_COARSE_GRIDS if self.largest < 16 else _SHIFTS:
            codes = _codes(runs, extreme / (self.smallest + shift), self.smallest, self.largest)
            along = (codes * weighted).sum(-1, keepdim=True)
            step = along / codes.square_().mul_(shares).sum(-1, keepdim=True).clamp_(min=1e-30)
            best, most = torch.where(step * along > most, step, best), torch.maximum(step * along, most)
        return best[..., 0]


@dataclass(frozen=True)
class Affine:
    """Codes from 0. The steps of `runs` runs are multiples of one float16, and their offsets of another, below zero."""

    largest: int
    run: int
    runs: int
    levels: int
    smallest: int = 0

    def fit(self, weights: torch.Tensor, importance: torch.Tensor) -> Scales:
        shares = importance.view(-1, self.runs, self.run)
        found = [self._stored(part.view(len(part), *shares.shape), shares) for part in _in_parts(weights, self.run)]
        unit, low_unit, multiples, lows = (torch.cat(field) for field in zip(*found, strict=True))
        steps, offsets = (multiples * unit).flatten(1), (-lows * low_unit).flatten(1)
        return Scales(steps, offsets, (unit, low_unit, multiples, lows))

    def _stored(self, runs: torch.Tensor, shares: torch.Tensor) -> tuple[torch.Tensor, ...]:
        wanted = self._searched(runs, shares)
        units = _in_half(wanted.amax(-2, keepdim=True) / (self.levels - 1))
        nearest = _codes(wanted, units, 0, self.levels - 1)
        moves = torch.cartesian_prod(*[torch.tensor([0.0, -1.0, 1.0])] * 2).to(runs.device)
        tried = torch.stack([(nearest + move.view(2, 1, 1, 1, 1)).clamp(0, self.levels - 1) for move in moves])
        best = _least(tried, torch.stack([self._error(runs, shares, *(pair * units)) for pair in tried]))
        return *units[..., 0], *best[..., 0]

    def _searched(self, runs: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        """The step of each run, and how far below zero it starts."""
        low, total = -runs.amin(-1, keepdim=True).clamp(max=0), shares.sum(-1, keepdim=True)
        span, mean = runs.amax(-1, keepdim=True) + low, (runs * shares).sum(-1, keepdim=True) / total
        tried = [torch.stack([span / self.largest, low])]
        for count in range(-4, 9):
            for clipped in (0.0, 1.0) if count else (0.0,):  # the share of the change that falls to the low end
                step = span / (self.largest + count / 4)
                codes = _codes(runs + low - clipped * count / 4 * step, step, 0, self.largest)
                middle = (codes * shares).sum(-1, keepdim=True) / total
                centred = (codes - middle) * shares
                step = (centred * runs).sum(-1, keepdim=True) / (centred * codes).sum(-1, keepdim=True)
                step = step.nan_to_num(0, 0, 0)
                tried.append(torch.stack([step, step * middle - mean]).clamp(min=0))
        return _least(torch.stack(tried), torch.stack([self._error(runs, shares, *pair) for pair in tried]))

    def _error(self, runs: torch.Tensor, shares: torch.Tensor, step: torch.Tensor, low: torch.Tensor) -> torch.Tensor:
        raised = runs + low
        return (
            _codes(raised, step, 0, self.largest).mul_(step).sub_(raised).square_().mul_(shares).sum(-1, keepdim=True)
        )


def _in_half(values: torch.Tensor) -> torch.Tensor:
    return values.half().float()


def _least(pairs: torch.Tensor, errors: torch.Tensor) -> torch.Tensor:
    return pairs.gather(0, errors.min(0).indices.expand_as(pairs[:1]))[0]


def _in_parts(weights: torch.Tensor, run: int) -> tuple[torch.Tensor, ...]:
    rows = max(1, _VALUES_AT_ONCE[weights.device.type] // weights.shape[1])
    return weights.contiguous().view(len(weights), -1, run).split(rows)


def _extreme(values: torch.Tensor) -> torch.Tensor:
    lowest, highest = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
    return torch.where(highest > -lowest, highest, lowest)


def _codes(values: torch.Tensor, step: torch.Tensor, smallest: int, largest: int) -> torch.Tensor:
    return (values * (1 / step).nan_to_num_(0, 0, 0)).round_().clamp_(smallest, largest)
