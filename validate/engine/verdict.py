"""Puts one trial through every check and probe, and explains a failure."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace

from zoo.progress import progress
from zoo.validate.checks import table
from zoo.validate.core import metrics
from zoo.validate.core.findings import Fault, Gap, Item, Measurement
from zoo.validate.core.report import NODES, WHOLE_MODEL, Check, LayerResult, StepResult
from zoo.validate.core.runtime import Observation, Probed, RunFailed, Watch
from zoo.validate.engine import culprit
from zoo.validate.engine.culprit import Culprit
from zoo.validate.measure import deviations
from zoo.validate.measure.trial import Trial
from zoo.validate.policy import libraries
from zoo.validate.policy.judge import Judged, Policy
from zoo.validate.policy.limits import OTHER_STEPS
from zoo.validate.policy.records import Lost, Place
from zoo.validate.probes.table import probed
from zoo.validate.probes.training import DROPOUT

_OF_LAYERS = ("layers", "layer gradients", *NODES.values())


@dataclass(frozen=True)
class Verdict:
    judged: list[Judged]
    produced: tuple[Item, ...] = ()
    layers: list[LayerResult] = field(default_factory=list)
    culprit: Culprit | None = None
    repeatable: bool | None = None
    steps: list[StepResult] = field(default_factory=list)
    run: Observation | None = None  # None where it did not finish
    watch: Watch | None = None  # with its layers judged, for a saved run
    probes: list[Probed] = field(default_factory=list)  # for a saved run
    library_losses: dict[Place, Lost] = field(default_factory=dict)
    without_library: "Verdict | None" = None

    @property
    def rows(self) -> list[Check]:
        return [row for one in self.judged for row in one.rows]

    @property
    def failed(self) -> bool:
        return any(row.fails for row in self.rows)


def judge(trial: Trial, policy: Policy) -> Verdict:
    try:
        with progress(f"checking {trial.stage}"):
            verdict = _checked(trial, policy)
    except RunFailed as failure:
        return _if_it_cannot_train(trial, policy, failure.unless_it_is_zoos())
    if verdict.failed and verdict.run:
        verdict = _apart_from_the_library(trial, policy, verdict)
    if verdict.failed and verdict.run:
        verdict = replace(verdict, culprit=_culprit(trial, policy, verdict), repeatable=_repeats(trial))
    # Evidence that nobody asked for would keep all the trial's runs in memory.
    probes = list(_to_save(verdict)) if trial.case.plan.is_saved else []
    return replace(verdict, judged=list(map(_without_evidence, verdict.judged)), probes=probes)


def _if_it_cannot_train(trial: Trial, policy: Policy, failure: RunFailed) -> Verdict:
    """Inference is still judged, where the model's own code on the CPU has no step on this batch."""
    plan = trial.case.plan
    if trial.stage == "training" and "inference" in plan.stages and not (plan.loss or trial.setup.steps_done):
        try:
            trial.case.reference.original.run(replace(trial.reference_setup, optimizer=None))
        except RunFailed as own:
            how = own.unless_it_is_zoos().how
            why = f"in training mode the model {how}. If it wants targets, give them with --inputs"
            return Verdict([policy.judge(Gap.of_check("training", "step", why))])
    raise failure


def _to_save(verdict: Verdict) -> Iterator[Probed]:
    for found in (one.finding for one in verdict.judged if isinstance(one.finding, Measurement)):
        trials = {id(other): (key, other) for key, other in found.trials.items()}.values()
        for key, other in trials if found.name not in OTHER_STEPS else ():  # Gradients are too large.
            with suppress(RunFailed):
                run = replace(other.run, decisions=other.decisions, kept=other.kept)
                yield Probed(found.name, key.rpartition(": ")[0], other.setup.batch, other.setup.earlier, run)


def _checked(trial: Trial, policy: Policy) -> Verdict:
    try:
        run = trial.run
    except RunFailed as failure:
        return _crashed(trial, policy, failure)
    watched = trial.watch.observation if trial.watch and trial.watching_changes_it else run
    watched = replace(watched, decisions=trial.decisions, kept=trial.kept)
    watch = Watch(watched, [], trial.layers.results, trial.following.channels_last)
    if trial.stage == "training" and not trial.reference.gradients:
        gap = Gap.of_check("training", "step", "no output of the model has a gradient", applies=False)
        return Verdict([policy.judge(gap)], run=run, watch=watch)
    judged = [policy.judge(finding) for check in table.OF_A_TRIAL for finding in check(trial)]
    has_failed = any(row.fails and row.name == "outputs" for one in judged for row in one.rows)
    with progress("probing"):
        judged += map(policy.judge, probed(trial, has_failed))
    layers = _with_limits(trial, _with_accumulated_errors(trial), judged)
    return Verdict(judged, trial.produced, layers, run=run, watch=watch)


