"""Every check, in the order of the report's rows. A check is a function that yields findings."""

from collections.abc import Callable, Iterable

from zoo.validate.checks import (
    end_to_end,
    exact,
    expected,
    extra_state,
    fine_tune,
    flips,
    layers,
    lost_quality,
    made_from,
    nodes,
    parts,
    replicas,
    update,
    watching,
)
from zoo.validate.core.findings import Finding
from zoo.validate.measure.case import Case
from zoo.validate.measure.trial import Trial

OF_A_CASE: list[Callable[[Case], Iterable[Finding]]] = [
    made_from.check,
    extra_state.check,
    fine_tune.check,
    lost_quality.check,
]
OF_A_TRIAL: list[Callable[[Trial], Iterable[Finding]]] = [
    end_to_end.check,
    expected.check,
    parts.check,
    watching.check,
    update.check,
    flips.check,
    replicas.check,
    layers.check,
    nodes.inner_values,
    nodes.check,
    exact.check,
]
