"""Tensors as NumPy arrays, whole or a block at a time."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from zoo.checkpoints.dtypes import DTYPES, numpy_dtype
from zoo.checkpoints.tensor import CHUNK_BYTES, Tensor, chunks_of
from zoo.errors import BadInput

# glibc hands freed blocks back to the system until it has seen a larger one freed. Faulting each batch's
# temporaries in again would double the time of decoding. This block is never touched, so it costs no memory.
np.empty(16 * CHUNK_BYTES, np.uint8)
BLOCK, RUN = CHUNK_BYTES // 4, 1 << 16  # Values. A run and its temporaries stay in the processor's cache.


def from_array(array: np.ndarray) -> Tensor:
    if array.dtype.name not in DTYPES:
        raise BadInput(f"arrays of type {array.dtype} are not supported")
    return computed(array.dtype.name, array.shape, lambda: array)


def computed(dtype: str, shape: tuple[int, ...], compute: Callable[[], np.ndarray]) -> Tensor:
    """A tensor that is worked out whole, each time that it is read."""

    def stream() -> Iterator[bytes]:
        yield from chunks_of(np.ascontiguousarray(compute(), numpy_dtype(dtype)).reshape(-1).view(np.uint8))

    return Tensor(dtype, shape, stream)


def blocks(tensor: Tensor, length: int = BLOCK) -> Iterator[tuple[int, np.ndarray]]:
    """Flat runs of values, each with the index of its first element. All tensors are cut at the same indices."""
    dtype, start, pending = numpy_dtype(tensor.dtype), 0, b""
    block_bytes = length * dtype.itemsize
    for chunk in tensor.stream():
        pending += chunk
        whole = len(pending) - len(pending) % block_bytes
        for at in range(0, whole, block_bytes):
            yield start, np.frombuffer(pending, dtype, length, at)
            start += length
        pending = pending[whole:]
    if pending:
        yield start, np.frombuffer(pending, dtype)


def mapped(tensor: Tensor, dtype: str, change: Callable[[int, np.ndarray], np.ndarray], length: int = BLOCK) -> Tensor:
    """A tensor whose blocks are `change(start, block)`, in flat memory."""

    def stream() -> Iterator[bytes]:
        for start, block in blocks(tensor, length):
            with np.errstate(all="ignore"):
                changed = change(start, block).astype(numpy_dtype(dtype), copy=False)
            yield changed.tobytes()

    return Tensor(dtype, tensor.shape, stream)


def as_type(tensor: Tensor, dtype: str) -> Tensor:
    return mapped(tensor, dtype, lambda start, block: block)


def by_channel(
    shape: tuple[int, ...], axis: int, start: int, block: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Cuts a flat block into matrices, each row of which has one index along `axis`. Gives those indices too."""
    width = math.prod(shape[axis + 1 :])
    while block.size:
        row, column = divmod(start, width)
        columns = min(width - column, block.size)
        rows = 1 if column else block.size // columns
        yield np.arange(row, row + rows) % shape[axis], block[: rows * columns].reshape(rows, columns)
        start, block = start + rows * columns, block[rows * columns :]


def dequantized(tensor: Tensor) -> Tensor:
    scaling = tensor.quantization
    if scaling is None:
        return Tensor(tensor.dtype, tensor.shape, tensor.stream) if tensor.coding else tensor

    def stream() -> Iterator[bytes]:
        scales, zero_points = scaling.scale.numpy().reshape(-1), scaling.zero_point.numpy().reshape(-1)
        with np.errstate(all="ignore"):
            narrow = scales.astype(np.float32)
        # The product of a byte and a float32 is exact in float64, so float32 rounds it to the same value.
        is_quick = tensor.dtype != "qint32" and not zero_points.any() and np.array_equal(narrow, scales)

        def to_values(start: int, codes: np.ndarray) -> np.ndarray:
            if scaling.axis is None:
                # torch rounds a tensor's single scale to float32 first, and the scales of channels only afterwards.
                return (codes.astype(np.float64) - zero_points[0]).astype(np.float32) * narrow[0]
            values = codes.astype(np.float32 if is_quick else np.float64)
            for channels, rows in by_channel(tensor.shape, scaling.axis, start, values):
                if not is_quick:
                    rows -= zero_points[channels, None]
                rows *= (narrow if is_quick else scales)[channels, None]
            return values

        return mapped(tensor, "float32", to_values, RUN).stream()

    return Tensor("float32", tensor.shape, stream)


def densified(shape: tuple[int, ...], values: Tensor, locate: Callable[[], tuple[np.ndarray, ...]]) -> Tensor:
    """The dense form of a sparse tensor. `locate` gives one index array for each sparse axis."""

    def compute() -> np.ndarray:
        dense = np.zeros(shape, numpy_dtype(values.dtype))
        if values.size == 0:
            return dense
        try:
            where = locate()
            if any(index.size and index.min() < 0 for index in where):
                raise IndexError
            np.add.at(dense, where, values.numpy().reshape(len(where[0]), *shape[len(where) :]))
        except (IndexError, ValueError, TypeError):
            raise BadInput("the indices of a sparse tensor do not fit its shape: the file is damaged") from None
        return dense

    return computed(values.dtype, shape, compute)


def csr_indices(row_starts: Tensor, columns: Tensor) -> tuple[np.ndarray, np.ndarray]:
    starts = row_starts.numpy()
    if starts[0] != 0 or starts[-1] != columns.size or (starts[1:] < starts[:-1]).any():
        raise ValueError("row starts must rise from 0 to the number of values")
    return np.repeat(np.arange(starts.size - 1), np.diff(starts)), columns.numpy()
