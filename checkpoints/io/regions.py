"""Runs of bytes in a file."""

from __future__ import annotations

import io
import math
import mmap
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, Protocol

from zoo.checkpoints.io import open_files
from zoo.checkpoints.tensor import CHUNK_BYTES, chunks_of
from zoo.errors import BadInput

CUT_SHORT = "the file is cut short (truncated) or damaged. Download or copy it again."
_ONE_READ_BYTES = 1 << 30  # Linux returns under 2 GiB at a time.


class Region(Protocol):
    size: int

    def stream(self, start: int, length: int) -> Iterator[bytes]: ...

    def runs(self, starts: range, length: int) -> bytes:
        """Random access: that many bytes from each start, joined."""


class FileRegion:
    __slots__ = ("__weakref__", "_watch", "file", "offset", "size")

    def __init__(
        self, file: BinaryIO, offset: int = 0, size: int | None = None, watch: open_files.Watch | None = None
    ) -> None:
        self.file, self.offset, self._watch = file, offset, watch or open_files.watch(file)
        self.size = self._watch.size if size is None else size

    def part(self, start: int, length: int) -> FileRegion:
        if start < 0 or length < 0 or start + length > self.size:
            raise self._too_short(start + length)
        return FileRegion(self.file, self.offset + start, length, self._watch)

    def read(self, start: int, length: int) -> bytes:
        if start < 0 or length < 0 or start + length > self.size:
            raise self._too_short(start + length)
        if length > _ONE_READ_BYTES:
            return b"".join(self.stream(start, length))
        return self._checked(os.pread(self._descriptor(), length, self.offset + start), length)

    def stream(self, start: int, length: int) -> Iterator[bytes]:
        for at in range(start, start + length, CHUNK_BYTES):
            wanted = min(CHUNK_BYTES, start + length - at)
            yield self._checked(os.pread(self._descriptor(), wanted, self.offset + at), wanted)

    def runs(self, starts: range, length: int) -> bytes:
        descriptor, offset = self._descriptor(), self.offset
        return self._checked(
            b"".join([os.pread(descriptor, length, offset + at) for at in starts]), len(starts) * length
        )

    def window(self, start: int, length: int) -> memoryview:
        """Costs memory only for the parts that are touched. Use it briefly: cutting the file kills its reader."""
        self._watch.check(self.file)
        if length == 0:
            return memoryview(b"")
        slack = (self.offset + start) % mmap.ALLOCATIONGRANULARITY
        offset = self.offset + start - slack
        return memoryview(mmap.mmap(self._descriptor(), slack + length, access=mmap.ACCESS_READ, offset=offset))[slack:]

    def _checked(self, data: bytes, length: int) -> bytes:
        self._watch.check(self.file)
        if len(data) != length:
            raise open_files.changed(self.file, shrank=True)
        return data

    def _too_short(self, needed: int) -> BadInput:
        return BadInput(f"it needs {needed:,} bytes and has {self.size:,}: {CUT_SHORT}")

    def _descriptor(self) -> int:
        if self.file.closed:
            raise BadInput(f"{self.file.name}: the checkpoint is closed. Read its tensors inside the `with` block.")
        return self.file.fileno()


class MemoryRegion:
    __slots__ = ("data", "size")

    def __init__(self, data: bytes) -> None:
        self.data, self.size = data, len(data)

    def part(self, start: int, length: int) -> MemoryRegion:
        if start < 0 or length < 0 or start + length > self.size:
            raise BadInput(CUT_SHORT)
        return MemoryRegion(self.data[start : start + length])

    def read(self, start: int, length: int) -> bytes:
        return self.part(start, length).data

    def stream(self, start: int, length: int) -> Iterator[bytes]:
        return chunks_of(memoryview(self.data)[start : start + length])

    def runs(self, starts: range, length: int) -> bytes:
        return b"".join([self.data[at : at + length] for at in starts])


Divisible = FileRegion | MemoryRegion


class RegionFile(io.RawIOBase):
    """A region as a file of its own, for the libraries that want one."""

    def __init__(self, region: FileRegion) -> None:
        self._region, self._position = region, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._region.size)[whence]
        if position < 0:
            raise OSError("a position before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._region.size - self._position))
        if count:
            memoryview(buffer)[:count] = self._region.read(self._position, count)
        self._position += count
        return count


@dataclass(frozen=True, slots=True)
class Span:
    """The stream of a tensor that lies in a region as it is, so that any part of it can be read alone."""

    region: Region
    start: int
    length: int

    def __call__(self) -> Iterator[bytes]:
        return self.region.stream(self.start, self.length)


class Cursor:
    """Reads a region from front to back."""

    def __init__(self, region: Divisible, position: int = 0) -> None:
        self.region, self.position = region, position

    def take(self, length: int) -> Divisible:
        part = self.region.part(self.position, length)
        self.position += length
        return part

    def read(self, length: int) -> bytes:
        return self.take(length).read(0, length)

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack("<" + layout, self.read(struct.calcsize("<" + layout)))

    def number(self, layout: str) -> int:
        return int(self.unpack(layout)[0])


def row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))
