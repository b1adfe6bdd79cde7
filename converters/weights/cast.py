"""Changes the floating-point type of weights, a block at a time."""

from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from zoo.checkpoints import arrays, floats
from zoo.checkpoints.checkpoint import Checkpoint, Packed, listing
from zoo.checkpoints.dtypes import is_float
from zoo.checkpoints.encodings.table import gathered
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput, warn

FEW_STEPS = 16  # Values that are typically fewer subnormal steps than this would keep under four bits.


class Underflow(BadInput):
    """A whole tensor is too small for the new type."""


def cast(checkpoint: Checkpoint, dtype: str, keep: Collection[str] = ()) -> Checkpoint:
    """Integers stay as they are. A tensor that the new type can't hold is an error when it is read."""
    checkpoint = gathered(checkpoint)
    kept = {checkpoint[name] for name in keep}
    if tiny := [name for name in tiny_biases(checkpoint, dtype) if checkpoint[name] not in kept]:
        checkpoint.warnings.append(f"kept the type of {listing(tiny)}: {dtype} would flush these biases to zero")
        warn(checkpoint.warnings[-1])
        kept |= {checkpoint[name] for name in tiny}
    names = {name for name, tensor in checkpoint.items() if tensor in kept}
    return dequantize(checkpoint).mapped(
        lambda name, tensor: tensor if name in names else cast_tensor(name, tensor, dtype)
    )


def cast_tensor(name: str, tensor: Tensor, dtype: str) -> Tensor:
    if not is_float(tensor.dtype) or tensor.dtype == dtype:
        return tensor
    most, normal, step, _ = floats.range_of(dtype)
    advice = f"Add --keep-float '{name}', or choose a wider --dtype"

    def stream() -> Iterator[bytes]:
        largest, squares, count, rounded = 0.0, 0.0, 0, False
        for _, wide in floats.runs(tensor):
            with np.errstate(all="ignore"):
                size = float(max(wide.max(), -wide.min()))
                if size <= most:
                    narrow = floats.narrowed(wide, dtype)
                else:  # also for NaN
                    narrow, finite = wide.astype(arrays.numpy_dtype(dtype)), np.isfinite(wide)
                    size = float(np.abs(wide[finite]).max(initial=0))
                    if (finite & ~np.isfinite(narrow)).any():
                        raise BadInput(f"{name} holds {size:.3g}, and {dtype} overflows past {most:.5g}. {advice}")
                if (largest := max(largest, size)) < normal and size:
                    steps = wide[np.isfinite(wide) & (wide != 0)].astype(np.float64) / step
                    squares, count = squares + float(np.square(steps).sum()), count + steps.size
                    rounded |= not np.array_equal(steps, np.rint(steps))
            yield narrow.tobytes()
        if rounded and largest < normal and squares < FEW_STEPS**2 * count:
            raise Underflow(
                f"{name} holds nothing larger than {largest:.3g}, and {dtype} underflows: its smallest step is "
                f"{step:.3g}, so the tensor would be flushed to zero or nearly. {advice}"
            )

    return Tensor(dtype, tensor.shape, stream)


def tiny_biases(checkpoint: Checkpoint, dtype: str) -> Iterator[str]:
    """A bias before a norm, or of attention's keys, has no effect, so honest training leaves it at nearly zero."""
    for name, tensor in checkpoint.items():
        if name.endswith("bias") and any(name[:-4] + leaf in checkpoint for leaf in ("weight", "kernel")):
            try:
                deque(cast_tensor(name, tensor, dtype).stream(), maxlen=0)
            except Underflow:
                yield name
            except BadInput:
                continue  # Writing it says what is wrong, unless it is spared.


def dequantize(checkpoint: Checkpoint) -> Checkpoint:
    """Floats under the weights' own names. torch can't pack floats, so its packed objects become plain tuples."""
    floats = gathered(checkpoint).mapped(lambda name, tensor: arrays.dequantized(tensor))
    return replace(floats, entries={key: _unpacked(entry) for key, entry in floats.entries.items()})


def _unpacked(entry: Any) -> Any:
    if isinstance(entry, Packed):
        return _unpacked(entry.state)
    return type(entry)(map(_unpacked, entry)) if isinstance(entry, tuple | list) else entry
