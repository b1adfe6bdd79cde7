"""Does the file's own note say that it was made from other weights? Its rounding may be too coarse to show that."""

from collections.abc import Iterator

from zoo.models.sketches import is_sketch_of
from zoo.validate.core.findings import Finding, Measurement
from zoo.validate.core.metrics import fault
from zoo.validate.measure.case import Case

_OTHERS = "the file's note says that it was made from other values"


def check(case: Case) -> Iterator[Finding]:
    noted, weights = case.candidate.made_from, case.reference.weights
    own = {name: weights[name] for name in noted if name in weights and weights[name].ndim > 1}
    if errors := {name: fault(None if is_sketch_of(noted[name], held) else _OTHERS) for name, held in own.items()}:
        yield Measurement("weights", "source", errors)
