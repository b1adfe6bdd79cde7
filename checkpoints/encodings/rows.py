"""The steps that decoders are built from. Each is a lazy tensor that works on a few rows at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from zoo.checkpoints.arrays import mapped, numpy_dtype
from zoo.checkpoints.encodings.grid import Grid, Spacing
from zoo.checkpoints.floats import range_of
from zoo.checkpoints.io import strided
from zoo.checkpoints.io.streams import ByteReader, joined, sliced, viewed, zeros
from zoo.checkpoints.tensor import Coding, Tensor
from zoo.errors import BadInput

BATCH_VALUES = 1 << 17  # few enough to stay in the processor's cache
FP4_VALUES = np.outer((1, -1), (0, 0.5, 1, 1.5, 2, 3, 4, 6)).astype(np.float32).reshape(-1)


def row_reader(tensor: Tensor) -> Callable[[int], np.ndarray]:
    """Gives the next rows, with all axes but the last taken as one."""
    reader, dtype, width = ByteReader(tensor), numpy_dtype(tensor.dtype), tensor.shape[-1]
    return lambda count: np.frombuffer(reader.take(count * width * dtype.itemsize), dtype).reshape(count, width)


def row_batches(shape: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """The first row of each batch, and how many it has."""
    if math.prod(shape):
        rows, most = math.prod(shape[:-1]), max(1, BATCH_VALUES // shape[-1])
        yield from ((start, min(most, rows - start)) for start in range(0, rows, most))


def by_rows(tensor: Tensor, dtype: str, width: int, change: Callable[[np.ndarray], np.ndarray]) -> Tensor:
    shape = (*tensor.shape[:-1], width)

    def stream() -> Iterator[bytes]:
        read = row_reader(tensor)
        for _, count in row_batches(shape):
            with np.errstate(all="ignore"):
                changed = change(read(count)).astype(numpy_dtype(dtype), copy=False)
            yield changed.tobytes()

    return Tensor(dtype, shape, stream)


def as_bytes(tensor: Tensor) -> Tensor:
    return viewed(tensor, (*tensor.shape[:-1], tensor.shape[-1] * numpy_dtype(tensor.dtype).itemsize), "uint8")


def unpacked(packed: Tensor, bits: int, width: int | None = None, high_first: bool = False) -> Tensor:
    """A byte for each code. A row is one run of bits, the lowest first; what lies past `width` is padding."""
    raw = as_bytes(packed)
    room = raw.shape[-1] * 8 // bits if 1 <= bits <= 8 else -1
    width = room if width is None else width
    if not 0 <= width <= room:
        raise BadInput(f"rows of {raw.shape[-1]} bytes can't hold {width} codes of {bits} bits")
    codes_in_run = 8 // math.gcd(bits, 8)  # The pattern repeats after this many codes.
    bytes_in_run, mask = codes_in_run * bits // 8, (1 << bits) - 1

    def unpack(rows: np.ndarray) -> np.ndarray:
        if padding := -rows.shape[1] % bytes_in_run:
            rows = np.pad(rows, ((0, 0), (0, padding)))
        runs = rows.reshape(-1, bytes_in_run)
        codes = np.empty((len(runs), codes_in_run), np.uint8)
        for position in range(codes_in_run):
            byte, shift = divmod(position * bits, 8)
            code = runs[:, byte] >> shift
            if shift + bits > 8:
                code |= runs[:, byte + 1] << (8 - shift)
            codes[:, -1 - position if high_first else position] = code & mask
        return codes.reshape(len(rows), -1)[:, :width]

    return by_rows(raw, "uint8", width, unpack)


def in_runs(tensor: Tensor, length: int) -> Tensor:
    """Flattened into rows of one length. Zeros fill the last."""
    return joined([tensor, zeros(tensor.dtype, -tensor.size % length)], (-(-tensor.size // length), length))


def first_of(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return viewed(sliced(tensor, 0, math.prod(shape)), shape)


def looked_up(codes: Tensor, table: np.ndarray) -> Tensor:
    return mapped(codes, "float32", lambda start, block: table.take(block))


def shifted(codes: Tensor, amount: float) -> Tensor:
    return mapped(codes, "float32", lambda start, block: block.astype(np.float32) + np.float32(amount))


def times(values: Tensor, factor: Tensor, divide: bool = False) -> Tensor:
    """By a tensor of one value."""
    if factor.size != 1:
        raise BadInput(f"a scale for the whole tensor has the shape {factor.shape}")
    operation = np.divide if divide else np.multiply
    return mapped(values, "float32", lambda start, block: operation(_floats(block), _floats(factor.numpy()).item()))


def block_counts(shape: Sequence[int], block: Sequence[int]) -> tuple[int, ...]:
    return tuple(-(-size // length) for size, length in zip(shape, block, strict=True))


def along_rows(shape: Sequence[int], *last: int) -> tuple[int, ...]:
    """The block that has these sizes on the last axes, and 1 on the others."""
    return (1,) * (len(shape) - len(last)) + tuple(max(length, 1) for length in last)


def scaled(
    codes: Tensor,
    scale: Tensor,
    block: Sequence[int],
    zero: Tensor | None = None,
    offset: Tensor | None = None,
    groups: Tensor | None = None,
) -> Tensor:
    """(code - zero) * scale + offset, with one of each for a block. `groups` gives each column's block."""
    shape = codes.shape
    if len(block) != len(shape) or not shape or min(block) < 1:
        raise BadInput(f"blocks of {tuple(block)} do not fit the shape {shape}")
    counts = block_counts(shape, block)
    if groups is not None:
        counts = (*counts[:-1], scale.shape[-1])
        if groups.shape != shape[-1:] or groups.dtype not in ("int32", "int64"):
            raise BadInput(f"the group indices, of shape {groups.shape}, do not fit the shape {shape}")
    steps = [(np.subtract, zero), (np.multiply, scale), (np.add, offset)]
    for _, part in steps:
        if part is not None and [size for size in part.shape if size != 1] != [size for size in counts if size != 1]:
            raise BadInput(f"scales of shape {part.shape} do not fit the shape {shape} in blocks of {tuple(block)}")

    def stream() -> Iterator[bytes]:
        read = row_reader(codes)
        factors = [(step, _block_rows(viewed(part, counts), shape, block)) for step, part in steps if part is not None]
        columns = None if groups is None else groups.numpy()
        if columns is not None and ((columns < 0) | (columns >= counts[-1])).any():
            raise BadInput("a group index has no scale: the file is damaged")
        if columns is None and shape[-1] != counts[-1] * block[-1]:
            columns = np.arange(shape[-1]) // block[-1]
        for start, count in row_batches(shape):
            with np.errstate(all="ignore"):
                values = _floats(read(count))
                blocks = values.reshape(count, counts[-1], -1) if columns is None else values
                for step, rows in factors:
                    factor = _floats(rows(start, count))
                    step(blocks, factor[:, :, None] if columns is None else factor.take(columns, 1), out=blocks)
            yield values.tobytes()

    return Tensor("float32", shape, stream)


