"""A zip, tar or compressed file around a checkpoint. It is unpacked into temporary files, and read as a folder is."""

import errno
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path, PurePosixPath

from zoo.checkpoints import limits, table
from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.huggingface import configs
from zoo.checkpoints.io.paths import inside
from zoo.checkpoints.io.regions import FileRegion
from zoo.checkpoints.io.zips import Member
from zoo.checkpoints.parsing import read_region
from zoo.checkpoints.pickles.weights import NoTensors
from zoo.checkpoints.reading import open_source
from zoo.errors import BadInput, Unavailable, ZooError

_LITTER = re.compile(r"(^|/)(__MACOSX/|\._|\.DS_Store$)")
_depth = ContextVar("archives around this one", default=0)


def named_like_weights(name: str) -> bool:
    return name.lower().endswith(table.WEIGHT_SUFFIXES) and not _LITTER.search(name)


def read_members(members: Mapping[str, FileRegion | Member], key: str | None, kind: str) -> Checkpoint:
    for name in members:
        inside(Path(), name, "member")
    wanted = {str(PurePosixPath(name)): member for name, member in members.items() if not _LITTER.search(name)}
    readers = {name: table.recognise(_head(member)) for name, member in wanted.items()}
    found = {name: reader.name for name, reader in readers.items() if reader and reader.name != "shards"}
    if not found:
        raise NoTensors(f"it is a {kind} archive of {listing(list(members)) or 'nothing'}, with no checkpoint in it")
    (first, format), *others = found.items()
    alone = not others and not any(
        PurePosixPath(name).name.lower() in configs.FILES or ".index." in name for name in wanted
    )
    if alone and format in ("zip", "torch-stream") and isinstance(region := wanted[first], FileRegion):
        with _nested():  # as in a .nemo file, which needs no copy
            checkpoint, used = read_region(region, key), {first}
    else:
        checkpoint, used = unpacked({name: source.stream(0, source.size) for name, source in wanted.items()}, key)
    told = set(checkpoint.skipped)
    rest = [name for name in wanted if name not in used and PurePosixPath(name).name not in told]
    checkpoint.skip(rest, f"left out other members of the {kind} archive")
    return checkpoint


def unpacked(files: Mapping[str, Iterable[bytes]], key: str | None) -> tuple[Checkpoint, set[str]]:
    """The checkpoint, and the names that it was read from. They stay open, and have no name on the disk."""
    with _nested(), tempfile.TemporaryDirectory(prefix="zoo-") as temporary:
        top = start = Path(temporary)
        for name, chunks in files.items():
            _write(inside(top, name, "member"), chunks)
        while len(inner := _leading_to_weights(start)) == 1 and inner[0].is_dir():
            start = inner[0]

        def without_folder(text: str) -> str:
            return text.replace(f"{top}/", "").replace(str(top), "the archive")

        try:
            checkpoint = open_source(top / next(iter(files)) if len(files) == 1 else start, key)
        except ZooError as error:
            error.args = (without_folder(str(error)),)
            raise
    used = {str(path.relative_to(top)) for path in checkpoint.paths}
    checkpoint.warnings = [without_folder(message) for message in checkpoint.warnings]
    checkpoint.unpacked, checkpoint.files = checkpoint.unpacked + checkpoint.files, []
    return checkpoint, used


def _leading_to_weights(folder: Path) -> list[Path]:
    """A note beside the one folder of an archive does not make the top the checkpoint."""
    return [
        path
        for path in folder.iterdir()
        if path.is_dir() or not re.search(r"(?i)\.(txt|md|pdf)$|^licen[sc]e", path.name)
    ]


def _write(path: Path, chunks: Iterable[bytes]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "xb") as file:
            file.writelines(chunks)
    except (FileExistsError, NotADirectoryError):
        raise BadInput(f"the archive holds two members named {path.name!r}") from None
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise Unavailable(f"there is no room to unpack it in {tempfile.gettempdir()}. Set TMPDIR.") from error
        raise


def _head(member: FileRegion | Member) -> bytes:
    length = min(table.HEAD_BYTES, member.size)
    return member.head(length) if isinstance(member, Member) else member.read(0, length)


@contextmanager
def _nested() -> Iterator[None]:
    if _depth.get() >= limits.ARCHIVES:
        raise BadInput(f"it has archives in archives, past the limit of {limits.ARCHIVES}")
    token = _depth.set(_depth.get() + 1)
    try:
        yield
    finally:
        _depth.reset(token)
