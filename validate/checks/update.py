"""The optimizer's step, against float64 on the candidate's own gradients."""

from collections.abc import Iterator

from zoo.validate.core.findings import Finding, Gap
from zoo.validate.measure.trial import Trial


def check(trial: Trial) -> Iterator[Finding]:
    if trial.stage == "training" and trial.runtime.is_as_stored:
        why = f"a step of {trial.runtime.arithmetic} weights is mostly rounding"
        yield Gap.of_check("training", "update", why, applies=False)
    for name, errors in zip(("update", "optimizer state"), trial.update_errors, strict=True):
        if errors:
            yield trial.measured(name, errors)
