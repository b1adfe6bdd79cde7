"""Opens a file, an index or a folder as a checkpoint."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from zoo.checkpoints import limits, table
from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.paths import index_path
from zoo.checkpoints.regions import CUT_SHORT, FileRegion
from zoo.errors import BadInput, Unavailable, ZooError, brief, from_os_error, warn

# What trainers leave beside the weights.
_TRAINING_FILES = re.compile(r"(optimizer|scheduler|scaler|training_args|rng_state|random_states)[._\d]", re.I)
_WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".npz", ".onnx", ".params", ".pkl", ".pb")


def open_path(path: Path, key: str | None = None) -> Checkpoint:
    """Open a file or folder, and warn of what was skipped."""
    path = locate(path)
    checkpoint = open_file(path, key)
    for message in checkpoint.warnings:
        warn(f"{path}: {message}")
    return checkpoint


def locate(path: Path) -> Path:
    if path.is_dir():
        return _only_checkpoint_in(path)
    return index_path(path) if not path.exists() and index_path(path).is_file() else path


def open_file(path: Path, key: str | None = None, as_shard: bool = False) -> Checkpoint:
    with _naming(path), ExitStack() as on_failure:
        if path.exists() and not path.is_file():
            raise BadInput("it is not a plain file")
        file = on_failure.enter_context(open(path, "rb"))
        head = os.pread(file.fileno(), table.HEAD_BYTES, 0)
        reader = table.recognise(head)
        if reader is None:
            raise BadInput(table.explain(head))
        if as_shard and reader.name == "shards":
            raise BadInput("it is JSON where a shard should be; perhaps a server's error message")
        checkpoint: Checkpoint = on_failure.enter_context(
            table.format_module(reader.module).read(FileRegion(file), key)
        )
        checkpoint.files.insert(0, file)
        checkpoint.format = checkpoint.format or reader.name
        if key is not None and checkpoint.key is None:
            raise BadInput(f"it has no set of weights under {key!r}. It has one set: leave --key out.")
        if not checkpoint and not as_shard:
            raise BadInput("it holds no tensors")
        limits.check_expansion(checkpoint.nbytes, sum(FileRegion(opened).size for opened in checkpoint.files))
        "".join(checkpoint.entries).encode()  # names that are not Unicode can't be written anywhere
        on_failure.pop_all()
    return checkpoint


def format_of(path: Path) -> str | None:
    with _naming(path), open(path, "rb") as file:
        reader = table.recognise(file.read(table.HEAD_BYTES))
    return reader.name if reader else None


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Parsers trust the structure that they find. Where it lies, they stumble, and that is reported here."""
    try:
        yield
    except ZooError as error:
        if not str(error).startswith(f"{path}: "):
            error.args = (f"{path}: {error}",)
        raise
    except RecursionError:
        raise BadInput(f"{path}: it is nested deeper than the limit of {limits.NESTING} levels") from None
    except MemoryError:
        raise Unavailable(f"{path}: out of memory") from None
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise from_os_error(error) from error
        raise BadInput(f"{path}: its structure is corrupt ({brief(error)}): {CUT_SHORT}") from error


def _only_checkpoint_in(folder: Path) -> Path:
    from zoo.checkpoints.formats.shards import read_index

    files = sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))
    formats = {path: format_of(path) for path in files if not _TRAINING_FILES.match(path.name)}
    indexes, shard_names = [], set()
    for path in (path for path, name in formats.items() if name == "shards"):
        try:
            with _naming(path), open(path, "rb") as file:
                shard_names |= set(read_index(FileRegion(file))["weight_map"].values())
            indexes.append(path)
        except BadInput:
            if ".index." in path.name.lower():
                raise
    others = [path for path, name in formats.items() if name not in (None, "shards") and path.name not in shard_names]
    numbered = [path for path in others if re.search(r"-\d+-of-\d+", path.name)]
    if numbered and not indexes:
        raise BadInput(f"{folder} holds shards, such as {numbered[0].name}, and no index: the set is incomplete")
    found = indexes + [path for path in others if path not in numbered]
    if len(found) > 1:  # Notes, graphs and other pickles are no rivals of a checkpoint.
        found = indexes + [path for path in found if path not in indexes and _may_hold_weights(path)]
    # With nothing readable, opening the file that should have been the weights says what is wrong with it.
    found = found or [path for path in formats if path.suffix.lower() in _WEIGHT_SUFFIXES][:1]
    if len(found) != 1:
        names = listing([path.name for path in found], 12)
        raise BadInput(
            f"{folder} holds several checkpoints: {names}. Name one." if found else f"{folder} holds no checkpoint"
        )
    return found[0]


def _may_hold_weights(path: Path) -> bool:
    try:
        open_file(path).close()
    except BadInput as error:
        return not re.search("no (trained )?(tensors|weights)|zip archive of|tar archive of", str(error))
    return True
