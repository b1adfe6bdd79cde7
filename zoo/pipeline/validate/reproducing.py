"""`--repro DIR`: has the culprit written down, or says why it was not."""

from pathlib import Path
from typing import Any

from zoo.errors import BadInput
from zoo.options import ValidateOptions
from zoo.progress import progress
from zoo.validate.backends.module.eager import EagerRuntime
from zoo.validate.backends.module.parts import script
from zoo.validate.core.report import WHOLE_MODEL
from zoo.validate.engine.run import Outcome
from zoo.validate.measure.case import Case

_NOT_AN_OPERATORS = "the failure is not in an operator's results"


def check(case: Case, asked: ValidateOptions) -> None:
    """Before the run. Only zoo's own earlier script and its files are replaced."""
    if not asked.repro:
        return
    writer: Any = script
    if case.candidate.runtime.judges_its_nodes:
        from zoo.validate.backends.onnx.nodes import script as writer
    elif not isinstance(case.candidate.runtime, EagerRuntime) or not isinstance(case.reference.exact, EagerRuntime):
        asked.refuse(("repro",), "both sides must run in torch, or both be ONNX graphs")
    folder = Path(asked.repro).expanduser()
    earlier = folder / writer.SCRIPT
    is_ours = earlier.is_file() and earlier.read_bytes().startswith(writer.FIRST_LINE.encode())
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"--repro takes a folder, and {folder} is a file.")
    if not is_ours and (taken := [name for name in writer.FILES if (folder / name).exists()]):
        raise BadInput(f"{folder / taken[0]} exists and is not zoo's, so it is not replaced. Choose another folder.")


def if_asked(outcome: Outcome, asked: ValidateOptions) -> Outcome:
    if asked.repro:
        write = _of_a_graph if outcome.case.candidate.runtime.judges_its_nodes else _of_a_module
        try:
            if outcome.report.passed:
                raise BadInput("the run passed")
            with progress("cutting the culprit down"):
                outcome.report.written += map(str, write(outcome, Path(asked.repro).expanduser()))
        except BadInput as error:
            outcome.report.notes.append(f"--repro wrote nothing: {error}")
    return outcome


def _of_a_module(outcome: Outcome, folder: Path) -> list[Path]:
    if not (outcome.culprits and (trial := (culprit := outcome.culprits[0]).trial)):
        raise BadInput(_NOT_AN_OPERATORS)
    runtime, reference = trial.runtime, trial.case.reference.exact
    assert isinstance(runtime, EagerRuntime) and isinstance(reference, EagerRuntime)
    name = culprit.name.replace(WHOLE_MODEL, "")
    scope = culprit.operator.own_scope if culprit.operator else runtime.pairing.modules.get(name, name)
    return script.write(folder, reference, trial.reference_setup, runtime, trial.setup, scope)


def _of_a_graph(outcome: Outcome, folder: Path) -> list[Path]:
    from zoo.validate.backends.onnx.nodes import script
    from zoo.validate.backends.onnx.nodes.runtime import GraphRuntime

    for culprit in outcome.culprits:
        runtime = culprit.trial and culprit.trial.runtime
        if isinstance(runtime, GraphRuntime) and culprit.name in runtime.failures:
            return script.write(folder, runtime.failures[culprit.name](), runtime.provider)
    raise BadInput(_NOT_AN_OPERATORS)
