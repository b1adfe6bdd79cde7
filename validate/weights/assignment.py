"""Gives each of a candidate's tensors the form that it should have, and measures how far it is from that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from zoo.validate.policy import limits
from zoo.validate.weights import rounding
from zoo.validate.weights.counterparts import Counterparts, with_rows_of
from zoo.validate.weights.forms import Form
from zoo.validate.weights.held import Weight
from zoo.validate.weights.origins import Origin, Survey

FEWEST_VALUES = 8  # A graph's smaller tensors are taken for numbers in its code, unless they are a weight.
_CORRECTION_STEPS = 1.75  # so that a bias may be off by 1.5 times, and at worst 7 times, its matrix's own rounding


@dataclass(frozen=True, eq=False)
class Match:
    weight: Weight
    form: Form
    error: float  # beyond what its encoding explains
    limit: float

    @property
    def fair(self) -> bool:
        return self.error <= self.limit

    @property
    def name(self) -> str:
        return self.form.origin.name


def measure(weight: Weight, form: Form, exact: torch.Tensor, fitted: bool = False) -> Match:
    values, computed = weight.values, fitted or any(part.origin.is_computed for part in form.parts)
    limit = limits.COMPUTED_WEIGHTS if computed else limits.WEIGHTS
    if not values.numel() or (values.dtype == exact.dtype and torch.equal(values, exact)):
        return Match(weight, form, 0.0, limit)
    if not exact.is_floating_point():
        return Match(weight, form, rounding.excess(values, exact, torch.zeros(())), limit)
    steps = rounding.steps_of(weight.encoding, exact)
    if computed and weight.is_lossy and not weight.encoding.quantized:
        steps = 4 * steps.clamp(min=float(steps.mean()))  # It may have been computed in its own narrow type.
    error = rounding.excess(values, exact, steps)
    if error > limit and weight.encoding.quantized:
        is_fair = rounding.is_compensated(values, exact, steps) or rounding.is_fitted(
            values, exact, steps, weight.encoding
        )
        error = 0.0 if is_fair else error
    return Match(weight, form, error, limit)


class Matcher:
    def __init__(self, held: Sequence[Weight], stored: dict[str, Origin], survey: Callable[[], Survey]) -> None:
        self.held, self.stored, self.survey = held, stored, survey
        named = {weight.counterpart for weight in held} - {None}  # A norm that is still there is not folded in.
        self.counterparts = Counterparts(
            stored, lambda: [found for found in survey().computed if found.norm not in named]
        )
        self.matches: dict[str, Match] = {}  # by the candidate's names
        self.covered: set[str] = set()

    def match_all(self) -> tuple[list[Match], list[Weight]]:
        """The matches, and the tensors that have none. Matrices come first, as they show whose a bias is."""
        matrices = [weight for weight in self.held if weight.is_matrix and not weight.bias_of]
        vectors = [weight for weight in self.held if not (weight.is_matrix or weight.bias_of)]
        vectors += [weight for weight in self.held if weight.bias_of]
        for weights, find in (
            (self.held, self._by_name),
            (matrices, self._by_value),
            (matrices, self._by_shape),
            (vectors, self._by_value),
        ):
            for weight in (weight for weight in weights if weight.name not in self.matches):
                if match := find(weight):
                    self.matches[weight.name] = match
                    self.covered.update(name for part in match.form.parts for name in part.origin.covers)
        return list(self.matches.values()), [weight for weight in self.held if weight.name not in self.matches]

    def _by_name(self, weight: Weight) -> Match | None:
        if (origin := self.stored.get(weight.counterpart or "")) is None:
            return None
        form = self.counterparts.named(weight)
        if form and (match := measure(weight, form, form.exact)).fair:
            return match
        if weight.bias_of:
            return None
        if forms := [*filter(None, [form]), *self.counterparts.by_name(weight)]:
            return self._best(weight, forms + self._fair_computed(weight))
        resized = (replace(weight, values=values) for values in with_rows_of(weight, origin))
        return next(map(self._by_name, resized), None)

    def _by_value(self, weight: Weight) -> Match | None:
        matrix = self.matches.get(weight.bias_of or "")
        if matrix and (forms := self.counterparts.as_bias(weight, matrix.form.origin)):
            match = self._best(weight, forms + self._fair_computed(weight))
            if match and weight.is_accumulator and not match.fair:
                return self._corrected(match, matrix)
            if match and (match.fair or self._is_only_bias(weight)):
                return match
        match = self._best(weight, self.counterparts.by_value(weight))
        if match is None or match.fair or weight.is_matrix:
            return match
        is_other = match.name in self.covered or weight.values.numel() < FEWEST_VALUES or weight.may_be_constant
        return None if is_other else match

    def _by_shape(self, weight: Weight) -> Match | None:
        free = [name for name in self.stored if name not in self.covered]
        return (
            self._best(weight, self.counterparts.by_shape(weight, free)) if weight.values.is_floating_point() else None
        )

    def _fair_computed(self, weight: Weight) -> list[Form]:
        """A tensor may keep its name, or its place, when something is folded into it."""
        forms = (form for form in self.counterparts.by_value(weight) if form.origin.is_computed)
        return [form for form in forms if measure(weight, form, form.exact).fair]

    def _best(self, weight: Weight, forms: list[Form]) -> Match | None:
        def rank(match: Match) -> tuple[bool, bool, float, bool]:
            distance = float((weight.values - match.form.exact.double()).nan_to_num(0, 0, 0).norm())
            return not match.fair, match.form.origin.norm is None, distance, match.name in self.covered

        return min((measure(weight, form, form.exact) for form in forms), key=rank, default=None)

    def _is_only_bias(self, weight: Weight) -> bool:
        return sum(other.bias_of == weight.bias_of for other in self.held) == 1

    def _corrected(self, bias: Match, matrix: Match) -> Match:
        """A quantizer moves a bias to make up for the mean of its matrix's rounding."""
        exact, values = matrix.form.exact, bias.weight.values
        step = float(rounding.steps_of(matrix.weight.encoding, exact).mean())
        size = self.survey().input_sizes.get(matrix.name, 1.0) * (exact.numel() / values.numel()) ** 0.5
        steps = torch.tensor(_CORRECTION_STEPS * step * size)
        return replace(bias, error=0.0) if rounding.is_within_steps(values, bias.form.exact, steps) else bias
