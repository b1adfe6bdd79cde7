"""After a data-parallel step, every replica holds the same weights."""

from collections.abc import Iterator

from zoo.validate.core.findings import Finding
from zoo.validate.measure.trial import Trial


def check(trial: Trial) -> Iterator[Finding]:
    run = trial.run
    if trial.runtime.replicas > 1 and run.updated:
        unequal = dict.fromkeys(run.updated, 0.0) | dict.fromkeys(run.unequal_replicas, 1.0)
        yield trial.measured("equal replicas", unequal)
