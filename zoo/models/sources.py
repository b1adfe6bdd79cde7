"""Tells what a SOURCE is, and opens those that are files."""

import os
from pathlib import Path

from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.reading import locate, open_path
from zoo.errors import BadInput

Source = str | os.PathLike[str]


def is_url(source: Source) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def is_model(source: Source) -> bool:
    """A path object is always a path. Text that is both a model's name and a file's is refused, not guessed."""
    if not isinstance(source, str) or is_url(source):
        return False
    from zoo.models.registry import names_a_model

    if not names_a_model(source):
        return False
    if os.path.lexists(source) and _holds_checkpoint(Path(source)):
        raise BadInput(
            f"{source!r} is both a model and a file or folder here. Write ./{source} for the file, "
            "or run from another folder for the model."
        )
    return True


def local_path(source: Source) -> Path:
    if is_url(source):
        from zoo.models.download import download

        return download(str(source))
    path = locate(Path(source).expanduser())
    if not path.exists():
        from zoo.models.registry import suggestion

        if path.suffix or path.name != str(source):
            raise BadInput(f"{source}: no such file or folder")
        raise BadInput(f"{source}: no such file, folder or model.{suggestion(str(source))}")
    return path


def open_file_source(source: Source, key: str | None = None) -> Checkpoint:
    return open_path(local_path(source), key)


def label(source: Source) -> str:
    """What provenance and reports call a source: no folders of this machine, and no secrets."""
    if is_url(source):
        from zoo.models.download import public_form

        return public_form(str(source))
    return os.path.basename(os.path.abspath(source))


def _holds_checkpoint(path: Path) -> bool:
    try:
        return locate(path).is_file()
    except BadInput:
        return False
