"""Each sample, token and channel of an output on its own scale, so that large values hide no small ones."""

import math
from collections import defaultdict
from collections.abc import Iterator

import torch

from zoo.validate.core import metrics
from zoo.validate.core.findings import Finding, Gap
from zoo.validate.core.runtime import Observation, Tensors
from zoo.validate.measure import deviations
from zoo.validate.measure.trial import Trial

_NAME = "outputs by part"


def check(trial: Trial) -> Iterator[Finding]:
    if metrics.worst(trial.errors["outputs"]) == math.inf:
        return  # The row of the whole outputs says why.
    if trial.case.meaning.rounding_error:
        yield Gap.whole(f"{trial.stage} {_NAME}", "a quantizer's corrections are fitted to the whole", applies=False)
        return
    if not (errors := _errors(trial, trial.run, trial.reference)):
        return
    least, most = trial.bounds(_NAME)
    lost: Tensors = {}  # Where large terms cancel, the arithmetic itself leaves a part no scale of its own.
    if max(float(part.max()) for part in errors.values()) > least and trial.baseline:
        lost = {name: honest > most / 10 for name, honest in _errors(trial, trial.baseline, trial.reference).items()}

    def measurable(found: Tensors) -> Tensors:
        return {name: part.masked_fill(lost[name], 0) if name in lost else part for name, part in found.items()}

    def distance(run: Observation, reference: Observation) -> dict[str, float]:
        sizes: dict[str, float] = defaultdict(float)  # by output
        for name, part in measurable(_errors(trial, run, reference)).items():
            sizes[name.rpartition(", ")[0]] = max(float(part.max()), sizes[name.rpartition(", ")[0]])
        return {label: sizes[name.rpartition(", ")[0]] for name, label in labels.items()}

    errors = measurable(errors)
    labels = {name: f"{name}, index {int(part.argmax())}" for name, part in errors.items()}
    worst = {labels[name]: float(part.max()) for name, part in errors.items()}
    yield trial.measured(_NAME, worst, evidence=trial.evidence_by(distance))


def _errors(trial: Trial, run: Observation, reference: Observation) -> Tensors:
    found, exact = deviations.outputs_that_count(run, reference, trial.paired(run, reference), trial.kept)
    errors: Tensors = {}
    smallest = torch.finfo(torch.float16 if trial.runtime.arithmetic == "fp16" else torch.float32).tiny
    for name, held in exact.items():
        if held.is_floating_point() and held.ndim > 1 and name in found and found[name].shape == held.shape:
            parts = metrics.part_errors(found[name], held, smallest)
            errors |= {f"{name}, axis {axis}": part for axis, part in parts.items()}
    return errors
