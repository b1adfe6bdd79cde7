"""Is a tensor a fair rounding? The measure is what its encoding would lose on the reference's values."""

import math

import torch
from torch.nn import functional

from zoo.checkpoints.tensor import Encoding
from zoo.validate.core import metrics
from zoo.validate.core.stored import Weight
from zoo.validate.policy.allowances import (
    BEYOND_CHANCE,
    CLIPPED,
    FAINT_ROW,
    FEW_BITS,
    FITTED,
    HALF_A_STEP,
    LEAST_HALF_STEP,
    LEAST_ROW,
    LEAST_STEP,
    PEAK_STEPS,
    ROW_STEPS,
)

SLICE_ROWS = 256  # A slice of a large table has a multiple of this many, so that it cuts no block of scales.
_RUN = 32
_WORTH_A_WORD = 1e-4


def is_by_row(encoding: Encoding) -> bool:
    """Whether a matrix's steps are the same when its rows are taken SLICE_ROWS at a time."""
    if (block := getattr(encoding, "block", None)) is None:
        return not encoding.quantized or getattr(encoding, "axis", None) == 0
    of_scales = getattr(encoding, "of_scales", None)
    is_local = isinstance(block, tuple) and SLICE_ROWS % (1, *block)[-2] == 0
    return is_local and (of_scales is None or is_by_row(of_scales))


def steps_of(encoding: Encoding, exact: torch.Tensor, largest: float = 0.0) -> torch.Tensor:
    finite = exact.nan_to_num(0, 0, 0).contiguous()
    steps = torch.as_tensor(encoding.steps(finite.numpy())).to(exact.dtype)
    if encoding.name == "float16":
        return steps.clamp(min=LEAST_HALF_STEP)
    return steps.clamp(min=LEAST_STEP * (largest or float(finite.abs().max()))) if encoding.quantized else steps


def to_nearest(encoding: Encoding, exact: torch.Tensor) -> torch.Tensor:
    steps = steps_of(encoding, exact)
    return (exact / steps).round_().mul_(steps).nan_to_num_(0)


def relative_loss(weight: Weight) -> float:
    """What rounding to its encoding costs such values."""
    steps = steps_of(weight.encoding, weight.values).expand(weight.values.shape)
    return metrics.rms(steps) / math.sqrt(12) / (metrics.rms(weight.values) or math.inf)


def nudged(weight: Weight, at_random: bool) -> torch.Tensor:
    """Half a step further from zero, or else to a side that follows from the value, as a rounding's does."""
    values, steps = weight.values, steps_of(weight.encoding, weight.values)
    sides = 1 - 2 * ((values / steps).round() % 2) if at_random else 1
    return (values + values.sign() * sides * steps.minimum(values.abs()) / 2).where(values.isfinite(), values)


def is_neutral(values: torch.Tensor) -> bool:
    return not values.any() or bool((values == 1).all())


def excess(
    values: torch.Tensor, exact: torch.Tensor, steps: torch.Tensor, largest: float = 0.0, first: int = 0
) -> float:
    """The worst error beyond half a step, relative to its own row's largest value."""
    if not (exact.is_floating_point() and values.is_floating_point()):
        return metrics.error(values, exact)
    difference = (values - exact).abs_().sub_(HALF_A_STEP * steps).clamp_(min=0)
    sizes = exact.abs()
    if (masks := metrics.masks_in(exact)) is not None:  # A narrow type holds -1e9 as its lowest value, or as infinity.
        as_good = masks & (values.sign() == exact.sign()) & (values.abs() >= sizes.clamp(max=6e4))
        difference, sizes = difference.masked_fill_(as_good, 0), sizes.masked_fill_(masks, 0)
    if not metrics.is_finite(difference):
        return metrics.broken(
            "it holds NaN or infinity" + ("" if metrics.is_finite(exact) else ", or the reference does")
        )
    scales = _rows(sizes).amax(1).clamp(min=max(LEAST_ROW * (largest or float(sizes.max())), 1e-30))
    if not (largest or sizes.any()):
        scales = torch.ones_like(scales)
    errors = _rows(difference).amax(1) / scales
    worst, far = float(errors.max()), (errors > errors.max() / 100).nonzero().flatten()
    if worst < _WORTH_A_WORD or 2 * len(far) > len(errors):
        return worst
    return metrics.Explained(worst, f"most of it in {len(far)} of {len(errors)} rows, from row {first + int(far[0])}")


