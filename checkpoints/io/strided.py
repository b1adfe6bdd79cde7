"""Transposed, sliced, broadcast and big-endian storage as row-major little-endian bytes, in flat memory."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from zoo.checkpoints.dtypes import DTYPES
from zoo.checkpoints.io.regions import FileRegion, MemoryRegion, Region, Span, row_major_strides
from zoo.checkpoints.io.streams import ByteReader
from zoo.checkpoints.tensor import CHUNK_BYTES, Tensor, chunks_of

BLOCK_BYTES = 32 << 20
WINDOW_BYTES = 16 << 20
_READ_BYTES = 1 << 20
_CALL_BYTES = 4096  # One more call to the system costs about as much as reading this many.


def gather(region: Region, item: int, start: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Iterator[bytes]:
    row_bytes = math.prod(shape[1:]) * item
    if row_bytes > BLOCK_BYTES:
        for row in range(shape[0]):
            yield from gather(region, item, start + row * strides[0] * item, shape[1:], strides[1:])
        return
    rows = min(shape[0], BLOCK_BYTES // row_bytes)
    buffer = np.empty((rows, *shape[1:]), f"V{item}" if item > 8 else f"u{item}")
    steps = [step * item if size > 1 else 0 for size, step in zip(shape, strides, strict=True)]
    for row in range(0, shape[0], rows):
        block = buffer[: shape[0] - row]
        _fill(block, region, start + row * steps[0], steps)
        yield from chunks_of(block.reshape(-1).view(np.uint8))


def _fill(block: np.ndarray, region: Region, start: int, steps: list[int]) -> None:
    """By reading, not mapping: a mapped file that another program cuts short kills the process."""
    reaches = [(size - 1) * step for size, step in zip(block.shape, steps, strict=True)]
    axis, span = reaches.index(max(reaches)), sum(reaches) + block.itemsize
    count, run = block.shape[axis], span - reaches[axis]
    if steps[axis] > run + _CALL_BYTES and count * run <= _READ_BYTES:
        data = region.runs(range(start, start + count * steps[axis], steps[axis]), run)
        block[...] = np.ndarray(block.shape, block.dtype, data, strides=[*steps[:axis], run, *steps[axis + 1 :]])
        return
    if span <= _READ_BYTES:
        block[...] = np.ndarray(block.shape, block.dtype, region.runs(range(start, start + 1), span), strides=steps)
        return
    half = block.shape[axis] // 2
    first, second = np.split(block, [half], axis)
    _fill(first, region, start, steps)
    _fill(second, region, start + half * steps[axis], steps)


def permuted(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    """With its axes in another order. A large tensor that is not in a file as it stands passes through one."""
    plain, item = row_major_strides(tensor.shape), DTYPES[tensor.dtype].size
    shape, strides = tuple(tensor.shape[axis] for axis in axes), tuple(plain[axis] for axis in axes)

    def stream() -> Iterator[bytes]:
        if isinstance(span := tensor.stream, Span):
            yield from gather(span.region, item, span.start, shape, strides)
        elif len(axes) > 2 and axes[0] == 0 and tensor.nbytes > shape[0] * CHUNK_BYTES:  # one expert at a time
            read = partial(ByteReader(tensor).chunks, tensor.nbytes // shape[0])
            part = Tensor(tensor.dtype, tensor.shape[1:], lambda: map(bytes, read()))
            for _ in range(shape[0]):
                yield from permuted(part, [axis - 1 for axis in axes[1:]]).stream()
        elif tensor.nbytes > WINDOW_BYTES:
            with tempfile.TemporaryFile() as spool:
                spool.writelines(tensor.stream())
                spool.flush()
                yield from gather(FileRegion(spool), item, 0, shape, strides)
        elif tensor.size:
            yield from gather(MemoryRegion(b"".join(tensor.stream())), item, 0, shape, strides)

    return Tensor(tensor.dtype, shape, stream)


def transposed(tensor: Tensor) -> Tensor:
    """With its last two axes swapped."""
    *leading, rows, columns = range(len(tensor.shape))
    return permuted(tensor, (*leading, columns, rows))


def byte_swapped(tensor: Tensor) -> Tensor:
    word = DTYPES[tensor.dtype].size // (2 if tensor.dtype.startswith("complex") else 1)
    return Tensor(
        tensor.dtype,
        tensor.shape,
        lambda: (np.frombuffer(chunk, f"u{word}").byteswap().tobytes() for chunk in tensor.stream()),
    )