def coded(values: Tensor, grid: Grid, *parts: Tensor | None) -> Tensor:
    return replace(values, coding=Coding(grid, tuple(part for part in parts if part is not None)))


def transposed(weight: Tensor) -> Tensor:
    """With its last two axes swapped, and still known as what it was decoded from."""
    coding = weight.coding
    if coding and isinstance(coding.encoding, Grid):
        coding = Coding(coding.encoding.transposed(weight.shape), coding.parts)
    return replace(strided.transposed(weight), coding=coding)


def float_spacing(dtype: str, power_of_two_scales: bool = False) -> Spacing:
    limits = range_of(dtype)
    floor = limits.smallest_step / limits.most
    return Spacing(limits.epsilon * (1 + power_of_two_scales), floor * (1 + power_of_two_scales))


def _floats(array: np.ndarray) -> np.ndarray:
    """A new float32 array. For one-byte floats a table is several times as fast as converting each."""
    if array.itemsize == 1 and array.dtype.name.startswith("float"):
        return np.asarray(
            np.arange(256, dtype=np.uint8).view(array.dtype).astype(np.float32).take(array.view(np.uint8))
        )
    return array.astype(np.float32)


def _block_rows(part: Tensor, shape: tuple[int, ...], block: Sequence[int]) -> Callable[[int, int], np.ndarray]:
    """Gives the row of scales for each of a batch of rows."""
    if part.shape[:-1] == shape[:-1]:
        read = row_reader(part)
        return lambda start, count: read(count)
    whole = part.numpy()

    def rows(start: int, count: int) -> np.ndarray:
        indices = np.unravel_index(np.arange(start, start + count), shape[:-1])
        return np.asarray(whole[tuple(index // length for index, length in zip(indices, block, strict=False))])

    return rows
