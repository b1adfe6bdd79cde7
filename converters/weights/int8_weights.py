"""Symmetric int8 weights with one scale for each output channel, made a block at a time."""

import math
from collections.abc import Collection, Iterator
from functools import cache

import numpy as np

from zoo.checkpoints import arrays, floats
from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.dtypes import is_float
from zoo.checkpoints.encodings.table import gathered
from zoo.checkpoints.tensor import Quantization, Tensor
from zoo.errors import BadInput
from zoo.tasks.figures import decibels

LARGEST_CODE = 127


def is_weight_matrix(tensor: Tensor) -> bool:
    """Biases, norms and tables with a leading 1, such as position embeddings, are small and sensitive."""
    return is_float(tensor.dtype) and len(tensor.shape) >= 2 and tensor.shape[0] > 1 and tensor.size > tensor.shape[0]


def quantize(checkpoint: Checkpoint, keep: Collection[str] = ()) -> Checkpoint:
    checkpoint = gathered(checkpoint).mapped(
        lambda name, tensor: arrays.dequantized(tensor) if tensor.coding else tensor
    )
    chosen = set(filter(is_weight_matrix, checkpoint.values())) - {checkpoint[name] for name in keep}
    if not chosen:
        raise BadInput("there is nothing to quantize: no float tensor of two or more dimensions is left")
    return checkpoint.mapped(lambda name, tensor: quantize_tensor(name, tensor) if tensor in chosen else tensor)


def quantize_tensor(name: str, tensor: Tensor, axis: int = 0) -> Tensor:
    count = tensor.shape[axis]

    @cache
    def scales() -> np.ndarray:
        largest = np.zeros(count)
        for start, run in floats.runs(tensor):
            for channels, sizes in arrays.by_channel(tensor.shape, axis, start, np.abs(run)):
                with np.errstate(invalid="ignore"):
                    np.maximum.at(largest, channels, sizes.max(axis=1).astype(np.float64))
        if not np.isfinite(largest).all():
            raise BadInput(f"{name} holds NaN or infinity, which int8 can't. Add --keep-float '{name}'")
        # Scales are float32 values, which every runtime then applies alike.
        rounded = np.maximum(largest / LARGEST_CODE, np.finfo(np.float32).tiny).astype(np.float32)
        return np.where(largest > 0, rounded, 1).astype(np.float64)

    def codes() -> Iterator[bytes]:
        steps = scales()
        for start, run in floats.runs(tensor):
            pieces = arrays.by_channel(tensor.shape, axis, start, run)
            yield b"".join([_nearest_codes(rows, steps[channels]).tobytes() for channels, rows in pieces])

    zero_points = arrays.computed("int64", (count,), lambda: np.zeros(count, np.int64))
    scaling = Quantization(arrays.computed("float64", (count,), scales), zero_points, axis)
    return Tensor("qint8", tensor.shape, codes, scaling)


def _nearest_codes(rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """The codes that float64 gives. A float32 quotient differs only where it was rounded onto a tie."""
    quotients = rows / steps.astype(rows.dtype)[:, None]
    codes = np.rint(quotients)
    quotients -= codes
    if np.abs(quotients, out=quotients).max() == 0.5:
        row, column = np.divmod(np.flatnonzero(quotients == 0.5), rows.shape[1])
        codes[row, column] = np.rint(rows[row, column] / steps[row])
    return codes.astype(np.int8)


def snr_db(original: Tensor, changed: Tensor) -> float:
    signal = noise = 0.0
    pairs = zip(floats.runs(original), floats.runs(arrays.dequantized(changed)), strict=True)
    with np.errstate(all="ignore"):
        for (_, exact), (_, rounded) in pairs:
            signal += _sum_of_squares(exact)
            noise += _sum_of_squares(exact - rounded)
    return decibels(signal, noise)


def _sum_of_squares(run: np.ndarray) -> float:
    if 1e-20 < (total := float(np.dot(run, run))) < math.inf:
        return total
    return float(np.square(run, dtype=np.float64).sum())  # float32 can't hold these squares.
