"""Is a tensor an exact rounding of other values than the model's, as a base's is for its fine-tune?

Whatever its grid and its scales, a plain rounding keeps the order of the values that share a scale. A quantizer that
compensates does not, and then has to gain something by that.
"""

import math
import re
from collections.abc import Sequence

import torch

from zoo.validate.core.findings import Evidence
from zoo.validate.policy.allowances import LEAST_GAIN_DB, NEAREST_TIMES
from zoo.validate.weights import rounding
from zoo.validate.weights.assignment import Match
from zoo.validate.weights.effects import Effects
from zoo.validate.weights.moved import restored

_BY_CODEBOOK = re.compile("IQ[123]")  # They round several values as one.
_SAME = 1e-5  # of the largest value: how far apart two ways to compute a weight may be
_VALUES_TO_LOOK_AT = 1 << 18


def of_other_values(matches: Sequence[Match], effects: Effects) -> list[Match]:
    doubted = [match for match in matches if match.fair and _looks_so(match)]
    if any(match.evidence is Evidence.CORRECTED for match in matches):
        doubted = [match for match in doubted if not _has_calibrated_scales(match)]
    if not doubted:
        return []
    as_stored = effects.of(restored([(match, match.weight.values) for match in doubted]))
    return doubted if as_stored < effects.of(restored((one, _in_order(one)) for one in doubted)) + LEAST_GAIN_DB else []


def _looks_so(match: Match) -> bool:
    weight = match.weight
    if not (weight.encoding.quantized and weight.is_matrix) or _BY_CODEBOOK.match(weight.encoding.name):
        return False
    exact = match.form.exact.float()
    if exact.shape != weight.values.shape or (runs := _runs(match, exact)) is None:
        return False
    every = -(-runs.numel() // _VALUES_TO_LOOK_AT)
    wanted, order = runs[::every].sort(1)
    found = _runs(match, weight.values)[::every].gather(1, order)  # type: ignore[index]
    largest = wanted.abs().amax(1)
    is_swapped = ((found.diff() < 0) & (wanted.diff() > _SAME * largest[:, None])).any(1)
    has_the_models_scale = (found.abs().amax(1) - largest).abs() <= _SAME * largest
    if not is_swapped.any() or has_the_models_scale[is_swapped].float().mean() > 0.5:
        return False
    # Past this, the outputs show whether it is compensation: see the allowance `compensated rounding`.
    usual = rounding.to_nearest(weight.encoding, exact) - exact
    return bool((weight.values - exact).norm() < NEAREST_TIMES * usual.norm())


def _has_calibrated_scales(match: Match) -> bool:
    """A plain rounding takes each channel out to the same last code, or over the same span of codes."""
    if getattr(match.weight.encoding, "axis", None) is None or (runs := _runs(match, match.weight.values)) is None:
        return False
    ordered = runs[: -(-_VALUES_TO_LOOK_AT // runs.shape[1])].sort(1)[0]
    gaps = ordered.diff()
    step = gaps.masked_fill(gaps <= 0, math.inf).amin(1)
    reaches = ((size / step).round() for size in (ordered.abs().amax(1), ordered[:, -1] - ordered[:, 0]))
    return all(((codes - codes.median()).abs() > 1).float().mean() > 0.25 for codes in reaches)


def _runs(match: Match, values: torch.Tensor) -> torch.Tensor | None:
    """Rows of values that share a scale."""
    axis, length = _sharing(match)
    fits = length > 1 and (values.numel() if axis is None else values.shape[axis]) % length == 0
    return (values if axis is None else values.movedim(axis, -1)).reshape(-1, length) if fits else None


def _sharing(match: Match) -> tuple[int | None, int]:
    """The axis along which the most values share a scale, and how many do. With None they run through the axes."""
    encoding, shape = match.weight.encoding, tuple(match.weight.values.shape)
    block = getattr(encoding, "block", shape)
    if (axis := getattr(encoding, "axis", None)) is not None:  # Each index of that axis has a scale.
        block = tuple(1 if at == axis % len(shape) else size for at, size in enumerate(shape))
    if isinstance(block, int):
        return None, block
    block = tuple(map(min, (1,) * (len(shape) - len(block)) + block, shape))
    if block[1:] == shape[1:]:
        return None, math.prod(shape[1:])
    axis = max(range(len(shape)), key=block.__getitem__)
    return axis, math.gcd(block[axis], shape[axis])


def _in_order(match: Match) -> torch.Tensor:
    """The same stored values, swapped back."""
    values, axis = match.weight.values, _sharing(match)[0]
    found, wanted = (_runs(match, side) for side in (values, match.form.exact))
    assert found is not None and wanted is not None
    ordered = torch.empty_like(found).scatter_(1, wanted.argsort(1), found.sort(1)[0])
    return (
        ordered.view(values.shape) if axis is None else ordered.view(values.movedim(axis, -1).shape).movedim(-1, axis)
    )
