"""Is a tensor a fair rounding? The measure is what its encoding would lose on the reference's values."""

import math

import torch
from torch.nn import functional

from zoo.checkpoints.encodings.base import Encoding
from zoo.validate import metrics

_HALF_A_STEP = 0.51
_LEAST_STEP, _LEAST_ROW = 1e-4, 1e-3  # as shares of the tensor's largest value
_ROW_STEPS, _PEAK_STEPS = 0.87, 4.0  # The first is three times what plain rounding loses.
_FEW_BITS, _RUN, _CLIPPED, _FAINT_ROW = 7, 32, 0.6, 0.1
# For the whole, a row, a column and a run of a row: its error's root mean square in steps, or as a share of its own.
_FITTED = ((_ROW_STEPS, 0.0), (1.2, 0.0), (1.75, 0.35), (1.75, 0.75))
_LEAST_HALF_STEP = 2.5e-7  # ONNX's converters lift what is below 1e-7 to that.
_WORTH_A_WORD = 1e-4
_BEYOND_CHANCE = 6.0  # standard errors


def steps_of(encoding: Encoding, exact: torch.Tensor) -> torch.Tensor:
    finite = exact.nan_to_num(0, 0, 0).contiguous()
    steps = torch.as_tensor(encoding.steps(finite.numpy())).to(exact.dtype)
    if encoding.name == "float16":
        return steps.clamp(min=_LEAST_HALF_STEP)
    return steps.clamp(min=_LEAST_STEP * float(finite.abs().max())) if encoding.quantized else steps


def excess(values: torch.Tensor, exact: torch.Tensor, steps: torch.Tensor) -> float:
    """The worst error beyond half a step, relative to its own row's largest value."""
    if not (exact.is_floating_point() and values.is_floating_point()):
        return metrics.error(values, exact)
    difference = (values - exact).abs_().sub_(_HALF_A_STEP * steps).clamp_(min=0)
    sizes = exact.abs()
    if (masks := metrics.masks_in(exact)) is not None:  # A narrow type holds -1e9 as its lowest value, or as infinity.
        as_good = masks & (values.sign() == exact.sign()) & (values.abs() >= sizes.clamp(max=6e4))
        difference, sizes = difference.masked_fill_(as_good, 0), sizes.masked_fill_(masks, 0)
    if not metrics.is_finite(difference):
        return metrics.broken(
            "it holds NaN or infinity" + ("" if metrics.is_finite(exact) else ", or the reference does")
        )
    scales = _rows(sizes).amax(1).clamp(min=max(_LEAST_ROW * float(sizes.max()), 1e-30))
    if not sizes.any():
        scales = torch.ones_like(scales)
    errors = _rows(difference).amax(1) / scales
    worst, far = float(errors.max()), (errors > errors.max() / 100).nonzero().flatten()
    if worst < _WORTH_A_WORD or 2 * len(far) > len(errors):
        return worst
    return metrics.Explained(worst, f"most of it in {len(far)} of {len(errors)} rows, from row {int(far[0])}")


def is_within_steps(values: torch.Tensor, exact: torch.Tensor, steps: torch.Tensor) -> bool:
    moved = _rows((values - exact) / steps.clamp(min=1e-30))
    return bool(moved.abs().max() <= _PEAK_STEPS and _rms(moved).max() <= _ROW_STEPS)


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
        exact.ndim == 2
        and encoding.bits < _FEW_BITS
        and isinstance(block, tuple)
        and 1 < max(block) == math.prod(block)
    ):
        return False
    if block[-1] == 1:
        values, exact, steps = values.T, exact.T, steps.T
    # A row's errors add up, wherever they lie.
    steps = steps.maximum(steps.mean(1, keepdim=True)).clamp(min=_FAINT_ROW * float(steps.mean()) + 1e-30)
    moved, wanted = (values - exact) / steps, exact / steps
    whole = moved.reshape(1, -1)
    if _leans(whole, wanted.reshape(1, -1)) or _leans(whole, torch.ones_like(whole)) or _leans(moved, wanted, 1.0):
        return False
    runs = (functional.pad(side, (0, -side.shape[1] % _RUN)).reshape(-1, _RUN) for side in (moved, wanted))
    parts = [(whole, wanted.reshape(1, -1)), (moved, wanted), (moved.T, wanted.T), tuple(runs)]
    return bool(((values - exact).abs().amax(1) <= _CLIPPED * exact.abs().amax(1) + steps.amax(1)).all()) and all(
        (_rms(error) <= (share * _rms(own)).clamp(min=most)).all()
        for (error, own), (most, share) in zip(parts, _FITTED, strict=True)
    )


def _rms(rows: torch.Tensor) -> torch.Tensor:
    return rows.square().mean(1).sqrt()


def _leans(moved: torch.Tensor, along: torch.Tensor, allowed: float = _HALF_A_STEP) -> bool:
    energy = along.square().sum(1).clamp(min=1e-30)
    slope = (moved * along).sum(1) / energy
    scatter = (moved - slope[:, None] * along).square().mean(1).clamp(min=1 / 12)
    beyond_chance = slope.abs() > _BEYOND_CHANCE * (scatter / energy).sqrt()
    return bool((beyond_chance & (slope.abs() * along.abs().amax(1) > allowed)).any())


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.squeeze()
    return tensor.reshape(len(tensor) if tensor.ndim > 1 else 1, -1)
