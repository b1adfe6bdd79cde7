"""The plain run's outputs, loss, gradients and buffers against the reference's."""

from collections.abc import Iterator

from zoo.checkpoints.checkpoint import listing
from zoo.validate.core.findings import Evidence, Fault, Finding, Gap, Note, items
from zoo.validate.core.metrics import Errors, worst
from zoo.validate.core.report import WHOLE_MODEL
from zoo.validate.devices.accelerators import is_gpu
from zoo.validate.measure.trial import Trial

_CACHES = ("cache.", "past_key_values.")


def check(trial: Trial) -> Iterator[Finding]:
    are_empty = not trial.errors["outputs"] and trial.reference.outputs.keys() & trial.run.outputs.keys()
    if are_empty and trial.layers.results and not trial.why_no_layers:  # with no layers either, nothing is compared
        yield Gap.of_check(
            trial.stage, "outputs", "they are empty on this batch, as a detector's are that finds nothing"
        )
    elif not trial.errors["outputs"]:
        yield Fault(trial.stage, "outputs", "the model returns no tensor with a value in it")
    direct = trial.errors_of(trial.run, trial.baseline) if is_gpu(trial.runtime.device) and trial.baseline else {}
    for kind, errors in trial.errors.items():
        if errors:
            on_the_cpu = (worst(trial.baseline_errors[kind]), worst(direct[kind])) if direct else None
            yield from _measured(trial, kind, errors, on_the_cpu)
    yield from _outputs_left_out(trial)


def _measured(trial: Trial, kind: str, errors: Errors, on_the_cpu: tuple[float, float] | None) -> Iterator[Finding]:
    covers, evidence, plain = items(f"{trial.stage} {kind}", errors), trial.evidence(kind), None
    if kind == "gradients" and trial.watch and trial.watching_changes_it and any(trial.decisions):
        # The decisions are those of the watched run, and the plain one may have broken a tie the other way.
        plain = trial.measured("unwatched gradients", errors, evidence=evidence | {Evidence.UNSEEN_TIES: 1.0})
        errors = trial.errors_of(trial.watch.observation, trial.reference)[kind]
    if kind == "gradients" and (ties := trial.reference.open_ties):
        evidence[Evidence.UNSEEN_TIES] = 1.0
        places = listing([name or WHOLE_MODEL for name in dict.fromkeys(ties)])
        yield Note(f"the candidate shows no decisions in {places}, so its gradients may differ up to the ceiling")
    hint = _as_on_the_cpu(trial, kind, errors) if on_the_cpu else None
    yield trial.measured(kind, errors, covers=covers, evidence=evidence, on_the_cpu=on_the_cpu, hint=hint)
    yield from filter(None, [plain])


def _as_on_the_cpu(trial: Trial, kind: str, errors: Errors) -> str | None:
    """So that nobody blames the device for a model that its precision can't hold."""
    baseline, least = trial.baseline_errors[kind], trial.bounds(kind).least
    is_as_far = all(error <= max(2 * baseline.get(name, 0.0), least) for name, error in errors.items())
    return f"in {trial.runtime.arithmetic}, the model's own code is about as far off on the CPU" if is_as_far else None


def _outputs_left_out(trial: Trial) -> Iterator[Finding]:
    run, reference, kind = trial.run, trial.reference, f"{trial.stage} outputs"
    paired, could = trial.paired(run, reference), trial.case.selection.derives
    yield Gap.of(kind, (*reference.opaque, *run.opaque), "they show no values", could)
    missing = (name for name in reference.others if name not in run.others and name not in run.outputs)
    yield Gap.of(kind, missing, "they are no tensors, and the candidate does not return them", could)
    extra = [*(name for name in run.others if name not in reference.others), *paired.extra]
    cache = [name for name in extra if name.startswith(_CACHES) and trial.case.task.can_generate]
    yield Gap.of(kind, (name for name in extra if name not in cache), "only the candidate returns them")
    yield Gap.of(kind, cache, "they are its cache, which decoding judges", applies=False)
    why = "--output leaves them out" if trial.case.plan.outputs else "the candidate lacks them, and they don't count"
    yield Gap.of(kind, paired.not_judged, why, applies=False)
    renamed = [f"{own} as {name}" for name, own in paired.own_names.items() if own != name]
    if renamed and len(reference.outputs) > 1:
        yield Note(f"outputs with other names are read by their order and shapes: {listing(renamed)}")
