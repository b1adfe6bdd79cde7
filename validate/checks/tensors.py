"""Is each of the candidate's tensors the model's, or a fair rounding of it?"""

import math
from collections.abc import Iterator

import torch

from zoo.validate.case import Case
from zoo.validate.ledger import Finding, items
from zoo.validate.metrics import Explained
from zoo.validate.policy import limits
from zoo.validate.weights.assignment import measure
from zoo.validate.weights.forms import Form, Part
from zoo.validate.weights.held import Weight
from zoo.validate.weights.origins import Origin


def check(case: Case) -> Iterator[Finding]:
    if (found := case.comparison) is None:
        return
    if found.errors:
        yield Finding.measured("weights", "tensors", found.errors, found.limits, items("weights", found.compared))
    for name, why in found.unchecked.items():
        yield Finding.unchecked("weights", [name], why)
    if copies := case.candidate.copies:
        errors = {weight.name: _as_a_copy(weight, case.weights[str(weight.counterpart)].float()) for weight in copies}
        yield Finding.measured("weights", "tied copies", errors, limits.WEIGHTS)


def _as_a_copy(weight: Weight, exact: torch.Tensor) -> float:
    form = Form((Part(Origin(str(weight.counterpart), exact, ())),), exact.shape)
    error = measure(weight, form, exact).error if weight.values.shape == exact.shape else math.inf
    return Explained(error, f"the model ties it to {weight.counterpart}") if error else 0.0
