"""Replaces an output of several files: an index with its shards, or a graph with its side files."""

import filecmp
import mmap
import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from zoo.checkpoints import table
from zoo.checkpoints.formats import shards
from zoo.checkpoints.io import atomic
from zoo.checkpoints.parsing import open_part
from zoo.checkpoints.reading import format_of
from zoo.errors import BadInput, ZooError

# An index or a graph may also name a file that is a checkpoint in its own right.
_ONLY_A_PART = re.compile(r".*-\d+-of-\d+.*|.*[._]data")


def check(outputs: Collection[Path], force: bool, read: Iterable[Path] = ()) -> None:
    """`outputs` lie in one folder, and each is to be replaced or removed."""
    read = list(read) if any(map(os.path.lexists, outputs)) else []
    for path in outputs:
        atomic.check_destination(path, force, read)
    for path in own_parts(outputs) if read else ():
        atomic.check_destination(path, force, read)


def publish(staged: Path, names: list[str], outputs: list[Path], force: bool) -> list[Path]:
    """Moves the files in. The first names the others, and goes last: a kill leaves the earlier set or the new one."""
    folder = outputs[0].parent
    written = [folder / name for name in names]
    with atomic.locked(folder):
        check(outputs, force)
        earlier = [*outputs, *own_parts(outputs)]
        for path in written:
            if path not in earlier and path.exists() and not filecmp.cmp(path, staged / path.name, shallow=False):
                raise BadInput(f"{path} is in the way, and is not part of {outputs[0].name}. Move it away.")
        for path in reversed(written):
            atomic.publish(staged / path.name, path)
        for path in earlier:
            if path not in written:
                path.unlink(missing_ok=True)
    return written


def own_parts(outputs: Collection[Path]) -> list[Path]:
    """The files that `outputs` name, less those that a copy or another version beside them names too."""
    parts = {part for path in outputs for part in named_by(path) if _ONLY_A_PART.fullmatch(part.name)}
    for folder in {path.parent for path in outputs} if parts else ():
        follows = {path.resolve() for path in outputs if not path.is_symlink()}  # A link will mean the new file.
        for other in folder.iterdir():
            if other not in outputs and other.is_file() and other.resolve() not in follows:
                parts -= _needed_by(other, parts)
    return sorted(part for part in parts if part.is_file())


def named_by(path: Path) -> list[Path]:
    """Empty for a file that names no other, or that can't be read."""
    with suppress(ZooError):
        kind = format_of(path) if path.is_file() else None
        if kind == "shards":
            return [path.parent / name for name in shards.named_by(path)]
        if kind == table.ONNX:
            with open_part(path) as graph:
                return graph.paths[1:]
    return []


def _needed_by(path: Path, parts: set[Path]) -> set[Path]:
    """A graph is searched, not parsed: one that zoo can't read may still run."""
    with suppress(ZooError):
        if format_of(path) == table.ONNX:
            with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as graph:
                return {part for part in parts if graph.find(os.fsencode(part.name)) >= 0}
    return set(named_by(path))
