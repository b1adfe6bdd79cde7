"""Files that another file names."""

import os
import resource
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from zoo.errors import BadInput

INDEX_SUFFIX = ".index.json"


class Missing(BadInput):
    """A file that another one names is not there."""

    path: Path


def beside(owner: Path, name: str, what: str) -> Path:
    """The name is judged, not where it leads: a hub's cache is made of links to another folder."""
    path = inside(owner.parent, name, what)
    if not path.is_file():
        error = Missing(f"its {what} {name} is missing from {owner.parent}")
        error.path = path
        raise error
    return path


def in_any_case(folder: Path, name: str) -> Path:
    """For a name in lower case. The file may be absent."""
    if not (folder / name).exists():
        with suppress(OSError):  # A folder that can't be listed may still let its files be read.
            name = min((other for other in os.listdir(folder) if other.lower() == name), default=name)
    return folder / name


def inside(folder: Path, name: str, what: str) -> Path:
    parsed = PureWindowsPath(name)  # reads both kinds of separator
    if not parsed.parts or parsed.anchor or ".." in parsed.parts or "\0" in name:
        raise BadInput(f"it names the {what} {name!r}, which is outside its folder")
    return folder.joinpath(*parsed.parts)


def allow_open_files(count: int) -> None:
    """A checkpoint keeps its files open, and a large run has more of them than the usual soft limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and count > soft // 4:
        wanted = soft + 2 * count
        with suppress(ValueError, OSError):  # Opening will then say what is wrong.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


def index_path(dest: Path) -> Path:
    return dest.with_name(dest.name + INDEX_SUFFIX)
