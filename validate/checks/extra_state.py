"""What modules keep beside their tensors, through `get_extra_state`."""

from collections.abc import Iterator

from zoo.validate.core import metrics
from zoo.validate.core.findings import Finding, Gap, Measurement, items
from zoo.validate.core.metrics import Errors
from zoo.validate.core.values import OtherValues
from zoo.validate.measure.case import Case

KIND = "extra state"


def check(case: Case) -> Iterator[Finding]:
    if case.candidate.stored is None:
        return
    ours, theirs = case.reference.extra_state, case.candidate.extra_state or {}
    could = case.candidate.extra_state is not None
    yield Gap.of(KIND, (name for name in ours if name not in theirs), "the candidate has none", could)
    yield Gap.of(KIND, (name for name in theirs if name not in ours), "the model has none")
    errors: Errors = {}
    both = [name for name in ours if name in theirs]
    for name in both:
        exact, given = (OtherValues(name, side[name], with_tensors=True) for side in (ours, theirs))
        errors |= {key: metrics.error(given.found.get(key), held) for key, held in exact.found.items()} or {name: 0.0}
        yield Gap.of(
            "parts of extra state", (key for key in given.found if key not in exact.found), "the model has none"
        )
        yield Gap.of("parts of extra state", exact.opaque, "they show no values")
    if errors:
        yield Measurement("weights", KIND, errors, items(KIND, both))
