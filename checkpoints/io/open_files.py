"""Reads from open files, and notices when another program writes to one meanwhile."""

import os
from contextlib import suppress
from typing import BinaryIO
from weakref import WeakKeyDictionary

from zoo.errors import BadInput


class Changed(BadInput):
    """What was read so far may be of one version, and the rest of another."""


class Watch:
    """How a file was when it was first read. A write sets the file's times before its bytes can be seen."""

    __slots__ = ("_seen", "_was_named")

    def __init__(self, file: BinaryIO) -> None:
        self._seen = os.fstat(file.fileno())
        self._was_named = _has_its_name(file, self._seen)

    @property
    def size(self) -> int:
        return self._seen.st_size

    def check(self, file: BinaryIO) -> None:
        now, seen = os.fstat(file.fileno()), self._seen
        if now.st_mtime_ns == seen.st_mtime_ns and now.st_size == seen.st_size:
            if now.st_ctime_ns == seen.st_ctime_ns:
                return
            # A writer may put the time of modification back. But renaming, linking and chmod harm nothing.
            is_named = _has_its_name(file, now)
            if (
                not (is_named and self._was_named) or now[:1] + now[3:6] != seen[:1] + seen[3:6]
            ):  # mode, links and owners
                self._seen, self._was_named = now, is_named
                return
        raise changed(file, shrank=now.st_size < seen.st_size)


_watches: WeakKeyDictionary[BinaryIO, Watch] = WeakKeyDictionary()


def watch(file: BinaryIO) -> Watch:
    if file not in _watches:
        _watches[file] = Watch(file)
    return _watches[file]


def changed(file: BinaryIO, shrank: bool) -> Changed:
    return Changed(
        f"{file.name}: the file {'shrank' if shrank else 'changed'} while it was being read. "
        "Try again once nothing writes to it."
    )


def _has_its_name(file: BinaryIO, status: os.stat_result) -> bool:
    with suppress(OSError):
        return os.path.samestat(os.stat(file.name), status)
    return False
