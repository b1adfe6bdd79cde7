"""The layers are those of the watched run. They vouch for the plain one only where the two agree."""

from collections.abc import Iterator

from zoo.validate.core.findings import Evidence, Finding
from zoo.validate.measure.trial import Trial

_HINT = "with hooks on its layers, the model computes something else than without"


def check(trial: Trial) -> Iterator[Finding]:
    if not (trial.watch and trial.watching_changes_it):
        return
    watched = trial.as_a_reference(trial.watch.observation)
    if not watched.outputs.keys() >= set(trial.case.plan.outputs):
        return  # The row of the outputs says what is missing.

    def of_both_runs() -> dict[str, float]:
        return {name: 2 * error for name, error in trial.baseline_errors.get("outputs", {}).items()}

    if errors := trial.errors_of(trial.run, watched)["outputs"]:
        evidence = trial.evidence("outputs") | {Evidence.BASELINE: of_both_runs}
        yield trial.measured("watched run", errors, evidence=evidence, hint=_HINT)
