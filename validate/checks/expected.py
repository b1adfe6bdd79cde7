"""The outputs against those that `--expect` holds."""

from collections.abc import Iterator

from zoo.checkpoints.checkpoint import listing
from zoo.errors import BadInput
from zoo.models.batch import without_padding
from zoo.validate.core import metrics
from zoo.validate.core.findings import Finding, Gap
from zoo.validate.measure.trial import Trial

FIRST_OUTPUT = ("logits", "output")


def check(trial: Trial) -> Iterator[Finding]:
    """Another framework's float32 may be as far from the truth as the candidate's, so it gets the same evidence."""
    given, outputs = trial.case.plan.expected, trial.run.outputs
    if given is None or trial.stage != "inference" or trial.is_float_copy:
        return
    keys = {name.lower(): name for name in given}
    first = next((keys[name] for name in FIRST_OUTPUT if name in keys), None)
    wanted = {name: name for name in outputs if name in given}
    wanted |= {next(iter(outputs)): first} if first and outputs else {}
    if not wanted:
        raise BadInput(f"--expect holds {listing(list(given)) or 'only inputs'}, and neither logits nor output")
    found = without_padding(outputs, trial.kept)
    expected = without_padding({name: given[key] for name, key in wanted.items()}, trial.kept)
    errors = {wanted[name]: metrics.error_beside_masks(found[name], held) for name, held in expected.items()}
    evidence = trial.evidence_by(lambda run, exact: metrics.worst(trial.errors_of(run, exact)["outputs"]))
    yield trial.measured("expected", errors, evidence=trial.evidence("outputs") | evidence)
    left = [name for name in given if name not in wanted.values() and name not in trial.setup.batch.unread]
    yield Gap.of("expected outputs", left, "the model has no output of that name")
