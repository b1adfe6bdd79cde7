"""Zip archives whose members are regions, with their CRCs checked as they are read."""

import io
import struct
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from isal.isal_zlib import crc32

from zoo.checkpoints import limits
from zoo.checkpoints.io.regions import CUT_SHORT, FileRegion, RegionFile
from zoo.checkpoints.tensor import CHUNK_BYTES
from zoo.errors import BadInput

_ALIGNMENT = 64
_LOCAL_HEADER = 30
_UTF8_NAME = 0x800
_SKIPPABLE = 1 << 16  # an array's header, before the values


class Archive:
    def __init__(self, region: FileRegion) -> None:
        count = _directory(region).members
        self.region = region
        self.zip = zipfile.ZipFile(io.BufferedReader(RegionFile(region)))
        if len(self.zip.infolist()) != count:  # A damaged length makes zipfile skip the members after it.
            raise BadInput("the zip archive's directory is corrupt: the file is damaged")
        self.infos = {info.filename: info for info in self.zip.infolist() if not info.is_dir()}
        if len(self.infos) != sum(not info.is_dir() for info in self.zip.infolist()):
            raise BadInput("the archive holds two members of one name")
        if any(info.is_dir() and info.file_size for info in self.zip.infolist()):
            raise BadInput("the zip archive's directory is corrupt: the file is damaged")
        limits.check_expansion(sum(info.file_size for info in self.infos.values()), region.size)
        self.has_crcs = True
        self._inflated: tuple[Member, FileRegion] | None = None

    def member(self, name: str) -> "Member":
        if name not in self.infos:
            raise BadInput(f"the archive lacks its member {name!r}: it is incomplete or damaged")
        return Member(self, self.infos[name])

    def read(self, name: str) -> bytes:
        member = self.member(name)
        limits.check_header(member.size, f"member {name!r}")
        return b"".join(member.stream(0, member.size))

    def inflated(self, member: "Member") -> FileRegion:
        """A compressed member in a temporary file, for random access. One is kept at a time."""
        if self._inflated is None or self._inflated[0] is not member:
            self._inflated = member, member.whole()
            weakref.finalize(self._inflated[1], self._inflated[1].file.close)
        return self._inflated[1]


