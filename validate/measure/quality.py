"""What a model that is lossy on purpose has lost: its signal-to-noise ratio, and the figures of its task."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch

from zoo.errors import BadInput
from zoo.models.batch import Batch, positions_of
from zoo.progress import progress
from zoo.tasks.base import Task
from zoo.tasks.figures import MARGIN, decibels
from zoo.validate.core import metrics
from zoo.validate.core.findings import Loss
from zoo.validate.core.outputs import Selection
from zoo.validate.core.runtime import Runtime, Setup, Tensors

Outputs = Callable[[Batch], Tensors]
_DECISIONS = (torch.bool, torch.int32, torch.int64)  # The scores behind them have a ratio, and they have none.


class Misfit(Exception):
    """An output is missing, or has another shape."""


def outputs_of(runtime: Runtime, weights: Tensors) -> Outputs:
    return lambda batch: runtime.run(Setup(batch, weights)).outputs


def measure(
    selection: Selection, candidate: Outputs, original: Outputs, pieces: Sequence[Batch], rounding: str = ""
) -> Loss:
    """Of the outputs that count, without padding and masks. With no `rounding`, the task's figures are left out."""
    energies: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
    parts: dict[str, list[torch.Tensor]] = defaultdict(list)
    with progress("measuring quality", len(pieces)) as advance:
        for piece in pieces:
            wanted = original(piece)
            paired = selection.paired(candidate(piece), wanted, piece)
            has_floats = any(paired.exact[name].is_floating_point() for name in paired.counted)
            for name in paired.counted:
                value, exact = paired.found.get(name), paired.exact[name]
                if value is None or value.shape != exact.shape:
                    why = paired.why_missing.get(name) or getattr(metrics.error(value, exact), "reason", None)
                    raise Misfit(f"{name}: {why}")
                if exact.dtype not in _DECISIONS or not has_floats:
                    energies[name] += _signal_and_noise(name, value, exact, piece)
            if rounding and paired.counted:
                sides = ({name: side[name] for name in paired.counted} for side in (paired.found, paired.exact))
                for name, values in selection.task.scores(next(sides), next(sides), piece).items():
                    parts[name].append(values)
            advance(1)
    if not energies:
        raise BadInput("the model returns no tensors, so there is nothing to measure")
    ratios = {name: decibels(*energy.tolist()) for name, energy in energies.items()}
    worst, scores = min(ratios, key=ratios.__getitem__), {name: torch.cat(held) for name, held in parts.items()}
    margins = scores.pop(MARGIN, torch.zeros(0)).tolist()
    figures = selection.task.figures(scores) if scores else []
    return Loss(rounding, worst, ratios[worst], figures, selection.task.outweighs_decibels(figures, scores), margins)


def snr_db(task: Task, found: Tensors, exact: Tensors, batch: Batch) -> float:
    """Of the worst of any outputs."""
    try:
        return measure(Selection(Task(task.model)), lambda _: found, lambda _: exact, [batch]).snr_db
    except Misfit:
        return -math.inf


def _signal_and_noise(name: str, value: torch.Tensor, exact: torch.Tensor, piece: Batch) -> torch.Tensor:
    value, exact = (torch.view_as_real(side) if side.is_complex() else side for side in (value, exact))
    if (kept := positions_of(name, exact, piece.kept)) is not None and exact.ndim > 2:
        value, exact = (side[kept.squeeze(-1).expand(exact.shape[:-1])] for side in (value, exact))
    if (masked := metrics.masks_in(exact)) is not None:
        value, exact = value[~masked], exact[~masked]
    blocks = zip(value.flatten().split(metrics.BLOCK), exact.flatten().split(metrics.BLOCK), strict=True)
    widened = ((found.double(), wanted.double()) for found, wanted in blocks)
    return torch.tensor([[b.dot(b), (noise := a - b).dot(noise)] for a, b in widened], dtype=torch.float64).sum(0)
