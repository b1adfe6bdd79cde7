"""Tells what a SOURCE is, and opens those that are files."""

import os
from pathlib import Path

from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.huggingface.model_files import CONFIG
from zoo.checkpoints.io.paths import in_any_case
from zoo.checkpoints.reading import format_of, locate, open_path
from zoo.checkpoints.table import ONNX, WEIGHT_SUFFIXES
from zoo.errors import BadInput
from zoo.models.registry import names_a_model, suggestion
from zoo.redaction import public_address

Source = str | os.PathLike[str]


def is_url(source: Source) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def is_model(source: Source) -> bool:
    """A path object is always a path. Text that is both a model's name and a file's is refused, not guessed."""
    if not isinstance(source, str) or is_url(source) or not names_a_model(source):
        return False
    if os.path.lexists(source) and _holds_checkpoint(Path(source)):
        raise BadInput(
            f"{source!r} is both a model and a file or folder here. Write ./{source} for the file, "
            "or run from another folder for the model."
        )
    return True


def model_in(source: Source) -> str | None:
    """The MODEL that a folder with a config.json and weights stands for."""
    folder = Path(source).expanduser()
    if is_url(source) or not (folder.is_dir() and in_any_case(folder, CONFIG).is_file()):
        return None
    return f"hf:{folder.absolute()}" if local_path(folder) == folder else None


def local_path(source: Source) -> Path:
    """A folder stays one, so that what else it holds is reported, unless it stands for an ONNX file to run."""
    path = existing(source)
    return found if path.is_dir() and format_of(found := locate(path)) == ONNX else path


def existing(source: Source) -> Path:
    if is_url(source):
        from zoo.download.urls import download

        return download(str(source))
    path = Path(source).expanduser()
    path = path if path.exists() else locate(path)
    if not path.exists():
        if path.suffix or path.name != str(source):
            is_a_repo = path.suffix.lower() not in (*WEIGHT_SUFFIXES, ".onnx", ".gguf") and "hf:" in (
                hint := suggestion(str(source))
            )
            raise BadInput(f"{source}: no such file or folder" + (f".{hint}" if is_a_repo else ""))
        raise BadInput(f"{source}: no such file, folder or model.{suggestion(str(source))}")
    return path


def open_file_source(source: Source, key: str | None = None, to_merge: bool = False) -> Checkpoint:
    return open_path(existing(source), key, to_merge)


def label(source: Source) -> str:
    """What provenance and reports call a source: no folders of this machine, and no secrets."""
    if is_url(source):
        return public_address(str(source))
    return os.path.basename(os.path.abspath(source))


def _holds_checkpoint(path: Path) -> bool:
    try:
        return locate(path).exists()
    except BadInput:
        return False
