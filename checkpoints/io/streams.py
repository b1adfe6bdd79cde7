"""Tensors cut, joined and relabelled as runs of bytes, without reading them."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain

from zoo.checkpoints.dtypes import DTYPES
from zoo.checkpoints.io.regions import Span
from zoo.checkpoints.tensor import CHUNK_BYTES, Tensor
from zoo.errors import BadInput

_CHUNKS_AHEAD = 3


class ByteReader:
    """A tensor's bytes from front to back, in lengths of the caller's choice."""

    def __init__(self, tensor: Tensor) -> None:
        self._chunks, self._left, self._pending = tensor.stream(), tensor.nbytes, memoryview(b"")

    def chunks(self, length: int) -> Iterator[memoryview]:
        while length:
            if not self._pending:
                self._pending = memoryview(next(self._chunks, b""))
                if not self._pending:
                    raise BadInput("a tensor has fewer bytes than its shape needs: the file is damaged")
            part, self._pending = self._pending[:length], self._pending[length:]
            length, self._left = length - len(part), self._left - len(part)
            if not self._left:  # A checksum is tested only when its stream ends.
                next(self._chunks, None)
                self._pending = memoryview(b"")
            yield part

    def take(self, length: int) -> bytes | memoryview:
        parts = list(self.chunks(length))
        return parts[0] if len(parts) == 1 else b"".join(parts)


def read_ahead(tensor: Tensor) -> Tensor:
    """The same tensor. If it is large and lies in a file, another thread reads it while the caller computes."""
    if not isinstance(tensor.stream, Span) or tensor.nbytes < 4 * CHUNK_BYTES:
        return tensor

    def stream() -> Iterator[bytes]:
        chunks = tensor.stream()
        with ThreadPoolExecutor(1) as reader:
            coming = deque(reader.submit(next, chunks, b"") for _ in range(_CHUNKS_AHEAD))
            while chunk := coming.popleft().result():
                coming.append(reader.submit(next, chunks, b""))
                yield chunk

    return replace(tensor, stream=stream)


def viewed(tensor: Tensor, shape: Sequence[int] | None = None, dtype: str | None = None) -> Tensor:
    """The same bytes in another shape, or as another type whose elements are no wider."""
    view = Tensor(dtype or tensor.dtype, tensor.shape if shape is None else tuple(shape), tensor.stream)
    if view.nbytes != tensor.nbytes:
        raise BadInput(f"{tensor.dtype} values of shape {tensor.shape} do not fill the shape {view.shape}")
    return view


def sliced(tensor: Tensor, start: int, count: int) -> Tensor:
    """A flat run of elements."""
    if not 0 <= start <= start + count <= tensor.size:
        raise BadInput(f"it needs {start + count:,} values of a tensor that has {tensor.size:,}: the file is damaged")
    item, whole = DTYPES[tensor.dtype].size, tensor.stream
    if not count:
        return Tensor.of_bytes(tensor.dtype, (0,), b"")
    if isinstance(whole, Span):
        return Tensor(tensor.dtype, (count,), Span(whole.region, whole.start + start * item, count * item))

    def stream() -> Iterator[bytes]:
        position = 0
        for chunk in whole():
            if part := chunk[max(0, start * item - position) : max(0, (start + count) * item - position)]:
                yield part
            position += len(chunk)

    return Tensor(tensor.dtype, (count,), stream)


def joined(parts: Sequence[Tensor], shape: Sequence[int] | None = None) -> Tensor:
    """End to end."""
    size = sum(part.size for part in parts)
    if len({part.dtype for part in parts}) != 1 or (shape is not None and math.prod(shape) != size):
        raise BadInput(f"the parts of a tensor of shape {shape} differ in type, or do not fill it")
    whole = (size,) if shape is None else tuple(shape)
    return Tensor(parts[0].dtype, whole, lambda: chain.from_iterable(part.stream() for part in parts))


def flat_range(parts: Sequence[Tensor], start: int, count: int) -> list[Tensor]:
    """What holds a run of elements of tensors that lie end to end."""
    found, position = [], 0
    for part in parts:
        first, last = max(start, position), min(start + count, position + part.size)
        if first < last:
            found.append(sliced(part, first - position, last - first))
        position += part.size
    return found


def zeros(dtype: str, count: int) -> Tensor:
    length = count * DTYPES[dtype].size
    return Tensor(
        dtype, (count,), lambda: (bytes(min(CHUNK_BYTES, length - at)) for at in range(0, length, CHUNK_BYTES))
    )
