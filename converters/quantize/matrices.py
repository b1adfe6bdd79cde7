"""Puts one matrix on a grid, given what its layer takes in and should give out."""

from dataclasses import dataclass

import torch

from zoo.converters.quantize import rounding
from zoo.converters.quantize.grids import Grid, Scales

_MOST_STEPS, _MOST_ROW_STEPS = 2.5, 0.7  # that a refit moves a weight, and a row in the root mean square
_MOST_TREND = 0.3  # steps by which it scales the largest weight of a row or a column


class Moments:
    """Sums over samples: of a layer's inputs with themselves, which is the Hessian, and of something else with them."""

    def __init__(self) -> None:
        self.hessian = self.cross = torch.zeros(())

    def add(self, inputs: torch.Tensor, other: torch.Tensor, shares: torch.Tensor | None = None) -> None:
        inputs, other = inputs.flatten(0, -2), other.flatten(0, -2)
        weighted = inputs if shares is None else inputs * shares.reshape(-1, 1)
        self.hessian = (inputs.T @ weighted).add_(self.hessian)
        self.cross = (other.T @ weighted).add_(self.cross)


@dataclass(frozen=True)
class Rounded:
    codes: torch.Tensor
    scales: Scales

    @property
    def values(self) -> torch.Tensor:
        runs = self.codes.reshape(*self.scales.steps.shape, -1)
        return (runs * self.scales.steps[..., None] + self.scales.offsets[..., None]).flatten(1)


def refitted(weights: torch.Tensor, hessian: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """The weights that best give the wanted outputs from inputs that earlier rounding has changed.

    `wanted` is the sum of those outputs' products with the inputs.
    """
    factor = torch.linalg.cholesky(rounding.damped(hessian))
    return weights + torch.cholesky_solve((wanted - weights @ hessian).T, factor).T


def kept_near(fitted: torch.Tensor, weights: torch.Tensor, grid: Grid) -> torch.Tensor:
    """A refit stays within the grid's own steps of the source, so that a check can still tell it from a fault."""
    largest = weights.abs().view(len(weights), -1, grid.run).amax(-1)
    steps = (
        largest.maximum(largest.mean(1, keepdim=True)).repeat_interleave(grid.run, 1)
        * 2
        / (grid.largest - grid.smallest)
    )
    moved = ((fitted - weights) / steps).nan_to_num_(0, 0, 0).clamp_(-_MOST_STEPS, _MOST_STEPS)
    along = (weights / steps).nan_to_num_(0, 0, 0)
    for axis in (0, 1):  # From noisy inputs a regression shrinks its weights, and so would a wrong scale.
        slopes = ((moved * along).sum(axis, keepdim=True) / along.square().sum(axis, keepdim=True)).nan_to_num_(0, 0, 0)
        most = _MOST_TREND / along.abs().amax(axis, keepdim=True)
        moved -= (slopes - slopes.clamp(-most, most)) * along
    return weights + moved * steps * (_MOST_ROW_STEPS / moved.square().mean(1, keepdim=True).sqrt()).clamp(max=1)


def nearest(weights: torch.Tensor, grid: Grid) -> Rounded:
    """For a table whose rows are looked up."""
    scales = grid.fit(weights, torch.ones_like(weights[0]))
    steps, offsets = scales.of_each_weight(grid.run)
    return Rounded(((weights - offsets) / steps).nan_to_num(0, 0, 0).round().clamp(grid.smallest, grid.largest), scales)


def compensated(weights: torch.Tensor, hessian: torch.Tensor, grid: Grid) -> Rounded:
    energy = rounding.damped(hessian).diagonal().clone()
    scales = grid.fit(weights, energy / energy.mean())
    steps, offsets = scales.of_each_weight(grid.run)
    codes = rounding.round_weights((weights - offsets)[None], steps[None], hessian[None], grid.largest, grid.smallest)
    return Rounded(codes[0], scales)
