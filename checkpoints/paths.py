"""Files that another file names."""

from pathlib import Path, PureWindowsPath

from zoo.errors import BadInput

INDEX_SUFFIX = ".index.json"


def beside(owner: Path, name: str, what: str) -> Path:
    """The name is judged, not where it leads: a hub's cache is made of links to another folder."""
    parsed = PureWindowsPath(name)  # reads both kinds of separator
    if not parsed.parts or parsed.anchor or ".." in parsed.parts or "\0" in name:
        raise BadInput(f"it names the {what} {name!r}, which is outside its folder")
    path = owner.parent.joinpath(*parsed.parts)
    if not path.is_file():
        raise BadInput(f"its {what} {name} is missing from {owner.parent}")
    return path


def index_path(dest: Path) -> Path:
    return dest.with_name(dest.name + INDEX_SUFFIX)
