"""Does the candidate have what sets the model apart from its base?"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import torch

from zoo.models.batch import Batch
from zoo.progress import progress
from zoo.tasks.figures import Figure
from zoo.validate.core.findings import Finding, FineTune
from zoo.validate.core.runtime import RunFailed, Setup, widened
from zoo.validate.measure import shares
from zoo.validate.measure.case import Base, Case

_FAINT = 0.02  # of a layer's mean part in the change


def check(case: Case) -> Iterator[Finding]:
    if case.base is None:
        return
    with progress("looking for the fine-tune"):
        layers, predictions = _by_layer(case, case.base), None
        with suppress(RunFailed):  # Its trial reports that.
            predictions = _in_predictions(case, case.base) if "inference" in case.plan.stages else None
    whole = shares.of_scores(shares.IN_WEIGHTS, *sum(layers.values(), np.zeros(3)).tolist())
    least = _FAINT * sum(one[0] for one in layers.values()) / max(len(layers), 1)
    parts = {name: shares.of_scores(name, *one.tolist()) for name, one in layers.items() if one[0] > least}
    yield FineTune(whole, {name: one for name, one in parts.items() if one}, predictions, case.base.has_to_show)


def _by_layer(case: Case, base: Base) -> dict[str, np.ndarray]:
    found: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))
    for name in (name for name in base.weights if name in case.meaning.held):
        sides = [widened(side[name]) for side in (case.meaning.held, case.reference.weights, base.weights)]
        sides = [side.reshape(-1, side.shape[-1] if side.ndim > 1 else 1) for side in sides]
        # A quantizer's errors go together along rows, and a refit's along columns too.
        ways = [sides, *[[side.T for side in sides]] * (sides[0].shape[1] > 1)]
        found[case.reference.owner_of(name)] += max(
            (shares.scores(shares.sums(*way)) for way in ways), key=lambda one: one[2]
        )
    return found


def _in_predictions(case: Case, base: Base) -> Figure | None:
    candidate, reference, rows = case.candidate, case.reference, []
    for piece in case.samples.pieces if case.samples else [case.batch]:
        exact = reference.original.run(Setup(piece, reference.weights)).outputs
        others = (
            candidate.runtime.run(Setup(piece, candidate.weights)),
            reference.original.run(Setup(piece, reference.weights | base.weights)),
        )
        found, before = (case.selection.paired(run.outputs, exact, piece) for run in others)
        for name in (name for name in found.counted[:1] if name in found.found):
            sides = found.found[name], found.exact[name], before.found[name]
            if sides[0].shape == sides[1].shape and sides[1].is_floating_point() and sides[1].ndim:
                rows.append(_sums(name, [side.float() for side in sides], piece))
    return shares.share(shares.IN_PREDICTIONS, torch.cat(rows)) if rows else None


def _sums(name: str, sides: list[torch.Tensor], piece: Batch) -> torch.Tensor:
    has_tokens = sides[0].ndim == 3 and name == "logits"
    if piece.kept is not None and sides[0].ndim == 3 and sides[0].shape[:2] == piece.kept.shape:
        sides = [side[piece.kept] if has_tokens else side * piece.kept[..., None] for side in sides]
    return shares.of_logits(*(side.flatten(0, -2) for side in sides)) if has_tokens else shares.sums(*sides)
