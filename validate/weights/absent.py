"""The model's weights that nothing in the candidate stands for: folded away, of no use to it, or lacking."""

import re
from dataclasses import dataclass, field

import torch

from zoo.validate.core.findings import Gap
from zoo.validate.core.metrics import Errors, broken
from zoo.validate.core.runtime import Tensors
from zoo.validate.weights.assignment import Match
from zoo.validate.weights.effects import Effects
from zoo.validate.weights.rounding import is_neutral

LACKING = "the candidate has no such tensor, and the model uses it"


@dataclass
class Absent:
    covered: set[str] = field(default_factory=set)
    errors: Errors = field(default_factory=dict)
    folded: dict[str, float] = field(default_factory=dict)
    gaps: list[Gap] = field(default_factory=list)


def account_for(
    names: list[str], compared: set[str], matches: list[Match], decoded: Tensors, effects: Effects
) -> Absent:
    """A tensor that the candidate stores once for two adds its twin's values to `decoded`."""
    weights, found = effects.setup.weights, Absent()
    for name in names:
        twin = next((other for other in sorted(compared) if torch.equal(weights[name], weights[other])), None)
        decoded |= {name: decoded[twin]} if twin in decoded else {}
        if twin or _is_left_out(name, weights[name], matches, effects):
            found.covered.add(name)
    names = [name for name in names if name not in found.covered]
    reached = effects.reached(names)
    for name in names:
        if name in reached and reached[name].any() and _shows(name, weights[name], effects, found):
            found.errors[name] = found.folded[name] = 1.0
        elif name in reached or _has_a_sibling_in_use(name, compared, effects):
            found.errors[name] = broken(LACKING)
        elif name in effects.survey().used:
            found.gaps.append(Gap.of("weights", [name], "none of the candidate's outputs needs them", applies=False))
        else:
            why = "the candidate has no such tensors, and the model did not use them on this batch"
            found.gaps.append(Gap.of("weights", [name], why))
    found.covered |= found.errors.keys()
    return found


def _is_left_out(name: str, values: torch.Tensor, matches: list[Match], effects: Effects) -> bool:
    """Exporters store equal tensors once, and leave out a bias of zeros or a gain of ones. Also after folding."""
    if values.squeeze().ndim <= 1 and is_neutral(values):
        return True
    folded = (origin.values for origin in effects.survey().computed if name in origin.covers)
    return any(
        is_neutral(one) or any(torch.equal(one, other.form.origin.values) for other in matches) for one in folded
    )


def _shows(name: str, values: torch.Tensor, effects: Effects, found: Absent) -> bool:
    """A vector may be of no consequence, as a key's bias is. A matrix that is not would be missed."""
    if values.squeeze().ndim <= 1 or found.errors.keys() - found.folded.keys():  # Then the verdict is in.
        return True
    return effects.matter({name: torch.zeros_like(values)})


def _has_a_sibling_in_use(name: str, compared: set[str], effects: Effects) -> bool:
    """Such as an expert that no token of the batch went to, and that a trace therefore lost."""
    pattern, used = re.sub(r"\d+", "0", name), effects.survey().used
    return name not in used and any(re.sub(r"\d+", "0", other) == pattern for other in used & compared)
