"""With `--exact`: the same bits as the model's own eager run on this device."""

from collections.abc import Iterator

from zoo.validate.core.findings import Finding
from zoo.validate.measure import deviations
from zoo.validate.measure.trial import Trial


def check(trial: Trial) -> Iterator[Finding]:
    if (algorithms := trial.case.plan.exact) and not trial.is_float_copy:
        other = trial.case.reference.beside(trial.reference_setup, trial.runtime, algorithms)
        yield trial.measured("exact", deviations.differing_bits(trial.run, other, trial.paired(trial.run, other)))
