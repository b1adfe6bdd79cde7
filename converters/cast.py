"""Changes the floating-point type of weights, a block at a time."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from zoo.checkpoints import arrays
from zoo.checkpoints.checkpoint import Checkpoint, Packed
from zoo.checkpoints.dtypes import is_float
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput


def cast(checkpoint: Checkpoint, dtype: str, keep: Collection[str] = ()) -> Checkpoint:
    """Integers stay as they are. A value that the new type can't hold is an error when it is read."""
    kept = {checkpoint[name] for name in keep}
    names = {name for name, tensor in checkpoint.items() if tensor in kept}
    return dequantize(checkpoint).mapped(
        lambda name, tensor: tensor if name in names else cast_tensor(name, tensor, dtype)
    )


def cast_tensor(name: str, tensor: Tensor, dtype: str) -> Tensor:
    if not is_float(tensor.dtype) or tensor.dtype == dtype:
        return tensor
    target = arrays.numpy_dtype(dtype)

    def convert(start: int, block: np.ndarray) -> np.ndarray:
        wide = block if block.dtype == np.float64 else block.astype(np.float32, copy=False)
        narrow = wide.astype(target)
        if not np.isfinite(narrow).all() and (lost := np.isfinite(wide) & ~np.isfinite(narrow)).any():
            raise BadInput(
                f"{name} holds {np.abs(wide[lost]).max():.3g}, and {dtype} overflows past "
                f"{float(ml_dtypes.finfo(target).max):.5g}. Add --keep-float '{name}', or choose a wider --dtype"
            )
        return narrow

    return arrays.mapped(tensor, dtype, convert)


def dequantize(checkpoint: Checkpoint) -> Checkpoint:
    """Floats under the same names. torch can't pack floats, so its packed objects become plain tuples."""
    floats = checkpoint.mapped(lambda name, tensor: arrays.dequantized(tensor))
    return replace(floats, entries={key: _unpacked(entry) for key, entry in floats.entries.items()})


def _unpacked(entry: Any) -> Any:
    if isinstance(entry, Packed):
        return _unpacked(entry.state)
    return type(entry)(map(_unpacked, entry)) if isinstance(entry, tuple | list) else entry
