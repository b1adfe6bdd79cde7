"""Each sample, token and channel of an output on its own scale, so that large values hide no small ones."""

from collections.abc import Iterator

import torch

from zoo.validate import deviations, metrics
from zoo.validate.checks.end_to_end import why_undecidable
from zoo.validate.ledger import Finding
from zoo.validate.policy import limits
from zoo.validate.runtimes.base import Observation, Tensors
from zoo.validate.trial import Trial


def check(trial: Trial) -> Iterator[Finding]:
    whole = metrics.worst(trial.errors["outputs"])
    is_loose = trial.case.meaning.slack > trial.limits.values[0]
    if is_loose or whole == float("inf") or why_undecidable(trial, "outputs", whole):
        return  # The row of the whole outputs says why.
    if not (errors := _errors(trial, trial.run)):
        return
    floor, ceiling = trial.limits.parts
    limit = floor
    if max(float(part.max()) for part in errors.values()) > floor and trial.yardstick:
        # A part in which the arithmetic itself is lost, as where large terms cancel, has no scale of its own.
        for name, honest in (pair for pair in _errors(trial, trial.yardstick).items() if pair[0] in errors):
            measurable = limits.MARGIN * honest <= ceiling
            errors[name] = errors[name].where(measurable, 0)
            limit = max(limit, limits.MARGIN * float(honest.where(measurable, 0).max()))
    worst = {f"{name}, index {int(part.argmax())}": float(part.max()) for name, part in errors.items()}
    if limit < max(worst.values()) <= ceiling and not trial.is_coarse:
        limit = max(limit, min(limits.MARGIN * trial.lost_in_long_sums.get("outputs", 0.0), ceiling))
    yield Finding.measured(trial.stage, "outputs by part", worst, limit, source="derived")


def _errors(trial: Trial, run: Observation) -> Tensors:
    found, exact = deviations.outputs_that_count(run, trial.reference, trial.paired(run, trial.reference), trial.kept)
    errors: dict[str, torch.Tensor] = {}
    for name, held in exact.items():
        if held.is_floating_point() and held.ndim > 1 and name in found and found[name].shape == held.shape:
            errors |= {f"{name}, axis {axis}": part for axis, part in metrics.part_errors(found[name], held).items()}
    return errors
