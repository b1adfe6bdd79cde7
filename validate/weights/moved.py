"""A tensor that is further off than its encoding explains is a fault, unless other tensors make up for it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from zoo.validate.core.findings import Evidence
from zoo.validate.core.forms import as_it_is, solved
from zoo.validate.core.metrics import Explained
from zoo.validate.core.origins import Origin, Survey
from zoo.validate.core.runtime import Tensors
from zoo.validate.core.stored import Weight
from zoo.validate.policy import limits
from zoo.validate.policy.allowances import MOST_ROWS, ROW_STEPS, SOME_ROWS
from zoo.validate.weights import rescaling, rounding
from zoo.validate.weights.assignment import Match, measure
from zoo.validate.weights.effects import Effects

_ONE_SIDED = "a channel is rescaled, and its neighbour's is not"
_OF_A_FIT = 100  # times a tensor's limit: a map that was applied in float32 is no more exact


@dataclass(frozen=True)
class Moved:
    match: Match  # with what explains it, if anything does
    unscaled: torch.Tensor | None  # the values at the reference's scale


def explain(matches: Sequence[Match], unpaired: Sequence[Weight], effects: Effects) -> dict[Match, Moved]:
    differing = [match for match in matches if not match.fair and match.weight.values.is_floating_point()]
    fits = {match: fit for match in differing if (fit := _rescaled(match, effects.survey()))}
    loose = [rescaling.logarithms(w.values) for w in unpaired if not w.is_matrix and (w.values > 0).all()]
    found: dict[Match, Moved] = {}
    reached: Tensors = {}
    is_faulty = False  # Then the verdict is in, and each further try would cost a run.

    def is_reached(match: Match) -> torch.Tensor:
        if not reached:
            reached.update({"": torch.zeros(())} | effects.reached({one.name for one in differing}))
        return _laid_out(match, reached)

    for match in sorted(differing, key=lambda match: match.form.origin.matrix is not None):
        unscaled, varying = fits.get(match, (None, ()))
        others = [*loose, *(logs for other, (_, vectors) in fits.items() if other is not match for logs in vectors)]
        follows = any(other.name == match.form.origin.matrix for other in found)
        left = [rescaling.left_over(logs, others) for logs in varying]
        error = max(filter(None, left), default=0.0)
        if (follows or match.weight.is_accumulator) and is_reached(match).any():
            found[match] = Moved(replace(match, evidence=Evidence.CORRECTED), match.form.exact)
        elif left and None not in left and not error:
            found[match] = Moved(replace(match, evidence=Evidence.RESCALED), unscaled)
        elif error and match.weight.is_matrix:
            found[match] = Moved(replace(match, error=Explained(error, _ONE_SIDED)), unscaled)
        elif is_faulty or not effects.matter(restored([(match, match.weight.values)])):
            is_faulty = True
        elif why := _why_unexplained(match, is_reached(match)):
            found[match] = Moved(replace(match, error=Explained(match.error, why)), unscaled)
        else:
            found[match] = Moved(replace(match, evidence=Evidence.MADE_UP_FOR), unscaled)
    return found


def restored(pairs: Iterable[tuple[Match, torch.Tensor]]) -> Tensors:
    """The reference's tensors, as they would be with these values."""
    by_origin: dict[Origin, torch.Tensor] = {}
    for match, values in pairs:
        match.form.restore(values, by_origin)
    return solved(by_origin)


def _rescaled(match: Match, survey: Survey) -> tuple[torch.Tensor, tuple[rescaling.Logs, ...]] | None:
    weight, exact = match.weight, match.form.exact
    if not (weight.values.isfinite().all() and exact.is_floating_point() and exact.isfinite().all()):
        return None
    steps = rounding.steps_of(weight.encoding, weight.values)
    groups = survey.groups.get(match.name, 1) if match.form.parts[0].arrange is as_it_is else 1
    factors = rescaling.fit(weight.values, exact, steps if weight.encoding.quantized else steps.max(), groups)
    if factors is None or not measure(weight, match.form, (exact * factors.whole).to(exact.dtype), fitted=True).fair:
        return None
    return (weight.values / factors.whole).to(exact.dtype), factors.varying


def _laid_out(match: Match, reached: Tensors) -> torch.Tensor:
    """Which elements of the candidate's tensor the batch reaches."""

    def of(part_origin: Origin) -> Origin:
        own, shape = reached.get(part_origin.name, torch.tensor(False)), part_origin.values.shape
        return replace(part_origin, values=own if own.shape == shape else own.any().expand(shape))

    return replace(match.form, parts=tuple(replace(part, origin=of(part.origin)) for part in match.form.parts)).exact


def _why_unexplained(match: Match, reached: torch.Tensor) -> str | None:
    """The outputs vouch for the rows and columns that the batch reaches. The others must have moved as those did."""
    steps = rounding.steps_of(match.weight.encoding, match.weight.values).expand(reached.shape)
    sides = [side.double().squeeze() for side in (match.weight.values, match.form.exact, steps, reached)]
    for axis in range(min(sides[0].ndim, 2)):
        values, exact, steps, seen = (side.movedim(axis, 0).reshape(side.shape[axis], -1) for side in sides)
        if (seen := seen.any(1)).all():
            continue
        allowed = ROW_STEPS * steps.norm(dim=1) + _OF_A_FIT * limits.of("tensors").least * values.norm(dim=1)
        factor = ((values * exact).sum(1) / exact.square().sum(1))[seen].nanmedian()
        fitting = (values - factor * exact).norm(dim=1) <= allowed
        if fitting.double().mean() < SOME_ROWS:
            if seen.double().mean() >= MOST_ROWS:
                continue  # Units were reordered, say, and the few that are silent on this batch went with the rest.
            given = torch.cat([exact, torch.ones_like(exact[:, :1])], 1)
            fitting = (values - given @ torch.linalg.lstsq(given, values).solution).norm(dim=1) <= allowed
        if len(odd := (~fitting & ~seen).nonzero()):
            what = ("rows", "columns")[axis]
            return (
                f"{len(odd)} {what} that the batch does not reach, from {int(odd[0])}, did not move as the others did"
            )
    return None
