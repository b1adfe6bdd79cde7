"""Puts one trial through every check, and explains a failure."""

from contextlib import closing
from dataclasses import dataclass, field, replace

from zoo.progress import progress
from zoo.validate import culprit, deviations, kernels
from zoo.validate.checks import table
from zoo.validate.ledger import Finding, Item
from zoo.validate.metrics import Explained
from zoo.validate.policy.records import Place
from zoo.validate.reports.report import FAILED, WHOLE_MODEL, Check, LayerResult, StepResult
from zoo.validate.runtimes.base import Observation, RunFailed, Watch
from zoo.validate.trial import Trial


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding]
    produced: tuple[Item, ...] = ()
    layers: list[LayerResult] = field(default_factory=list)
    culprit: str | None = None
    repeatable: bool | None = None
    steps: list[StepResult] = field(default_factory=list)
    run: Observation | None = None  # None where it did not finish
    watch: Watch | None = None  # with its layers judged, for a saved run
    library_losses: dict[Place, Explained] = field(default_factory=dict)
    without_library: "Verdict | None" = None

    @property
    def rows(self) -> list[Check]:
        return [finding.row for finding in self.findings if finding.row]

    @property
    def failed(self) -> bool:
        return any(row.status == FAILED for row in self.rows)


def judge(trial: Trial) -> Verdict:
    with progress(f"checking {trial.stage}"):
        verdict = _checked(trial)
    if verdict.failed and verdict.run:
        verdict = _apart_from_the_library(trial, verdict)
    if verdict.failed and verdict.run:
        verdict = replace(verdict, culprit=_culprit(trial, verdict), repeatable=_repeats(trial))
    return verdict


def _checked(trial: Trial) -> Verdict:
    try:
        run = trial.run
    except RunFailed as failure:
        return _crashed(trial, failure)
    watched = trial.watch.observation if trial.watch and trial.watching_changes_it else run
    watch = Watch(
        replace(watched, decisions=trial.decisions, kept=trial.kept), [], trial.layers.results, trial.channels_last
    )
    if trial.stage == "training" and not trial.reference.gradients:
        return Verdict(
            [Finding.not_run("training", "step", "no output of the model has a gradient")], run=run, watch=watch
        )
    findings = [finding for check in table.OF_A_TRIAL for finding in check(trial)]
    return Verdict(findings, trial.produced, trial.layers.results, run=run, watch=watch)


def _apart_from_the_library(trial: Trial, verdict: Verdict) -> Verdict:
    for suspect, runtime in trial.runtime.without_library_kernels():
        with closing(runtime):
            without = _checked(replace(trial, runtime=runtime))
        if not without.failed:
            cause = f"{suspect} loses this much: without it, the run passes"
            findings = list(kernels.explained(verdict.findings, trial.case.record.accepted, cause))
            losses = kernels.losses(verdict.findings, without.findings, cause)
            return replace(verdict, findings=findings, library_losses=losses, without_library=Verdict(without.findings))
    return verdict


@progress("looking for the layer where it starts")
def _culprit(trial: Trial, verdict: Verdict) -> str | None:
    if not verdict.without_library:
        return culprit.of_trial(trial, verdict.rows)
    failures = [row.failures[0] for row in verdict.rows if row.name == "layers" and row.failures]
    return failures[0].partition(": ")[0] if failures else None


def _repeats(trial: Trial) -> bool | None:
    if not trial.runtime.can_repeat:
        return None
    again = trial.runtime.run(replace(trial.setup, seed=trial.setup.seed + 1))
    return not any(deviations.differing_bits(again, trial.run).values())


def _crashed(trial: Trial, failure: RunFailed) -> Verdict:
    if not trial.case.candidate.is_port:
        if trial.runtime.stored_type is None:
            raise failure
        return Verdict([Finding.not_run(trial.stage, "outputs", f"in its own types {failure}")])
    trial.float64.replay(trial.reference_setup, [], trial.limits.flip)  # If this fails too, the batch is at fault.
    layers = trial.judge_calls(failure.calls).results
    where = culprit.first_beyond(layers, trial.limits) or failure.scope or WHOLE_MODEL
    row = Check.failure(trial.stage, "outputs", f"the candidate {failure.how}")
    return Verdict([Finding(row=row)], layers=layers, culprit=where)
