"""Judges a model that is lossy on purpose: by its signal-to-noise ratio, and by the figures of its task."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch

from zoo.errors import BadInput
from zoo.models.batch import Batch, positions_of
from zoo.options import Floors
from zoo.progress import progress
from zoo.tasks.figures import Figure
from zoo.validate import metrics
from zoo.validate.outputs import Selection
from zoo.validate.policy import limits
from zoo.validate.runtimes.base import Runtime, Setup, Tensors

Outputs = Callable[[Batch], Tensors]
_MOST_VALUES = 1 << 22  # of an output that are widened at a time


@dataclass(frozen=True)
class Fidelity:
    tensor: str  # the output with the lowest ratio
    snr_db: float
    figures: list[Figure] = field(default_factory=list)
    outweighs_decibels: bool = False
    why_none: str | None = None  # an output is missing, or has another shape

    def floor_db(self, kind: str, asked: Floors) -> float:
        if asked.min_snr is not None:
            return asked.min_snr
        return limits.LEAST_SNR_DB if self.outweighs_decibels else limits.MIN_SNR_DB[kind]

    def judged_figures(self, kind: str, asked: Floors) -> list[Figure]:
        """Those that decide get their limits."""
        return [replace(figure, limit=limits.of_figure(figure.name, kind, asked)) for figure in self.figures]

    def unused_options(self) -> list[str]:
        used = {limits.FIGURES[figure.name].option for figure in self.figures if figure.name in limits.FIGURES}
        every = dict.fromkeys(bound.option for bound in limits.FIGURES.values())
        return [option for option in every if option not in used and not self.why_none]


def outputs_of(runtime: Runtime, weights: Tensors) -> Outputs:
    return lambda batch: runtime.run(Setup(batch, weights)).outputs


def measure(
    selection: Selection, candidate: Outputs, original: Outputs, pieces: Sequence[Batch], with_figures: bool = True
) -> Fidelity:
    """Of the outputs that count, without padding and masks. Each piece is dropped once it is measured."""
    energies: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
    parts: dict[str, list[torch.Tensor]] = defaultdict(list)
    with progress("measuring quality", len(pieces)) as advance:
        for piece in pieces:
            wanted = original(piece)
            paired = selection.paired(candidate(piece), wanted, piece)
            for name in paired.counted:
                value, exact = paired.found.get(name), paired.exact[name]
                if value is None or value.shape != exact.shape:
                    why = paired.why_missing.get(name) or getattr(metrics.error(value, exact), "reason", None)
                    return Fidelity(name, -math.inf, why_none=why)
                energies[name] += _signal_and_noise(name, value, exact, piece)
            if with_figures and paired.counted:
                sides = ({name: side[name] for name in paired.counted} for side in (paired.found, paired.exact))
                for name, values in selection.task.scores(next(sides), next(sides), piece).items():
                    parts[name].append(values)
            advance(1)
    if not energies:
        raise BadInput("the model returns no tensors, so there is nothing to measure")
    ratios = {name: _decibels(*energy.tolist()) for name, energy in energies.items()}
    worst, scores = min(ratios, key=ratios.__getitem__), {name: torch.cat(held) for name, held in parts.items()}
    figures = selection.task.figures(scores) if scores else []
    return Fidelity(worst, ratios[worst], figures, selection.task.outweighs_decibels(figures, scores))


def _signal_and_noise(name: str, value: torch.Tensor, exact: torch.Tensor, piece: Batch) -> torch.Tensor:
    value, exact = (torch.view_as_real(side) if side.is_complex() else side for side in (value, exact))
    if (kept := positions_of(name, exact, piece.kept)) is not None and exact.ndim > 2:
        value, exact = (side[kept.squeeze(-1).expand(exact.shape[:-1])] for side in (value, exact))
    if (masked := metrics.masks_in(exact)) is not None:
        value, exact = value[~masked], exact[~masked]
    blocks = zip(value.flatten().split(_MOST_VALUES), exact.flatten().split(_MOST_VALUES), strict=True)
    widened = ((found.double(), wanted.double()) for found, wanted in blocks)
    return torch.tensor([[b.square().sum(), (a - b).square().sum()] for a, b in widened], dtype=torch.float64).sum(0)


def _decibels(signal: float, noise: float) -> float:
    if not (math.isfinite(signal) and math.isfinite(noise)) or (noise and not signal):
        return -math.inf
    return 10 * math.log10(signal / noise) if noise else math.inf
