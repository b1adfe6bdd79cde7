"""The plain run's outputs, loss, gradients and buffers against the reference's."""

import math
from collections.abc import Iterator
from dataclasses import replace

from zoo.checkpoints.checkpoint import listing
from zoo.validate.ledger import Finding, items
from zoo.validate.metrics import Errors, worst
from zoo.validate.policy import limits
from zoo.validate.reports.report import WHOLE_MODEL, Check
from zoo.validate.trial import Trial

_USELESS = 0.5  # A copy in a narrow type whose predictions are this far off is not the model, whatever the cause.
_SCATTER = 3  # Two honest runs in one arithmetic may differ by this factor in their errors.


def check(trial: Trial) -> Iterator[Finding]:
    if not trial.errors["outputs"]:
        yield Finding(row=Check.failure(trial.stage, "outputs", "the model returns no tensor with a value in it"))
    for kind, errors in trial.errors.items():
        if errors:
            yield from _judged(trial, kind, errors)
    yield from _outputs_left_out(trial)


def limit_of(trial: Trial, kind: str, error: float) -> tuple[float, str]:
    """And its source. No limit is below the floor, so few runs need the yardstick."""
    (floor, ceiling), recorded = trial.limits.bounds(kind), trial.recorded.get(f"{trial.stage}.{kind}")
    if kind == "gradients" and trial.reference.open_ties:
        return ceiling, "ceiling"
    if recorded is not None and not trial.case.record.is_for_other_weights:
        return trial.limits.bounded(kind, recorded), "recorded"
    limit = floor
    if error > floor or trial.is_own_yardstick or trial.runtime.device.type == "cuda":
        limit = trial.limits.bounded(kind, limits.MARGIN * worst(trial.yardstick_errors.get(kind, {})))
    if max(limit, trial.case.meaning.slack) < error <= ceiling and not trial.is_coarse:
        limit = max(limit, min(limits.LONG_SUMS[0] * trial.lost_in_long_sums.get(kind, 0.0), ceiling))
    if recorded is not None and (recorded := trial.limits.bounded(kind, recorded)) <= limit:
        return recorded, "recorded"
    return (slack, "rounding") if (slack := trial.case.meaning.slack) > limit else (limit, "derived")


def why_undecidable(trial: Trial, kind: str, error: float) -> str | None:
    """In float32 an unstable model fails. In a lower precision that is common, and its layers decide."""
    floor, ceiling = trial.limits.bounds(kind)
    useless = _USELESS if trial.stage == "inference" and trial.runtime.stored_type else math.inf
    if not (trial.is_coarse and floor < error < useless):
        return None
    honest = worst(trial.yardstick_errors.get(kind, {}))
    is_past = honest > ceiling or min(error, _SCATTER * honest) > ceiling
    if is_past and error <= limits.MARGIN * honest < math.inf:
        return (
            f"{trial.runtime.arithmetic} alone moves them by {honest:.1e} on this model, "
            f"too much to tell right from wrong under the ceiling of {ceiling:.0e}"
        )
    return None


def _judged(trial: Trial, kind: str, errors: Errors) -> Iterator[Finding]:
    stage, covers = trial.stage, items(f"{trial.stage} {kind}", errors)
    if why := why_undecidable(trial, kind, worst(errors)):
        yield Finding.not_run(stage, kind, why, covers)
        return
    limit, source = limit_of(trial, kind, worst(errors))
    plain: list[Finding] = []
    if kind == "gradients" and worst(errors) > limit and trial.watch and trial.watching_changes_it:
        # The decisions are those of the watched run, and the plain one may have broken a tie the other way.
        plain = [Finding.measured(stage, "unwatched gradients", errors, trial.limits.gradients[1], source="ceiling")]
        errors = trial.errors_of(trial.watch.observation, trial.reference)[kind]
    row = Check.of(stage, kind, errors, limit, source)
    if trial.runtime.device.type == "cuda" and trial.yardstick:
        row.cpu_error, row.direct_difference = worst(trial.yardstick_errors[kind]), worst(trial.direct_errors[kind])
    finding = Finding(covers, row, errors=errors)
    if source == "ceiling":
        places = listing([name or WHOLE_MODEL for name in dict.fromkeys(trial.reference.open_ties)])
        note = f"the candidate shows no decisions in {places}, so gradients are judged at the ceiling: "
        finding = replace(finding, note=note + f"a fault below {limit:.0e} in them passes end to end")
    yield from (finding, *plain)


def _outputs_left_out(trial: Trial) -> Iterator[Finding]:
    run, reference, kind = trial.run, trial.reference, f"{trial.stage} outputs"
    yield Finding.unchecked(kind, (*reference.opaque, *run.opaque), "they show no values")
    missing = (name for name in reference.others if name not in run.others and name not in run.outputs)
    yield Finding.unchecked(kind, missing, "they are no tensors, and the candidate does not return them")
    extra = [name for name in run.others if name not in reference.others]
    yield Finding.unchecked(kind, extra, "only the candidate returns them")
    paired = trial.paired(run, reference)
    yield from (Finding.unchecked(kind, [name], why) for name, why in paired.left_out.items())
    renamed = [f"{own} as {name}" for name, own in paired.own_names.items() if own != name]
    if renamed and len(reference.outputs) > 1:
        yield Finding(note=f"outputs with other names are read by their order and shapes: {listing(renamed)}")
