"""How far from a tie the candidate chose otherwise than the reference: in a layer, on that layer's own input."""

from collections.abc import Iterator

from zoo.validate.core.findings import Evidence, Finding
from zoo.validate.core.metrics import Errors, worst
from zoo.validate.core.report import WHOLE_MODEL
from zoo.validate.measure.trial import Trial


def check(trial: Trial) -> Iterator[Finding]:
    flips: Errors = {}
    for layer in trial.layers.results if not trial.why_no_layers else ():
        if layer.flip is not None:
            flips[layer.name] = max(layer.flip, flips.get(layer.name, 0.0))
    # Outside a layer, the input of a decision is the reference's own, from which the candidate's has drifted.
    outside = {
        scope or WHOLE_MODEL: distance
        for scope, distance in trial.reference.flips.items()
        if not any(name == WHOLE_MODEL or f"{scope}.".startswith(f"{name}.") for name in flips)
    }
    evidence = {
        Evidence.DRIFT: lambda: dict.fromkeys(outside, worst(trial.baseline_errors.get("outputs", {}))),
        Evidence.BASELINE: lambda: dict.fromkeys(outside, worst(trial.baseline.flips if trial.baseline else {})),
    }
    if flips or outside:
        yield trial.measured("decisions", flips | outside, evidence=evidence)
