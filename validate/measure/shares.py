"""How much of a fine-tune a candidate has: the slope of `candidate - base` on `model - base`.

Rounding may dwarf the change, but is blind to its direction. It does shrink values, so what lies along the model's own
is taken out first.
"""

import math

import torch

from zoo.tasks.figures import Figure

IN_WEIGHTS, IN_PREDICTIONS = "fine-tune in weights", "fine-tune in predictions"
_NEIGHBOURS = 8  # tokens, whose errors may go together
_ALL_ALONG = 1e-3  # of its energy: with less left, the change itself lies along the model's values


def sums(
    found: torch.Tensor, exact: torch.Tensor, base: torch.Tensor, weights: torch.Tensor | float = 1.0
) -> torch.Tensor:
    """For each row, whose errors may go together: the products of the change, the error and the model's values."""
    change, error, own = (side.reshape(len(exact), -1) for side in (exact - base, found - exact, exact))
    pairs = ((change, change), (change, error), (change, own), (error, own), (own, own))
    return torch.stack([(first * second * weights).sum(1).double() for first, second in pairs], 1)


def of_logits(found: torch.Tensor, exact: torch.Tensor, base: torch.Tensor) -> torch.Tensor:
    """Of rows of scores. Each class counts by its probability, as it does in the KL."""
    chances = (exact.softmax(-1) + base.softmax(-1)) / 2
    scored = [side.log_softmax(-1).clamp(min=-100) for side in (found, exact, base)]
    found, exact, base = (side - (side * chances).sum(-1, keepdim=True) for side in scored)
    rows = sums(found, exact, base, chances) if len(exact) else torch.zeros(0, 5)
    return torch.stack([run.sum(0) for run in rows.double().split(_NEIGHBOURS)])


def scores(rows: torch.Tensor) -> tuple[float, float, float]:
    """The change's energy, its product with the error, and that product's variance. They add up over tensors."""
    xx, xy, xw, yw, ww = rows.T
    along = float(xw.sum() / ww.sum()) if ww.sum() else 0.0
    along = along if xx.sum() - along * xw.sum() > _ALL_ALONG * xx.sum() else 0.0
    energies, products = xx - 2 * along * xw + along**2 * ww, xy - along * yw
    if not (energy := float(energies.sum())) > 0:
        return 0.0, 0.0, 0.0
    shrinking = float(yw.sum() / ww.sum()) if along else 0.0
    residuals = products - products.sum() / energy * energies - shrinking * (xw - along * ww)
    return energy, float(products.sum()), float(residuals.square().sum()) * len(rows) / max(len(rows) - 2, 1)


def share(name: str, rows: torch.Tensor) -> Figure | None:
    return of_scores(name, *scores(rows))


def of_scores(name: str, energy: float, product: float, variance: float) -> Figure | None:
    """None where the model does not differ from its base."""
    return Figure(name, 1 + product / energy, "share", math.sqrt(variance) / energy) if energy else None
