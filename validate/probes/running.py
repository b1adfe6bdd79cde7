"""Runs a probe's variations on both sides, and measures each as the first batch's outputs are."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from zoo.checkpoints.checkpoint import listing
from zoo.errors import BadInput
from zoo.validate.core import metrics
from zoo.validate.core.findings import Evidence, Finding, Measurement, Size
from zoo.validate.core.metrics import Errors
from zoo.validate.core.runtime import RunFailed, Setup
from zoo.validate.measure import deviations
from zoo.validate.measure.trial import Trial
from zoo.validate.weights.effects import Effects


def on_other_batches(
    name: str, derive: Callable[[Trial], Iterable[tuple[str, Setup]]], trial: Trial
) -> Iterator[Finding]:
    if trial.stage == "inference" and trial.setup.batch.is_dense:  # No other batch follows from a sparse one.
        runtime = trial.runtime
        yield from compared(
            trial, name, derive(trial) if runtime.can_repeat else runtime.saved_probes(name, trial.setup)
        )


def compared(
    trial: Trial, name: str, variations: Iterable[tuple[str, Setup]], kind: str = "outputs"
) -> Iterator[Finding]:
    """One counts only if the reference runs it, and if the candidate does not say that it takes no such batch."""
    errors: Errors = {}
    others: dict[str, Trial] = {}
    is_watched = trial.watching_changes_it or any(trial.decisions)  # Then the reference has to follow it.
    is_watched |= bool(trial.nodes and trial.nodes.is_sensitive)
    for label, setup in variations:
        other = replace(trial, setup=setup, is_watched=is_watched)
        with suppress(RunFailed):  # of the reference, in float64
            if found := _the_model_takes_it(other) and _errors(other, kind):
                # One that an allowance explains must not hide another.
                worst, least = max(found, key=found.__getitem__), trial.bounds(name).least
                for tensor in (tensor for tensor, error in found.items() if error > least or tensor == worst):
                    errors[key := ": ".join(filter(None, (label, tensor)))] = found[tensor]
                    others[key] = other
    if errors:
        hint = f"--probe {name.replace(' ', '-')} shows it again"
        yield replace(measured(trial, name, errors, others, kind), hint=hint, trials=others)


def measured(
    trial: Trial, name: str, errors: Errors, others: Mapping[str, Trial], kind: str = "outputs"
) -> Measurement:
    """Each error is that of one of the other trials, which has its own evidence."""

    asked: dict[tuple[int, Evidence], Size] = {}

    def of_a_trial(evidence: Evidence, other: Trial) -> Size:
        case = trial.case
        if evidence is Evidence.ROUNDING and case.meaning.rounding_error and other.runtime.can_repeat:
            on_its_batch = Effects(replace(case, batch=other.setup.batch)).of_rounding(case.meaning.decoded)
            return max(on_its_batch, case.meaning.rounding_error)
        can_run = other.runtime.can_repeat or other.runtime.repeats_when_nudged
        source = other if can_run or evidence is not Evidence.CONSTANTS else trial
        given = source.evidence(kind)[evidence]
        return given() if callable(given) else given

    def size(evidence: Evidence, key: str) -> float:
        other = others[key]
        if not trial.bounds(name).least < errors[key] < float("inf"):
            return 0.0
        if (id(other), evidence) not in asked:
            asked[id(other), evidence] = of_a_trial(evidence, other)
        if not isinstance(sizes := asked[id(other), evidence], Mapping):
            return sizes
        own = other.errors[kind]
        tensor = next((one for one in own if f": {key}".endswith(f": {one}")), max(own, key=own.__getitem__))
        return sizes.get(tensor, 0.0)

    def sizes(evidence: Evidence) -> Size:
        return {key: size(evidence, key) for key in errors}

    kinds = (Evidence.BASELINE, Evidence.IN_ORDER, Evidence.CONSTANTS, Evidence.ROUNDING, Evidence.DISTURBED)
    evidence = {one: partial(sizes, one) for one in kinds}
    if kind == "gradients":
        evidence[Evidence.UNSEEN_TIES] = partial(_open_ties, others)
    return trial.measured(name, errors, evidence=evidence)


def _open_ties(others: Mapping[str, Trial]) -> Size:
    return {key: float(bool(one.reference.open_ties or one.watching_changes_it)) for key, one in others.items()}


def _the_model_takes_it(trial: Trial) -> bool:
    """Asked first, since an index out of range would take a GPU down for the rest of the process."""
    try:
        trial.case.reference.original.run(Setup(trial.setup.batch, trial.case.reference.weights))
    except Exception:
        return False
    return True


def _errors(trial: Trial, kind: str) -> Errors:
    try:
        run = trial.run
    except RunFailed as failure:
        trial.case.reference.exact.run(trial.reference_setup)  # in this stage, and after the earlier call
        return {"": metrics.broken(f"the candidate {failure.unless_it_is_zoos().how}")}
    except BadInput:
        return {}  # It says that it takes no such batch.
    reference = trial.reference
    if any(held.isnan().any() for held in reference.outputs.values() if held.is_floating_point()):
        return {}
    errors = trial.errors[kind]
    if metrics.worst(errors) > (most := trial.bounds(kind).most) and trial.baseline:
        # Where the model's own code is as lost in this arithmetic, the candidate is not to blame.
        own = trial.baseline_errors[kind]
        errors = {name: error for name, error in errors.items() if not most < error <= 3 * own.get(name, 0.0)}
    if trial.setup.earlier and trial.stage == "inference":
        errors = errors | deviations.state_errors(run, reference, trial.setup.weights, trial.weights)
        if changed := [name for name in run.changed_inputs if name not in reference.changed_inputs]:
            errors[listing(changed)] = metrics.broken(
                "the candidate changes its caller's tensor, and the model does not"
            )
    return errors
