"""A model folder is made beside its destination, and takes its name only when it is whole."""

import filecmp
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from zoo.checkpoints import replacing
from zoo.checkpoints.checkpoint import listing
from zoo.checkpoints.huggingface import model_files
from zoo.checkpoints.huggingface.configs import ADAPTER_FILE
from zoo.checkpoints.io import atomic
from zoo.checkpoints.io.paths import in_any_case
from zoo.errors import BadInput, warn

_ADVICE = "Move that away, or write to another folder."


def check_destination(dest: Path, force: bool, sources: Iterable[Path] = ()) -> None:
    place = dest.resolve()
    if not place.parent.is_dir():
        raise BadInput(f"{dest}: there is no folder {dest.parent}")
    if not place.exists():
        return
    if not place.is_dir():
        raise BadInput(f"{dest} is a file: name a folder to write")
    inodes = {_identity(path) for path in (*place.glob("*"), *place.glob("*/*")) if path.is_file()}
    for path in filter(Path.exists, sources) if inodes else ():
        if _identity(path) in inodes or any(at.is_relative_to(place) for at in (path.resolve(), path.parent.resolve())):
            raise BadInput(f"{dest} holds the source {path}, or a link to it: write to another folder")
    if Path.cwd().is_relative_to(place):
        raise BadInput(f"{dest} would be replaced as a whole, and it holds the current folder: name a new one in it")
    if any(place.iterdir()) and not force:
        raise BadInput(f"{dest} exists. Add --force to replace the model in it.")
    _strangers(dest)


@contextmanager
def staged_folder(dest: Path, force: bool) -> Iterator[Path]:
    """An empty folder, which replaces `dest` if the block ends without an error. Files that are no model's stay."""
    check_destination(dest, force)
    place = dest.resolve()  # A link goes on pointing at the model.
    with atomic.staging(place) as private:
        staged = private / "new"
        staged.mkdir()
        yield staged
        for path in (*staged.rglob("*"), staged):
            atomic.flush(path)
        with atomic.locked(place.parent):
            check_destination(dest, force)
            if place.exists():
                kept = _carry_over(dest, staged)
                _swap(staged, place, private)
                if kept:
                    warn(f"{dest}: kept what is not part of a model: {listing(kept)}")
            else:
                staged.rename(place)
            atomic.flush(place.parent)


def _identity(path: Path) -> tuple[int, int]:
    found = path.stat()
    return found.st_dev, found.st_ino


def _strangers(dest: Path) -> list[str]:
    """The files that are not the model's, and stay. Other folders, which may be of any size, are refused."""
    index = in_any_case(dest, model_files.MODULES)
    modules = model_files.module_folders(index) if index.is_file() else []
    graphs = [f"{model_files.GRAPHS}/{path.name}" for path in dest.glob(f"{model_files.GRAPHS}/*")]
    has_its_graphs = bool(model_files.main_weights(graphs)) and not model_files.main_weights(os.listdir(dest))
    folders: list[str] = []
    files: list[str] = []
    for path in sorted(dest.iterdir()):
        if not path.is_dir() or path.is_symlink():
            files.append(path.name)
        elif path.name in (*modules, model_files.TEMPLATES, *[model_files.GRAPHS] * has_its_graphs):
            for inner in sorted(path.iterdir()):
                (folders if inner.is_dir() else files).append(f"{path.name}/{inner.name}")
        else:
            folders.append(path.name)
    if folders:
        names = listing([f"{name}/" for name in folders])
        raise BadInput(f"{dest} holds {names}, which is not part of a model, so --force won't replace it. {_ADVICE}")
    own = _of_the_model(dest, files, modules)
    strangers = [name for name in files if name not in own]
    if misleading := [name for name in strangers if _would_be_loaded(name)]:
        raise BadInput(
            f"{dest} holds {listing(misleading)}, which is not part of a model that --force replaces, "
            f"and which loaders would take for part of the new one. {_ADVICE}"
        )
    return strangers


def _of_the_model(dest: Path, files: list[str], modules: list[str]) -> set[str]:
    weights = model_files.main_weights(files)
    if not (weights and in_any_case(dest, model_files.CONFIG).is_file()):  # Other programs have a config.json too.
        return set()
    parts = [path.relative_to(dest).as_posix() for path in replacing.own_parts([dest / name for name in weights])]
    others = [name for name in files if model_files.is_companion(name) or model_files.is_of_a_module(name, modules)]
    return {*weights, *parts, *others}


def _would_be_loaded(name: str) -> bool:
    return model_files.is_loaded_as_weights(name) or model_files.is_companion(name) or name.lower() == ADAPTER_FILE


def _carry_over(dest: Path, staged: Path) -> list[str]:
    kept = []
    for name in _strangers(dest):
        old, new = dest / name, staged / name
        if new.exists() and filecmp.cmp(old, new, shallow=False):
            continue
        if new.exists():
            raise BadInput(f"{old} is not part of a model that --force replaces, and is in the way. {_ADVICE}")
        new.parent.mkdir(exist_ok=True)
        try:
            os.link(old, new, follow_symlinks=False)
        except OSError:  # Some file systems have no hard links.
            shutil.copy2(old, new, follow_symlinks=False)
            atomic.flush(new)
        kept.append(name)
    return kept


def _swap(staged: Path, place: Path, private: Path) -> None:
    """A kill between the two steps leaves the earlier folder under a name that no later run clears."""
    shutil.copymode(place, staged)
    earlier = place.with_name(f"{place.name[:100]}.zoo-earlier-{os.urandom(4).hex()}")
    try:
        place.rename(earlier)
        staged.rename(place)
    finally:
        if earlier.exists():
            earlier.rename(private / "earlier" if place.exists() else place)
