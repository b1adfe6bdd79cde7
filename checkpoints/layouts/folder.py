"""Which of a folder's files is its checkpoint, and what else the folder holds."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from zoo.checkpoints.checkpoint import listing
from zoo.checkpoints.formats import shards
from zoo.checkpoints.huggingface import model_files
from zoo.checkpoints.io.paths import in_any_case, inside
from zoo.checkpoints.io.regions import FileRegion
from zoo.checkpoints.layouts import table
from zoo.checkpoints.parsing import file_format, naming, open_part
from zoo.checkpoints.pickles.weights import NoTensors
from zoo.checkpoints.table import WEIGHT_SUFFIXES
from zoo.errors import BadInput

# What trainers leave beside the weights.
_TRAINING_FILES = re.compile(
    r"(optim|optimizer|scheduler|scaler|training_args|rng_state|random_states|extra_state)[._\d]|.*\.pdopt$", re.I
)
# The names under which a hub's repository holds one model several times, in the order that its libraries prefer.
_HUB_NAMES = (
    *(f"{stem}.safetensors" for stem in ("model", "diffusion_pytorch_model", "adapter_model")),
    *(f"{stem}.bin" for stem in ("pytorch_model", "diffusion_pytorch_model", "adapter_model")),
    *("tf_model.h5", "flax_model.msgpack", "diffusion_flax_model.msgpack"),
)
_EXPORTS = ("gguf", "hdf5", "flax", "compressed")  # They count only where nothing else does.
_NUMBERED = re.compile(r"-\d+-of-\d+")
RANK_IN_NAME = re.compile(r"(?i)((?:rank|consolidated|(?<![a-z])[tm]p)[._-]?)(\d+)")


class NoCheckpoint(BadInput):
    pass


def checkpoint_in(folder: Path) -> Path:
    """A file, or the one folder inside that holds a layout."""
    files = sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))
    formats = {path: file_format(path) for path in files if not _TRAINING_FILES.match(path.name)}
    indexes, shard_names = _indexes([path for path, name in formats.items() if name == "shards"])
    others = [path for path, name in formats.items() if name not in (None, "shards") and path.name not in shard_names]
    numbered = [path for path in others if _NUMBERED.search(path.name) and formats[path] != "gguf"]
    if numbered and not indexes:
        raise BadInput(f"{folder} holds shards, such as {numbered[0].name}, and no index: the set is incomplete")
    sets: dict[str, Path] = {}  # The first file of a split or a run of ranks finds the rest.
    for path in (path for path in others if path not in numbered):
        sets.setdefault(RANK_IN_NAME.sub(r"\1", _NUMBERED.sub("-of-", path.name)), path)
    found = _preferred(indexes + list(sets.values()))
    found = [path for path in found if formats[path] not in _EXPORTS] or found
    if len(found) > 1:  # Notes, graphs and other pickles are no rivals of a checkpoint.
        found = [path for path in found if path in indexes or _may_hold_weights(path)]
    # With nothing readable, opening the file that should have been the weights says what is wrong with it.
    found = found or [path for path in formats if path.suffix.lower() in WEIGHT_SUFFIXES][:1] or _inner_layout(folder)
    found = found or [path for path in [folder / model_files.GRAPHS / "model.onnx"] if path.is_file()]
    if not found:
        inner = listing(_folders_with_weights(folder, ()), 12)
        raise NoCheckpoint(f"{folder} holds no checkpoint" + (f" of its own. Name one of {inner}" if inner else ""))
    if len(found) > 1:
        raise BadInput(f"{folder} holds several checkpoints: {listing([path.name for path in found], 12)}. Name one.")
    _refuse_broken_original(found[0], formats)
    return found[0]


def left_out(folder: Path, used: Collection[Path]) -> list[str]:
    """The files and folders that look like weights, and that were not read."""
    read = set(used)
    files = [
        path
        for path in sorted(folder.iterdir())
        if path.is_file() and path not in read and not path.name.startswith(".")
    ]
    names = [
        path.name
        for path in files
        if path.suffix.lower() in WEIGHT_SUFFIXES or file_format(path) not in (None, "shards")
    ]
    return names + _folders_with_weights(folder, read)


def _folders_with_weights(folder: Path, read: Collection[Path]) -> list[str]:
    entered = {parent for path in read for parent in path.parents}
    inner = (path for path in sorted(folder.iterdir()) if path.is_dir() and not path.name.startswith("."))
    return [f"{path.name}/" for path in inner if path not in entered and _has_weights(path, 2)]


def _has_weights(folder: Path, depth: int) -> bool:
    if not os.access(folder, os.R_OK | os.X_OK):
        return False
    return any(
        path.suffix.lower() in WEIGHT_SUFFIXES or (depth > 1 and path.is_dir() and _has_weights(path, depth - 1))
        for path in folder.iterdir()
    )


def _indexes(candidates: list[Path]) -> tuple[list[Path], set[str]]:
    indexes, shard_names = [], set[str]()
    for path in candidates:
        try:
            with naming(path), open(path, "rb") as file:
                shard_names |= shards.shard_names(shards.read_index(FileRegion(file)))
            indexes.append(path)
        except BadInput:
            if ".index." in path.name.lower():
                raise
    return indexes, shard_names


def _hub_name(path: Path) -> tuple[bool, int] | None:
    """Whether it is a variant, such as model.fp16.safetensors, and its place among the hub's names."""
    parts = path.name.lower().split(".")
    if parts[-1] == "json" and "index" in parts:
        parts = [part for part in parts[:-1] if part != "index"]
    for place, name in enumerate(_HUB_NAMES):
        stem, suffix = name.split(".")
        if parts[0] == stem and suffix in parts[1:] and len(parts) <= 3:
            return len(parts) == 3, place
    return None


def _preferred(found: list[Path]) -> list[Path]:
    """An adapter beside a model is another checkpoint, not another copy."""
    ranks = {path: rank for path in found if (rank := _hub_name(path))}
    if len({path.name.lower().startswith("adapter") for path in ranks}) > 1:
        return found
    return [path for path in found if path not in ranks or ranks[path] == min(ranks.values())]


def _refuse_broken_original(chosen: Path, formats: dict[Path, str | None]) -> None:
    """A variant or an export must not stand in for the model's own file because that failed to download."""
    rank = _hub_name(chosen)
    for path, format in formats.items():
        is_variant = rank is not None and rank[0]
        if format is None and path != chosen and is_variant and path.name.lower() in _HUB_NAMES:
            open_part(path).close()


def _inner_layout(folder: Path) -> list[Path]:
    if (
        latest := in_any_case(folder, "latest")
    ).is_file() and latest.stat().st_size < 1000:  # DeepSpeed's pointer to a step
        name = latest.read_text("utf-8-sig", "replace").strip()
        if not (step := inside(folder, name, "step")).is_dir():
            raise BadInput(f"{latest} names the step {name}, which is missing")
        return [step]
    inner = [folder / name for name in _folders_with_weights(folder, ())]
    if len(ranks := [path for path in inner if RANK_IN_NAME.search(path.name)]) > 1:
        raise BadInput(
            f"{folder} holds {listing([path.name for path in ranks])}: the ranks of a model-parallel run, whose "
            "slices lie along axes that nothing records. Merge them with the library that wrote them."
        )
    return inner if len(inner) == 1 and table.recognise(inner[0]) else []


def _may_hold_weights(path: Path) -> bool:
    try:
        with open_part(path) as checkpoint:
            return bool(checkpoint)
    except BadInput as error:
        return not (isinstance(error, NoTensors) or re.search("no (trained )?(tensors|weights)", str(error)))