def is_within_steps(values: torch.Tensor, exact: torch.Tensor, steps: torch.Tensor) -> bool:
    moved = _rows((values - exact) / steps.clamp(min=1e-30))
    return bool(moved.abs().max() <= PEAK_STEPS and _rms(moved).max() <= ROW_STEPS)


def is_compensated(values: torch.Tensor, exact: torch.Tensor, steps: torch.Tensor) -> bool:
    """A quantizer that makes up for its errors moves values by a few steps, and to neither side on the whole."""
    if not is_within_steps(values, exact, steps):
        return False
    moved, wanted = (_rows(side / steps.clamp(min=1e-30)) for side in (values - exact, exact))
    whole = moved.reshape(1, -1)
    # One row may well move as one: a layer norm's output sums to a constant, so that costs the quantizer nothing.
    trends = [(whole, wanted.reshape(1, -1)), (whole, torch.ones_like(whole)), (moved, wanted)]
    return not any(_leans(*trend) for trend in trends + [(moved.T, wanted.T)] * (exact.ndim == 2))


def is_fitted(values: torch.Tensor, exact: torch.Tensor, steps: torch.Tensor, encoding: Encoding) -> bool:
    """With few bits, quantizers choose each block's scale for the inputs that matter, and clip the others' weights.

    So single values and faint blocks may be far off. No row, column or block may have lost its own values.
    """
    block = getattr(encoding, "block", None)
    if not (
        exact.ndim == 2 and encoding.bits < FEW_BITS and isinstance(block, tuple) and 1 < max(block) == math.prod(block)
    ):
        return False
    if block[-1] == 1:
        values, exact, steps = values.T, exact.T, steps.T
    # A row's errors add up, wherever they lie.
    steps = steps.maximum(steps.mean(1, keepdim=True)).clamp(min=FAINT_ROW * float(steps.mean()) + 1e-30)
    moved, wanted = (values - exact) / steps, exact / steps
    whole = moved.reshape(1, -1)
    if _leans(whole, wanted.reshape(1, -1)) or _leans(whole, torch.ones_like(whole)) or _leans(moved, wanted, 1.0):
        return False
    runs = (functional.pad(side, (0, -side.shape[1] % _RUN)).reshape(-1, _RUN) for side in (moved, wanted))
    parts = [(whole, wanted.reshape(1, -1)), (moved, wanted), (moved.T, wanted.T), tuple(runs)]
    return bool(((values - exact).abs().amax(1) <= CLIPPED * exact.abs().amax(1) + steps.amax(1)).all()) and all(
        (_rms(error) <= (share * _rms(own)).clamp(min=most)).all()
        for (error, own), (most, share) in zip(parts, FITTED, strict=True)
    )


def _rms(rows: torch.Tensor) -> torch.Tensor:
    return rows.square().mean(1).sqrt()


def _leans(moved: torch.Tensor, along: torch.Tensor, allowed: float = HALF_A_STEP) -> bool:
    energy = along.square().sum(1).clamp(min=1e-30)
    slope = (moved * along).sum(1) / energy
    scatter = (moved - slope[:, None] * along).square().mean(1).clamp(min=1 / 12)
    beyond_chance = slope.abs() > BEYOND_CHANCE * (scatter / energy).sqrt()
    return bool((beyond_chance & (slope.abs() * along.abs().amax(1) > allowed)).any())


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.squeeze()
    return tensor.reshape(len(tensor) if tensor.ndim > 1 else 1, -1)
