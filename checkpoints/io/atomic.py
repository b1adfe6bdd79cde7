"""Every output is made in a hidden folder beside its destination, and moved there only when it is whole."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from zoo.errors import BadInput, from_os_error

_SUFFIX = ".zoo-partial"


def check_destination(dest: Path, force: bool, sources: Iterable[Path] = ()) -> None:
    if not dest.parent.is_dir():
        raise BadInput(f"{dest}: there is no folder {dest.parent}")
    if dest.exists():
        if not dest.is_file():
            raise BadInput(f"{dest} is {'a folder' if dest.is_dir() else 'not a plain file'}: name a file to write")
        if any(dest.samefile(source) for source in sources):
            raise BadInput(f"{dest} is a source of this run, or a link to one: write to another name")
    if os.path.lexists(dest) and not force:
        raise BadInput(f"{dest} exists. Add --force to replace it.")


@contextmanager
def staging(dest: Path) -> Iterator[Path]:
    """A private folder beside `dest`. It is locked while in use, which tells it from a killed run's leftovers."""
    folder = dest.parent / f".{os.urandom(6).hex()}{_SUFFIX}"
    lock = None
    try:
        with locked(dest.parent):
            _clear_leftovers(dest.parent)
            folder.mkdir()
            lock = _try_lock(folder)
        yield folder
    except OSError as error:
        ours = error.filename is None or _SUFFIX in str(error.filename)
        raise from_os_error(error, f"can't write {dest}" if ours else None) from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if lock is not None:
            os.close(lock)


@contextmanager
def atomic_output(dest: Path) -> Iterator[Path]:
    """A path to write, which replaces `dest` if the block ends without an error."""
    with staging(dest) as folder:
        yield folder / dest.name
        publish(folder / dest.name, dest)


def write_text(dest: Path, text: str) -> None:
    with atomic_output(dest) as path:
        path.write_text(text, encoding="utf-8", errors="backslashreplace")


def publish(staged: Path, dest: Path) -> None:
    flush(staged)
    if dest.is_file() and not dest.is_symlink():
        shutil.copymode(dest, staged)
    os.replace(staged, dest)
    flush(dest.parent)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some file systems can't sync a folder.
            raise
    finally:
        os.close(descriptor)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Take turns with other zoo processes that change this folder."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems have no locks; one writer needs none.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _try_lock(folder: Path) -> int | None:
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError:
        return None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        return None
    return descriptor


def _clear_leftovers(parent: Path) -> None:
    for leftover in parent.glob(f".*{_SUFFIX}"):
        if (lock := _try_lock(leftover)) is not None:
            shutil.rmtree(leftover, ignore_errors=True)
            os.close(lock)
