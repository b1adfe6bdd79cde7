"""`--repro DIR`: has the culprit written down, or says why it was not."""

from pathlib import Path

from zoo.errors import BadInput
from zoo.options import ValidateOptions
from zoo.progress import progress
from zoo.validate.backends.module.eager import EagerRuntime
from zoo.validate.backends.module.parts import script
from zoo.validate.core.report import WHOLE_MODEL
from zoo.validate.engine.run import Outcome
from zoo.validate.measure.case import Case


def check(case: Case, asked: ValidateOptions) -> None:
    if not isinstance(case.candidate.runtime, EagerRuntime) or not isinstance(case.reference.exact, EagerRuntime):
        asked.refuse(("repro",), "it writes down torch's operators, and this candidate does not run in torch")
    if asked.repro:
        script.check_folder(Path(asked.repro).expanduser())


def if_asked(outcome: Outcome, asked: ValidateOptions) -> Outcome:
    if asked.repro:
        try:
            with progress("cutting the culprit down"):
                outcome.report.written += map(str, _written(outcome, Path(asked.repro).expanduser()))
        except BadInput as error:
            outcome.report.notes.append(f"--repro wrote nothing: {error}")
    return outcome


def _written(outcome: Outcome, folder: Path) -> list[Path]:
    if outcome.report.passed:
        raise BadInput("the run passed")
    if not ((culprit := outcome.culprit) and (trial := culprit.trial)):
        raise BadInput("the failure is not in an operator's results")
    runtime, reference = trial.runtime, trial.case.reference.exact
    assert isinstance(runtime, EagerRuntime) and isinstance(reference, EagerRuntime)
    name = culprit.name.replace(WHOLE_MODEL, "")
    scope = culprit.operator.own_scope if culprit.operator else runtime.pairing.modules.get(name, name)
    return script.write(folder, reference, trial.reference_setup, runtime, trial.setup, scope)
