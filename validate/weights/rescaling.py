"""Quantizers multiply a layer's channels by factors, and divide its neighbour's by the same."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import torch

from zoo.validate.policy.allowances import BEYOND_NOISE, LEFT_OVER

_LEAST_FACTOR = 1e-3
_LOST, _CLEARLY_SEEN = 1e-2, 400  # a factor, and a channel's energy in squared steps
_ROUNDS = 30
_EXPLAINED = 0.5  # the share of a vector's variance that its partners must undo
_FEWEST = 4  # Shorter vectors would find partners by chance.
_NEAREST = 6


class Logs(NamedTuple):
    """The logarithms of a vector of factors, about their mean."""

    values: torch.Tensor
    noise: torch.Tensor


@dataclass(frozen=True)
class Factors:
    whole: torch.Tensor  # It broadcasts to the tensor.
    varying: tuple[Logs, ...]  # those of its rows and columns, where they differ beyond noise


def fit(values: torch.Tensor, exact: torch.Tensor, steps: torch.Tensor, groups: int) -> Factors | None:
    """Positive factors for the rows and the columns, by alternating least squares."""
    shape = [size for size in exact.shape if size > 1] if exact.ndim < 4 else list(exact.shape)
    if len(shape) < 2:
        ratios = (values / exact).where(exact != 0, 1).double()
        return Factors(ratios, _varying(ratios.flatten(), 1e-5)) if (ratios > 0).all() else None
    groups = groups if shape[0] % groups == 0 else 1
    grid = (groups, shape[0] // groups, shape[1], -1)
    given, wanted = values.double().reshape(grid), exact.double().reshape(grid)
    weight = steps.double().expand(exact.shape).reshape(grid).amax(3).clamp(min=1e-30).pow(-2)
    cross, energy = (given * wanted).sum(3) * weight, wanted.square().sum(3) * weight
    # A channel that is smaller than a step says nothing about its factor, which then stays near 1.
    rows, columns = torch.ones(*grid[:2], 1).double(), torch.ones(groups, 1, shape[1]).double()
    for _ in range(_ROUNDS):
        of_rows = (energy * columns**2).sum(2, keepdim=True)
        rows = (((cross * columns).sum(2, keepdim=True) + 1e-2) / (of_rows + 1e-2)).clamp(min=_LEAST_FACTOR)
        of_columns = (energy * rows**2).sum(1, keepdim=True)
        if grid[1] > 1 and shape[1] > 1:
            columns = (((cross * rows).sum(1, keepdim=True) + 1e-2) / (of_columns + 1e-2)).clamp(min=_LEAST_FACTOR)
    sides = (rows, of_rows), (columns, of_columns)
    if any(((factors < _LOST) & (seen > _CLEARLY_SEEN)).any() for factors, seen in sides):
        return None
    varying = _varying(rows.flatten(), (of_rows * rows**2).rsqrt().flatten())
    varying += _varying(columns.flatten(), (of_columns * columns**2).rsqrt().flatten())
    return Factors((rows * columns)[..., None].expand(given.shape).reshape(exact.shape), varying)


def left_over(factors: Logs, others: Iterable[Logs]) -> float | None:
    """The worst factor that stands out once its partners undo the rest. None if it has no partners.

    It may have two: a depthwise layer's rows take the factors of both its sides.
    """
    alike = [other for other in others if len(other.values) == len(factors.values) >= _FEWEST]
    alike.sort(key=lambda other: -abs(float(torch.cosine_similarity(other.values, factors.values, 0))))
    groups = [*combinations(alike, 1), *combinations(alike[:_NEAREST], 2)]
    sums = [Logs(*(torch.stack(parts).sum(0) for parts in zip(factors, *group, strict=True))) for group in groups]
    best = min(sums, key=lambda both: float(both.values.square().sum()), default=factors)
    if best.values.square().sum() >= (1 - _EXPLAINED) * factors.values.square().sum():
        return None
    apart = (best.values - best.values.median()).abs()
    stand_out = apart > (BEYOND_NOISE * best.noise).clamp(min=LEFT_OVER)
    if not stand_out.any():
        return 0.0
    return float(apart[stand_out].max().expm1()) if (apart <= 3 * best.noise).double().mean() > 0.7 else None


def logarithms(vector: torch.Tensor) -> Logs:
    logs = vector.double().flatten().log()
    return Logs(logs - logs.mean(), torch.zeros_like(logs))


def _varying(factors: torch.Tensor, noise: torch.Tensor | float) -> tuple[Logs, ...]:
    noise = torch.as_tensor(noise).double().expand(factors.shape).clamp(min=1e-5)
    logs, seen = factors.log(), noise < 0.1
    logs = (logs - logs[seen].mean().nan_to_num()).where(seen, 0)
    return (Logs(logs, noise.where(seen, 1)),) if (logs.abs() > 3 * noise).any() else ()
