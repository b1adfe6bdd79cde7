"""The local files that a run reads, none of which it may replace."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from zoo.checkpoints.reading import locate, open_source
from zoo.checkpoints.replacing import named_by
from zoo.checkpoints.table import WEIGHT_SUFFIXES
from zoo.errors import ZooError
from zoo.models import pretrained, registry, sources
from zoo.models.companions import companions_in

_OPTIONS = ("model", "base", "checkpoint", "candidate", "inputs", "expect", "map_file")


def read_files(source: object, options: object) -> Iterator[Path]:
    """Lazily, as they matter only where a destination exists. What can't be read is left for the run to report."""
    given = {"source": source} | {name: getattr(options, name, None) for name in _OPTIONS}
    has_other_weights = given["checkpoint"] or getattr(options, "random_weights", False)
    for name, value in given.items():
        if isinstance(value, str | os.PathLike) and not sources.is_url(value):
            is_pulled = name == "base" or (name == "source" and not has_other_weights)
            with suppress(ZooError, OSError):
                found = _of_model(str(value), is_pulled) if sources.is_model(value) else _of_path(Path(value))
                yield from filter(Path.exists, found)
    if data := getattr(options, "data", None):
        place = Path(data).expanduser()
        yield from (path for path in (place, *place.rglob("*")) if path.is_file() and _may_be_a_sample(path, place))


def _of_model(name: str, is_pulled: bool) -> Iterator[Path]:
    if (code := Path(name.rpartition(":")[0]).expanduser()).suffix.lower() == ".py":
        yield code
        return
    record = registry.resolve(name)
    is_a_folder = record.library in ("hf", "diffusers") and Path(record.architecture).is_dir()
    if is_a_folder or (is_pulled and pretrained.is_cached(record)):
        yield from _of_path(pretrained.pull(record))
        yield from companions_in(Path(record.architecture)).files.values() if record.library == "diffusers" else ()


def _of_path(path: Path) -> Iterator[Path]:
    if (path := path.expanduser()).is_dir():
        yield from companions_in(path).files.values()
        with open_source(path) as checkpoint:
            yield from checkpoint.paths
    else:  # Opening an archive would unpack it.
        yield from (found := locate(path), *named_by(found))


def _may_be_a_sample(path: Path, data: Path) -> bool:
    """An earlier output may lie among the samples."""
    return path == data or not any(suffix.lower() in WEIGHT_SUFFIXES for suffix in path.suffixes)
