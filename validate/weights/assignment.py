"""Gives each of a candidate's tensors the form that it should have, and measures how far it is from that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from zoo.models.paging import return_free_memory
from zoo.validate.core import metrics
from zoo.validate.core.findings import Evidence
from zoo.validate.core.forms import Form
from zoo.validate.core.origins import Origin, Survey
from zoo.validate.core.stored import Weight
from zoo.validate.policy import limits
from zoo.validate.policy.allowances import BIAS_STEPS, COMPUTED, COMPUTED_STEPS
from zoo.validate.weights import rounding
from zoo.validate.weights.counterparts import Counterparts, with_rows_of

FEWEST_VALUES = 8  # A graph's smaller tensors are taken for numbers in its code, unless they are a weight.
_MOST_AT_ONCE = 1 << 25  # values
_LEAVES_GAPS = 1 << 21  # values, from which a comparison leaves the heap much larger


@dataclass(frozen=True, eq=False)
class Match:
    weight: Weight
    form: Form
    error: float  # beyond what its encoding explains
    is_computed: bool = False
    evidence: Evidence | None = None  # that explains the rest

    @property
    def fair(self) -> bool:
        limit = COMPUTED.most if self.is_computed and COMPUTED.most else limits.of("tensors").least
        return self.error <= limit or self.evidence is not None

    @cached_property
    def name(self) -> str:
        """Of the reference's tensor. Where it joins several, of the one that is furthest off."""
        if not (self.error and self.form.parts[1:]):
            return self.form.origin.name
        distances = (self.weight.values.double() - self.form.exact).nan_to_num(1e30).abs()
        worst = [float(piece.max()) for piece in self.form.pieces(distances)]
        return self.form.parts[worst.index(max(worst))].origin.name


def measure(weight: Weight, form: Form, exact: torch.Tensor, fitted: bool = False) -> Match:
    values, computed = weight.values, fitted or any(part.origin.is_computed for part in form.parts)
    if not values.numel() or (values.dtype == exact.dtype and torch.equal(values, exact)):
        return Match(weight, form, 0.0)
    if values.shape != exact.shape or not exact.is_floating_point():
        return Match(weight, form, metrics.error(values, exact), computed)
    if exact.ndim == 2 and exact.numel() > _MOST_AT_ONCE and not computed and rounding.is_by_row(weight.encoding):
        return _in_slices(weight, form, exact)
    return _rounded(weight, form, exact, computed)


def _in_slices(weight: Weight, form: Form, exact: torch.Tensor) -> Match:
    """Of a large table, whose comparison would take several copies of it. The worst slice stands for it."""
    count = rounding.SLICE_ROWS * max(_MOST_AT_ONCE // 8 // rounding.SLICE_ROWS // exact.shape[1], 1)
    largest = max(float(rows.nan_to_num(0, 0, 0).abs().max()) for rows in exact.split(count))
    slices = enumerate(zip(weight.values.split(count), exact.split(count), strict=True))
    found = [
        _rounded(replace(weight, values=own), form, rows, False, largest, at * count) for at, (own, rows) in slices
    ]
    worst = max(found, key=lambda one: (not one.fair, one.evidence is Evidence.FITTED, one.error))
    return replace(worst, weight=weight)


def _rounded(
    weight: Weight, form: Form, exact: torch.Tensor, computed: bool, largest: float = 0.0, first_row: int = 0
) -> Match:
    """`largest` is that of the whole tensor, where this is a slice."""
    if exact.numel() >= _LEAVES_GAPS:
        return_free_memory()
    values, steps = weight.values, rounding.steps_of(weight.encoding, exact, largest)
    if computed and weight.is_lossy and not weight.encoding.quantized:
        steps = COMPUTED_STEPS * steps.clamp(min=float(steps.mean()))  # It may have been computed in its narrow type.
    match = Match(weight, form, rounding.excess(values, exact, steps, largest, first_row), computed)
    if match.fair or not weight.encoding.quantized:
        return match
    if rounding.is_compensated(values, exact, steps):
        return replace(match, evidence=Evidence.COMPENSATED)
    return (
        replace(match, evidence=Evidence.FITTED) if rounding.is_fitted(values, exact, steps, weight.encoding) else match
    )


Step = tuple[Sequence[Weight], Callable[[Weight], Match | None]]


class Matcher:
    def __init__(self, theirs: Sequence[Weight], stored: dict[str, Origin], survey: Callable[[], Survey]) -> None:
        self.theirs, self.stored, self.survey = theirs, stored, survey
        named = {weight.counterpart for weight in theirs} - {None}  # A norm that is still there is not folded in.
        self.counterparts = Counterparts(
            stored, lambda: [found for found in survey().computed if found.norm not in named]
        )
        self.matches: dict[str, Match] = {}  # by the candidate's names
        self.covered: set[str] = set()

    def match_all(self) -> tuple[list[Match], list[Weight]]:
        """The matches, and the tensors that have none. Matrices come first, as they show whose a bias is."""
        matrices = [weight for weight in self.theirs if weight.is_matrix and not weight.bias_of]
        vectors = [weight for weight in self.theirs if not (weight.is_matrix or weight.bias_of)]
        vectors += [weight for weight in self.theirs if weight.bias_of]
        for weights, find in self._steps(matrices, vectors):
            for weight in (weight for weight in weights if weight.name not in self.matches):
                if match := find(weight):
                    self.matches[weight.name] = match
                    self.covered.update(name for part in match.form.parts for name in part.origin.covers)
        return list(self.matches.values()), [weight for weight in self.theirs if weight.name not in self.matches]

    def _steps(self, matrices: list[Weight], vectors: list[Weight]) -> list[Step]:
        named: Step = self.theirs, self._by_name
        return [named, (matrices, self._by_value), (matrices, self._by_shape), (vectors, self._by_value)]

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
        return sum(other.bias_of == weight.bias_of for other in self.theirs) == 1

    def _corrected(self, bias: Match, matrix: Match) -> Match:
        """A quantizer moves a bias to make up for the mean of its matrix's rounding."""
        exact, values = matrix.form.exact, bias.weight.values
        step = float(rounding.steps_of(matrix.weight.encoding, exact).mean())
        size = self.survey().input_sizes.get(matrix.name, 1.0) * (exact.numel() / values.numel()) ** 0.5
        steps = torch.tensor(BIAS_STEPS * step * size)
        is_within = rounding.is_within_steps(values, bias.form.exact, steps)
        return replace(bias, evidence=Evidence.CORRECTED) if is_within else bias