def _with_accumulated_errors(trial: Trial) -> list[LayerResult]:
    found, exact = dict(trial.watch.observation.samples if trial.watch else {}), trial.reference.samples
    for layer in trial.layers.results:
        if (name := layer.name.replace(WHOLE_MODEL, "")) in found and name in exact:
            (shape, values), (wanted, exact_values) = found.pop(name), exact[name]
            layer.accumulated = float(metrics.error_beside_masks(values, exact_values)) if shape == wanted else None
    return trial.layers.results


def _with_limits(trial: Trial, layers: list[LayerResult], judged: Sequence[Judged] = ()) -> list[LayerResult]:
    limits = {name: limit for one in judged for name, limit in one.limits.items() if one.rows[0].name in _OF_LAYERS}
    for layer in layers:
        layer.limit = limits.get(f"{layer.name}: {layer.tensor}", trial.bounds("layers").least)
        layer.parameter_limit = limits.get(layer.parameter or "", trial.bounds("layer gradients").least)
    return layers


def _without_evidence(judged: Judged) -> Judged:
    found = judged.finding
    return judged._replace(finding=replace(found, evidence={}, trials={})) if isinstance(found, Measurement) else judged


def _apart_from_the_library(trial: Trial, policy: Policy, verdict: Verdict) -> Verdict:
    for suspect, runtime in trial.runtime.without_library_kernels():
        with closing(runtime):
            without = _checked(replace(trial, runtime=runtime), policy)
        if not without.failed:
            cause = f"{suspect} loses this much: without it, the run passes"
            judged = [
                policy.judge(one.finding, cause) if any(r.fails for r in one.rows) else one for one in verdict.judged
            ]
            losses = libraries.losses(verdict.judged, without.judged, cause)
            plain = Verdict(list(map(_without_evidence, without.judged)))
            return replace(verdict, judged=judged, library_losses=losses, without_library=plain)
    return verdict


@progress("looking for the layer where it starts")
def _culprit(trial: Trial, policy: Policy, verdict: Verdict) -> Culprit | None:
    if not verdict.without_library:
        if eager := trial.runtime.eagerly():  # The fault may be the code's, and not the executor's.
            case = replace(trial.case, plan=replace(trial.case.plan, exact=None, expected=None))
            if (plain := _checked(other := replace(trial, case=case, runtime=eager), policy)).failed and plain.run:
                return _culprit(other, policy, plain)
        found = culprit.of_trial(trial, verdict.rows)
        for other in () if found else _failed_probes(verdict):
            case = replace(other.case, plan=replace(other.case.plan, probes=(), expected=None))
            again = _checked(other := replace(other, case=case, is_watched=True), policy)
            return again.culprit or (culprit.of_trial(other, again.rows) if again.run else None)
        return found
    failures = [row.failures[0] for row in verdict.rows if row.name in _OF_LAYERS and row.failures]
    layers = (one for one in trial.layers.results if f"{one.name}: {one.tensor}" in failures)
    return next((culprit.in_a_layer(trial, layer) for layer in layers), None)


def _failed_probes(verdict: Verdict) -> Iterator[Trial]:
    for finding, rows, *_ in verdict.judged:
        if isinstance(finding, Measurement) and rows[0].fails and finding.name != DROPOUT:  # It has no layers.
            yield from (finding.trials[key] for key in rows[0].failures if key in finding.trials)


def _repeats(trial: Trial) -> bool | None:
    if not trial.runtime.can_repeat:
        return None
    again = trial.runtime.run(replace(trial.setup, seed=trial.setup.seed + 1))
    return not any(deviations.differing_bits(again, trial.run).values())


def _crashed(trial: Trial, policy: Policy, failure: RunFailed) -> Verdict:
    candidate = trial.case.candidate
    is_elsewhere = trial.runtime.judges_its_nodes and trial.runtime.device_name != "cpu"
    if candidate.stored is None and not (candidate.is_port or trial.runtime.stored_type or is_elsewhere):
        raise failure  # The model itself does not take this batch.
    trial.case.reference.exact.run(replace(trial.reference_setup, optimizer=None))  # Nor may the reference.
    layers = _with_limits(trial, trial.judge_calls(failure.unless_it_is_zoos().calls).results)
    where = Culprit(first.name if (first := culprit.first_beyond(layers)) else failure.scope or WHOLE_MODEL)
    return Verdict([policy.judge(Fault(trial.stage, "outputs", f"the candidate {failure.how}"))], (), layers, where)
