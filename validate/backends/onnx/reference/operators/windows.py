"""Convolutions and pools."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

Array = np.ndarray
Ints = Sequence[int]


class _Axis(NamedTuple):
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1


def _axes(
    sizes: Ints, kernel_shape: Ints, strides: Ints = (), dilations: Ints = (), pads: Ints = (), auto_pad: str = ""
) -> list[_Axis]:
    rank = len(sizes)
    pads = pads if pads and auto_pad != "VALID" else [0] * 2 * rank
    given = kernel_shape, strides or [1] * rank, dilations or [1] * rank, pads[:rank], pads[rank:]
    axes = [_Axis(*row) for row in zip(*given, strict=True)]
    if not auto_pad.startswith("SAME"):
        return axes
    totals = (
        max((size - 1) // one.stride * one.stride + one.span - size, 0) for size, one in zip(sizes, axes, strict=True)
    )
    return [_shared(one, total, auto_pad) for one, total in zip(axes, totals, strict=True)]


def _shared(axis: _Axis, total: int, auto_pad: str) -> _Axis:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return axis._replace(before=before, after=total - before)


def _padded(x: torch.Tensor, pairs: Sequence[tuple[int, int]]) -> torch.Tensor:
    """A negative size cuts."""
    return functional.pad(x, [size for pair in reversed(pairs) for size in pair])


def conv(x: Array, w: Array, b: Array | None = None, *, group: int = 1, kernel_shape: Ints = (), **how: Any) -> Array:
    axes = _axes(x.shape[2:], w.shape[2:], **how)
    if w.shape[1] == 1 and len(w) == group > 1:  # torch would go through the groups one by one.
        terms = zip(w.reshape(group, -1).T, _offsets(np.pad(x, _padding(axes)), axes), strict=True)
        y = sum(factor.reshape(-1, *[1] * len(axes)) * part for factor, part in terms)
        return _with_bias(np.asarray(y), b)
    run, settings = getattr(functional, f"conv{len(axes)}d"), ([a.stride for a in axes], 0, [a.dilation for a in axes])
    padded = _padded(torch.tensor(x), [(a.before, a.after) for a in axes])
    weights = torch.tensor(w)
    # A sample at a time: the patches of a whole batch are many times its size.
    return _with_bias(torch.cat([run(one, weights, None, *settings, group) for one in padded.split(1)]).numpy(), b)


def conv_transpose(
    x: Array,
    w: Array,
    b: Array | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    auto_pad: str = "",
    **how: Any,
) -> Array:
    axes = _axes(x.shape[2:], w.shape[2:], **how)
    run = getattr(functional, f"conv_transpose{len(axes)}d")
    y = run(torch.tensor(x), torch.tensor(w), None, [a.stride for a in axes], 0, 0, group, [a.dilation for a in axes])
    extra = output_padding or [0] * len(axes)
    if auto_pad.startswith("SAME") and not output_shape:
        output_shape = [size * one.stride for size, one in zip(x.shape[2:], axes, strict=True)]
    for at, size in enumerate(output_shape[-len(axes) :]):
        total = y.shape[2 + at] + extra[at] - size
        axes[at] = _shared(axes[at], total, auto_pad) if total > 0 else axes[at]._replace(before=0, after=total)
    return _with_bias(_padded(y, [(-a.before, more - a.after) for a, more in zip(axes, extra, strict=True)]).numpy(), b)


def _with_bias(y: Array, b: Array | None) -> Array:
    return y if b is None else y + b.reshape(-1, *[1] * (y.ndim - 2))


def _padding(axes: Sequence[_Axis]) -> list[tuple[int, int]]:
    return [(0, 0), (0, 0), *((one.before, one.after) for one in axes)]


def _offsets(padded: Array, axes: Sequence[_Axis]) -> Iterator[Array]:
    """For each place in the window, what every window has there."""
    for place in np.ndindex(*(one.kernel for one in axes)):
        starts = (at * one.dilation for at, one in zip(place, axes, strict=True))
        rows = zip(starts, padded.shape[2:], axes, strict=True)
        slices = [slice(start, start + size - one.span + 1, one.stride) for start, size, one in rows]
        yield padded[:, :, *slices]


def _windows(x: Array, fill: Any, beyond: Any, ceil_mode: int = 0, **how: Any) -> Iterator[Array]:
    """`beyond` is for a last window that reaches past the padding. None may start in the padding."""
    axes, more = _axes(x.shape[2:], **how), [(0, 0), (0, 0)]
    for size, one in zip(x.shape[2:], axes, strict=True):
        room = size + one.before + one.after - one.span
        steps = math.ceil(room / one.stride)
        more.append((0, steps * one.stride - room if ceil_mode and steps * one.stride < size + one.before else 0))
    return _offsets(np.pad(np.pad(x, _padding(axes), constant_values=fill), more, constant_values=beyond), axes)


def max_pool(x: Array, *, results: int, storage_order: int = 0, **how: Any) -> Array | tuple[Array, Array]:
    parts = _windows(x.astype(np.float64, copy=False), -np.inf, -np.inf, **how)
    y = next(parts).copy()
    if results == 1:
        for part in parts:
            np.maximum(y, part, out=y)
        return y.astype(x.dtype, copy=False)
    places = np.arange(math.prod(x.shape[2:])).reshape(x.shape[2:], order="F" if storage_order else "C")
    places = places + places.size * np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * places.ndim)
    where = _windows(places, -1, -1, **how)
    indices = next(where)
    for part, own in zip(parts, where, strict=True):
        y, indices = np.maximum(y, part), np.where(part > y, own, indices)
    return y.astype(x.dtype), indices


def average_pool(x: Array, *, count_include_pad: int = 0, **how: Any) -> Array:
    return np.asarray(
        sum(_windows(x, 0, 0, **how)) / sum(_windows(np.ones_like(x[:1, :1]), count_include_pad, 0, **how))
    )


def lp_pool(x: Array, *, p: float = 2, **how: Any) -> Array:
    return np.asarray(sum(_windows(np.abs(x) ** p, 0, 0, **how)) ** (1 / p))


def global_pool(reduce: Any, x: Array) -> Array:
    return np.asarray(reduce(x, tuple(range(2, x.ndim)), keepdims=True))
