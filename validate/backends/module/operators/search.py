"""The first of a candidate's values that the reference has nowhere, and that leads to none that it has."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import islice
from math import inf

from zoo.validate.backends.module.operators.sketch import Pool
from zoo.validate.backends.module.operators.trace import Value
from zoo.validate.core.reference import Search

_SCALINGS = ("mul", "div")
_NOTHING, _RISE, _COMPARED = 1e-4, 5, 8


class Side:
    """One run's values, against the other's."""

    def __init__(self, values: Sequence[Value], others: Sequence[Value], asked: Search) -> None:
        self.values, self.tolerance, self.rounding = values, asked.tolerance, asked.rounding
        self.pool = Pool((one.sketch, one) for one in others if one.sketch)
        self.distance = cache(self._distance)

    def is_paired(self, value: Value) -> bool:
        return self.distance(value) < inf

    def equals(self, value: Value) -> Iterable[Value]:
        return self.pool.same_as(value.sketch, self.tolerance) if value.sketch else ()

    def is_exact(self, value: Value) -> bool:
        """The other has it in the same shape and order."""
        return any(
            other.shape == value.shape and _in_order(value, other, self.tolerance) for other in self.equals(value)
        )

    def unpaired(self, backward: bool) -> list[Value]:
        """A step that only one side takes is honest if what follows from it is paired."""
        own = [one for one in self.values if one.is_backward == backward]
        needed = _ancestors(one for one in own if one.is_a_result and not _cancels(_unmoved(one)))
        right = self._vouched_for(own)
        made = (one for one in own if one.sketch and one.operator and not (one.is_moved or _cancels(one)))
        return [one for one in made if one in needed and one not in right and not self.is_paired(one)]

    def _distance(self, value: Value) -> float:
        alike = islice(self.equals(value), _COMPARED)
        return min((value.sketch.apart(one.sketch) for one in alike if value.sketch and one.sketch), default=inf)

    def _vouched_for(self, values: list[Value]) -> set[Value]:
        """A residual stream can thin a fault out until it is paired. The sudden rise in its error tells that apart."""
        before: dict[Value, float] = {}  # the error of the nearest paired values
        vouching = []
        for one in values:
            before[one] = max((before.get(operand, 0.0) for operand in one.operands), default=0.0)
            is_a_statistic = "norm" in one.operator and one.shape != one.operands[0].shape
            if one.varies and one.sketch and not (one.sketch.is_constant or is_a_statistic) and self.is_paired(one):
                vouching += one.operands * (self.distance(one) <= max(self.rounding, _RISE * before[one]))
                before[one] = self.distance(one)
        return _ancestors(vouching, lambda one: not (one.varies and self.is_paired(one)))


def first_wrong(
    reference: Sequence[Value],
    candidate: Sequence[Value],
    asked: Search,
    counts: Callable[[Value], bool],
) -> Value | None:
    ours, theirs, backward = Side(reference, candidate, asked), Side(candidate, reference, asked), asked.is_backward
    lost, wrong = ours.unpaired(backward), [one for one in theirs.unpaired(backward) if one.line and counts(one)]
    # Each side may build its masks and tables in its own way, so one counts only beside a namesake that differs.
    kinds = {(one.operator, one.shape) for one in lost if not one.varies}
    first = next((one for one in wrong if one.varies or (one.operator, one.shape) in kinds), next(iter(wrong), None))
    if backward and lost and not (first and first.has_own_code) and (cut := _cut(ours, theirs, lost[0])):
        return cut
    return first and (_misarranged(first, lost, theirs) or _scaled(first, wrong, theirs) or first)


def weights_before(value: Value, values: Sequence[Value]) -> Iterator[str]:
    """Those that lead to it, the last used first."""
    sources = _ancestors([value])
    return (one.weight for one in reversed(values) if one.weight and one in sources)


def _misarranged(value: Value, lost: Sequence[Value], theirs: Side) -> Value | None:
    """A wrong transposition keeps the values, so it shows only in the operator that takes them."""
    for twin in (one for one in lost if one.operator == value.operator and len(one.operands) == len(value.operands)):
        pairs = list(zip(value.operands, twin.operands, strict=True))
        if all(own.shape == other.shape and (not own.sketch or other in theirs.equals(own)) for own, other in pairs):
            step = next(
                (own for own, other in pairs if own.sketch and not _in_order(own, other, theirs.tolerance)), None
            )
            found = None
            while step and step.line:
                found = step
                step = next((one for one in step.operands if theirs.is_paired(one) and not theirs.is_exact(one)), None)
            return found or value
    return None


def _scaled(value: Value, wrong: Sequence[Value], theirs: Side) -> Value | None:
    """The reference may apply a factor at another step, as fused attention does. Then the factor is what is wrong."""
    if value.operator in _SCALINGS or not (value.sketch and theirs.pool.has_a_multiple(value.sketch, theirs.tolerance)):
        return None
    scalings = (one for one in wrong if one.operator in _SCALINGS and sum(own.varies for own in one.operands) == 1)
    return next((one for one in scalings if value in map(_unmoved, one.operands)), None)


def _cut(ours: Side, theirs: Side, lost: Value) -> Value | None:
    """A gradient that is never computed leaves no wrong operator behind, only a detached tensor."""
    around = [lost.forward, *lost.forward.operands] if lost.forward else []
    honest = [source for one in _cuts(ours.values) for source in one.operands]
    for cut in _cuts(theirs.values):
        equals = [other for source in (cut, *cut.operands) for other in theirs.equals(source)]
        if any(one in equals for one in around) and not any(one in equals for one in honest):
            return cut
    return None


def _cuts(values: Sequence[Value]) -> list[Value]:
    """Autograd detaches what it saves, too, and the forward pass makes no use of that."""
    used = _ancestors(one for one in values if one.is_a_result and not one.is_backward)
    return [one for one in values if one.cuts_gradient and one.line and one in used]


def _cancels(value: Value) -> bool:
    """To rounding alone, as the gradient of a key's bias does."""
    terms = value.operands[0].sketch if value.operands else None
    is_a_sum = value.is_backward and (value.operator == "sum" or len(value.shape) == 1)
    return bool(is_a_sum and terms and value.sketch and value.sketch.norm < _NOTHING * terms.norm)


def _unmoved(value: Value) -> Value:
    while value.is_moved:
        value = value.operands[0]
    return value


def _in_order(value: Value, other: Value, tolerance: float) -> bool:
    return bool(value.sketch and other.sketch and value.sketch.distance(other.sketch) <= 2 * tolerance)


def _ancestors(values: Iterable[Value], through: Callable[[Value], bool] = lambda _: True) -> set[Value]:
    """With the values themselves."""
    found: set[Value] = set()
    waiting = list(values)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += value.operands * through(value)
    return found