class Member:
    __slots__ = ("_archive", "_info", "_stored", "_verified", "size")

    def __init__(self, archive: Archive, info: zipfile.ZipInfo) -> None:
        self._archive, self._info, self.size, self._verified = archive, info, info.file_size, False
        self._stored: FileRegion | None = None
        if info.flag_bits & 1:
            raise BadInput("the archive is encrypted")
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise BadInput(f"{info.filename!r} uses an unusual kind of compression: unpack the archive first")
        # No CRC covers a name, but it is stored twice.
        name = info.orig_filename.encode("utf-8" if info.flag_bits & _UTF8_NAME else "cp437")
        header = archive.region.read(info.header_offset, _LOCAL_HEADER + len(name))
        magic, length, extra = struct.unpack_from("<4s22xHH", header)
        is_stored = info.compress_type == zipfile.ZIP_STORED
        intact = (magic, length, header[_LOCAL_HEADER:]) == (b"PK\x03\x04", len(name), name)
        if not intact or (is_stored and info.compress_size != info.file_size):
            raise BadInput(f"the member {info.filename!r} is corrupt: the file is damaged")
        if is_stored:
            self._stored = archive.region.part(info.header_offset + len(header) + extra, self.size)

    def whole(self) -> FileRegion:
        """Checked, for a reader of the format that the member is in. A compressed one is the caller's to close."""
        if self._stored is not None:
            return self._random_access()
        spool = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            spool.writelines(self.stream(0, self.size))
            spool.flush()
        except BaseException:
            spool.close()
            raise
        return FileRegion(spool)

    def head(self, length: int) -> bytes:
        """The first bytes. The CRC covers them once the member is streamed."""
        if self._stored is not None:
            return self._stored.read(0, min(length, self.size))
        with self._archive.zip.open(self._info) as file:
            return file.read(length)

    def stream(self, start: int, length: int) -> Iterator[bytes]:
        if start > _SKIPPABLE or start + length != self.size:
            return self._random_access().stream(start, length)
        return self._inflate(start) if self._stored is None else self._checked(self._stored, start)

    def runs(self, starts: range, length: int) -> bytes:
        return self._random_access().runs(starts, length)

    def _random_access(self) -> FileRegion:
        if self._stored is None:
            return self._archive.inflated(self)
        if not self._verified:
            for _ in self._checked(self._stored, 0):
                pass
        return self._stored

    def _checked(self, stored: FileRegion, start: int) -> Iterator[bytes]:
        crc = crc32(stored.read(0, start)) if start else 0
        for chunk in stored.stream(start, self.size - start):
            crc = crc32(chunk, crc)
            yield chunk
        if crc != self._info.CRC and self._archive.has_crcs:
            raise self._damaged()
        self._verified = True

    def _inflate(self, start: int) -> Iterator[bytes]:
        self._archive.region.read(0, 1)  # fails clearly on a closed checkpoint
        try:
            with self._archive.zip.open(self._info) as file:
                file.read(start)
                for at in range(start, self.size, CHUNK_BYTES):
                    if len(chunk := file.read(CHUNK_BYTES)) != min(CHUNK_BYTES, self.size - at):
                        raise self._damaged()
                    yield chunk
        except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError) as error:
            raise self._damaged() from error

    def _damaged(self) -> BadInput:
        return BadInput(
            f"{self._archive.region.file.name}: {self._info.filename!r} fails its CRC check: the file is damaged. "
            "Download or copy it again."
        )


class _Directory(NamedTuple):
    members: int
    start: int  # of the whole archive in its region
    end: int


def last_archive(region: FileRegion) -> tuple[int, int]:
    """Where the last of the archives in a region starts and ends."""
    return _directory(region)[1:]


def _directory(region: FileRegion) -> _Directory:
    """zipfile parses the whole directory at once, so its size is judged first."""
    length = min(region.size, (1 << 16) + 128)
    tail = region.read(region.size - length, length)
    end = tail.rfind(b"PK\x05\x06")
    if end < 0 or end + 22 > len(tail):
        raise BadInput(f"the zip archive has no directory at its end: {CUT_SHORT}")
    count, size, offset, comment = struct.unpack_from("<HIIH", tail, end + 10)
    directory_end = region.size - length + end
    archive_end = min(region.size, directory_end + 22 + comment)
    if end >= 76 and tail.startswith(b"PK\x06\x06", end - 76):
        count, size, offset = struct.unpack_from("<QQQ", tail, end - 76 + 32)
        directory_end -= 76
    limits.check_count(count, spare=16)
    limits.check_header(size, "zip directory")
    if directory_end < size + offset:
        raise BadInput(f"the zip archive is shorter than its directory says: {CUT_SHORT}")
    return _Directory(count, directory_end - size - offset, archive_end)


def add_member(archive: zipfile.ZipFile, name: str, size: int, chunks: Iterable[bytes]) -> None:
    """Uncompressed, dated 1980 so that equal input gives equal bytes, and aligned so that it can be memory-mapped."""
    info = zipfile.ZipInfo(name)
    if info.filename != name or len(name.encode()) > 0xFFFF:
        raise BadInput(f"a zip archive can't hold the name {name[:80]!r}")
    large = size >= 1 << 30
    data_start = archive.start_dir + _LOCAL_HEADER + len(name.encode()) + 4 + (20 if large else 0)
    padding = -data_start % _ALIGNMENT
    info.extra = struct.pack("<2sH", b"FB", padding) + b"Z" * padding
    with archive.open(info, "w", force_zip64=large) as member:
        for chunk in chunks:
            member.write(chunk)
