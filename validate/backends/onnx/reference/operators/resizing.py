"""Resize and its kin, an axis at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

Array = np.ndarray
_TIE = 1e-6  # Places that are whole or half in exact arithmetic come out a little to either side.
_NEAREST: dict[str, Any] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5 - _TIE),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


def resize(x: Array, *given: Any, opset: int, **how: Any) -> Array:
    return upsample(x, *given, **how) if opset < 11 else _resize(x, *given, **how)


def upsample(x: Array, given: Array | None = None, *, mode: str = "nearest", scales: Sequence[float] = ()) -> Array:
    factors = np.array(scales) if given is None else given
    if mode == "nearest" and (factors < 1).any():
        raise NotImplementedError("before opset 11, runtimes choose the nearest in their own ways when they shrink")
    return _resize(x, None, factors, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


def _resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
    extrapolation_value: float = 0.0,
    **filtering: Any,
) -> Array:
    axes = [axis % x.ndim for axis in axes or range(x.ndim)]
    old = np.array([x.shape[axis] for axis in axes], np.float32)  # Sizes and nearest places are float32's to decide.
    if sizes is not None and sizes.size:
        scales = sizes.astype(np.float32) / old
        if keep_aspect_ratio_policy != "stretch":
            scales = np.full_like(scales, scales.min() if keep_aspect_ratio_policy == "not_larger" else scales.max())
            sizes = np.floor(scales * old + 0.5).astype(np.int64)
    else:
        assert scales is not None
        sizes = (old * scales.astype(np.float32)).astype(np.int64)
    y, outside = x if mode == "nearest" else x.astype(np.float64), np.array(False)
    for at, axis in enumerate(axes):
        crops = coordinate_transformation_mode == "tf_crop_and_resize"
        if scales[at] == 1 and not crops:
            continue
        size, shape = x.shape[axis], [-1] + [1] * (x.ndim - axis - 1)
        kind = np.float32 if mode == "nearest" else np.float64
        ends = roi[at :: len(axes)].astype(kind) if crops and roi is not None else (0, 1)
        places = _places(coordinate_transformation_mode, size, int(sizes[at]), kind(scales[at]), *ends)
        outside = outside | (crops & ((places < 0) | (places > size - 1))).reshape(shape)
        if mode == "nearest":
            y = y.take(_NEAREST[nearest_mode](places.astype(np.float64)).astype(int).clip(0, size - 1), axis)
        else:
            taps = zip(*_taps(places, size, float(scales[at]), mode, **filtering), strict=True)
            y = np.asarray(sum(y.take(indices, axis) * weights.reshape(shape) for indices, weights in taps))
    y = np.where(outside, extrapolation_value, y) if outside.any() else y
    return y.astype(x.dtype)


def _places(mode: str, old: int, new: int, scale: Any, start: Any, end: Any) -> Array:
    at = np.arange(new, dtype=scale.dtype)
    if mode == "asymmetric":
        return np.asarray(at / scale)
    if mode == "align_corners":
        return at * (old - 1) / max(new - 1, 1)
    if mode == "tf_crop_and_resize":
        return np.asarray((start + at * (end - start) / (new - 1) if new > 1 else at + (start + end) / 2) * (old - 1))
    offsets = {"half_pixel": -0.5, "pytorch_half_pixel": -0.5, "tf_half_pixel_for_nn": 0.0}
    offsets["half_pixel_symmetric"] = old / 2 * (1 - new / (scale * old)) - 0.5
    return at if mode == "pytorch_half_pixel" and new == 1 else np.asarray((at + 0.5) / scale + offsets[mode])


def _taps(
    places: Array,
    size: int,
    scale: float,
    mode: str,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    antialias: int = 0,
) -> tuple[Array, Array]:
    """The neighbours of each place, and their weights."""
    narrowing, a = min(scale, 1) if antialias else 1, cubic_coeff_a
    reach = int(np.ceil((2 if mode == "cubic" else 1) / narrowing))
    indices = np.floor(places).astype(int) + np.arange(1 - reach, reach + 1)[:, None]
    d = np.abs(indices - places) * narrowing
    if mode == "cubic":
        weights = np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4) * (d < 2))
    else:
        weights = np.maximum(1 - d, 0)
    if exclude_outside:
        weights = weights * ((indices >= 0) & (indices < size))
    return indices.clip(0, size - 1), weights / weights.sum(0)


def grid_sample(
    x: Array, grid: Array, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Array:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return functional.grid_sample(torch.tensor(x), torch.tensor(grid), mode, padding_mode, bool(align_corners)).numpy()
