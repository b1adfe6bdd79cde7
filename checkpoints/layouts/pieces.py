"""One tensor from the boxes that several ranks hold of it, in flat memory."""

import math
from collections.abc import Iterable, Iterator
from itertools import pairwise

from zoo.checkpoints.checkpoint import Piece
from zoo.checkpoints.dtypes import DTYPES
from zoo.checkpoints.io.streams import ByteReader, joined
from zoo.checkpoints.tensor import Tensor, check_shape, chunks_of
from zoo.errors import BadInput

_BATCH_BYTES = 8 << 20


class Incomplete(BadInput):
    """The pieces leave part of a tensor out."""


def assembled(name: str, dtype: str, shape: tuple[int, ...], given: Iterable[Piece]) -> Tensor:
    """Of pieces that cover the same box, as replicas do, the first counts."""
    check_shape(shape)
    boxes: dict[tuple[tuple[int, ...], ...], Piece] = {}
    for piece in given:
        if not piece.values.size:
            continue
        fits = piece.values.dtype == dtype and len(piece.offsets) == len(piece.values.shape) == len(shape)
        if not fits or any(not 0 <= piece.offsets[axis] < _end(piece, axis) <= size for axis, size in enumerate(shape)):
            raise BadInput(f"a piece of {name!r} does not fit its type {dtype} and shape {shape}")
        boxes.setdefault((piece.offsets, piece.values.shape), piece)
    pieces, size = sorted(boxes.values(), key=lambda piece: piece.offsets), math.prod(shape)
    if not size:
        return Tensor.of_bytes(dtype, shape, b"")
    covered = sum(piece.values.size for piece in pieces)
    if covered < size:
        raise Incomplete(f"only {covered:,} of the {size:,} values of {name!r} are there")
    # The usual cut is checked in one pass, as a run can have a thousand ranks.
    in_rows = all(piece.values.shape[1:] == shape[1:] for piece in pieces) and all(
        _end(piece, 0) == after.offsets[0] for piece, after in pairwise(pieces)
    )
    if covered > size or not (in_rows or _covers(pieces, shape, 0)):
        raise BadInput(f"the pieces of {name!r} overlap: they are not from one save")
    if in_rows:
        return joined([piece.values for piece in pieces], shape)
    return Tensor(dtype, shape, lambda: _interleaved({piece: ByteReader(piece.values) for piece in pieces}, shape, 0))


def _end(piece: Piece, axis: int) -> int:
    return piece.offsets[axis] + piece.values.shape[axis]


def _bands(pieces: Iterable[Piece], size: int, axis: int) -> Iterator[tuple[int, list[Piece]]]:
    """The runs of indices along an axis that cross the same pieces: each one's length, and those pieces."""
    pieces = list(pieces)
    edges = {0, size} | {edge for piece in pieces for edge in (piece.offsets[axis], _end(piece, axis))}
    for start, stop in pairwise(sorted(edges)):
        yield stop - start, [piece for piece in pieces if piece.offsets[axis] <= start < _end(piece, axis)]


def _covers(pieces: list[Piece], shape: tuple[int, ...], axis: int) -> bool:
    if axis == len(shape) or not pieces:
        return bool(pieces)
    return all(_covers(crossed, shape, axis + 1) for _, crossed in _bands(pieces, shape[axis], axis))


def _interleaved(readers: dict[Piece, ByteReader], shape: tuple[int, ...], axis: int) -> Iterator[bytes]:
    """Row-major order visits each piece in its own row-major order, so every piece is read once, front to back."""
    import numpy as np

    item = DTYPES[next(iter(readers)).values.dtype].size
    row_bytes = math.prod(shape[axis + 1 :]) * item
    for length, crossed in _bands(readers, shape[axis], axis):
        if len(crossed) == 1:
            yield from map(bytes, readers[crossed[0]].chunks(length * row_bytes))
        elif row_bytes > _BATCH_BYTES:
            for _ in range(length):
                yield from _interleaved({piece: readers[piece] for piece in crossed}, shape, axis + 1)
        else:
            most = _BATCH_BYTES // row_bytes
            for start in range(0, length, most):
                batch = np.empty((min(most, length - start), *shape[axis + 1 :]), f"V{item}")
                for piece in crossed:
                    where = (slice(piece.offsets[inner], _end(piece, inner)) for inner in range(axis + 1, len(shape)))
                    box = batch[:, *where]
                    box[...] = np.frombuffer(readers[piece].take(box.nbytes), batch.dtype).reshape(box.shape)
                yield from chunks_of(batch.reshape(-1).view(np.uint8))
