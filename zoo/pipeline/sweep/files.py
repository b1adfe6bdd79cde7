"""The local files that a job reads."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from zoo.checkpoints.huggingface.model_files import is_companion
from zoo.checkpoints.reading import locate, open_file
from zoo.checkpoints.replacing import named_by
from zoo.errors import BadInput
from zoo.models import registry, sources
from zoo.models.onnx.finding import folder_of

PATH_OPTIONS = ("checkpoint", "candidate", "map_file", "inputs", "expect", "data")
_GRAPH_FILES = ("*-symbol.json", "*predict*.pb")  # They say how a ported checkpoint's batch norm was set.


def files_of(option: str, value: str) -> list[Path]:
    """With the shards, side files and graphs that go with a checkpoint. Empty for a URL or a model's name."""
    path = Path(value).expanduser()
    if sources.is_url(value) or (not path.exists() and not locate(path).exists()):
        return []
    if path.is_dir():
        return sorted(member for member in path.rglob("*") if member.is_file())
    found = [locate(path)]
    if option == "model":  # A graph's tokenizer or processor lies beside it.
        return [*found, *named_by(path), *sorted(one for one in folder_of(path).iterdir() if is_companion(one.name))]
    if option != "map_file":
        with suppress(BadInput), open_file(found[0]) as checkpoint:
            found = checkpoint.paths
            if checkpoint.format in ("mxnet", "caffe2"):
                found += [graph for pattern in _GRAPH_FILES for graph in sorted(path.parent.glob(pattern))]
    return found


def factory_folder(model: str) -> Path | None:
    """The folder in which a factory's own code is found, unless it is an installed package."""
    if not registry.names_a_model(model) or ":" not in model or registry.resolve(model).library != "factory":
        return None
    home = model.rpartition(":")[0]
    if home.lower().endswith(".py"):
        return Path(home).expanduser().parent
    top = home.partition(".")[0]
    return Path() if Path(f"{top}.py").is_file() or any(Path(top).glob("*.py")) else None


def python_files(folder: Path, depth: int = 0) -> Iterator[Path]:
    """What can be imported from a folder: its modules and packages, and the folders of modules right inside it."""
    for path in sorted(folder.iterdir()):
        if path.is_file() and path.suffix.lower() == ".py":
            yield path
        elif path.is_dir() and path.name.isidentifier() and (not depth or (path / "__init__.py").exists()):
            yield from python_files(path, depth + 1)
