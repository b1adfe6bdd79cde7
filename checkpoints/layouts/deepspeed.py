"""DeepSpeed ZeRO: the float32 masters lie flat in the optimizer files, and the rest is in `model_states`."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.formats.torch_zip import saved_object
from zoo.checkpoints.io.paths import allow_open_files
from zoo.checkpoints.io.regions import FileRegion
from zoo.checkpoints.io.streams import flat_range, joined, viewed
from zoo.checkpoints.parsing import naming
from zoo.checkpoints.pickles.containers import members
from zoo.checkpoints.pickles.subclasses import size_of
from zoo.checkpoints.pickles.tensors import TensorReader
from zoo.checkpoints.pickles.weights import WHOLE_FILE, find_weights
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput

_NAME = re.compile(r"((?:[a-z0-9]+_)?zero_pp_rank_)?(\d*)_?mp_rank_(\d+)_(model|optim)_states\.pt", re.I)
_FLAT_KEYS = {"single_partition_of_fp32_groups": 2, "fp32_flat_groups": 3}  # and the stage, with 2 for 1 too
_NOT_ONE_SAVE = "its flat ZeRO partitions do not fit the parameters' shapes: the files are not from one save"
_EMPTY = Tensor.of_bytes("float32", (0,), b"")
Shapes = dict[str, tuple[int, ...]]


class _File(NamedTuple):
    state: dict[str, Any]
    reader: TensorReader


def read(folder: Path, key: str | None) -> Checkpoint:
    paths = _paths(folder)
    allow_open_files(len(paths["optim"]) + len(paths["model"]))
    files: list[BinaryIO] = []
    with ExitStack() as opened:

        def load(kind: str, rank: int) -> _File:
            if rank not in paths[kind]:
                example = next(iter(paths[kind].values()), None)
                name = (
                    re.sub(r"pp_rank_\d+", f"pp_rank_{rank}", example.name)
                    if example
                    else f"*mp_rank_00_{kind}_states.pt"
                )
                raise BadInput(f"the file of ZeRO rank {rank}, {name}, is missing")
            with naming(paths[kind][rank]):
                files.append(opened.enter_context(open(paths[kind][rank], "rb")))
                state, reader = saved_object(FileRegion(files[-1]))
                return _File(members(state), reader)

        model = load("model", 0)
        checkpoint = find_weights(model.state["module"], model.reader, WHOLE_FILE)
        checkpoint.key = None
        if paths["optim"] or not all(checkpoint.get(name, _EMPTY).size for group in _groups(model) for name in group):
            tensors = _gathered(model, load, set(paths["optim"]))
            checkpoint = _with_masters(checkpoint, tensors, model)
        elif model.state.get("param_shapes"):
            checkpoint.warnings.append(
                "ZeRO's *_optim_states.pt files are missing, so these are not the float32 masters"
            )
        opened.pop_all()
    checkpoint.files, checkpoint.checksummed = files, True
    used = ("module", "param_shapes", "buffer_names", "shared_params", "frozen_param_shapes", "frozen_param_fragments")
    others = [str(name) for name, value in model.state.items() if name not in used and value is not None]
    checkpoint.skip(["the optimizer's state"] * bool(paths["optim"]) + others)
    return checkpoint


def _paths(folder: Path) -> dict[str, dict[int, Path]]:
    """Of the two kinds of file, by rank."""
    paths: dict[str, dict[int, Path]] = {"model": {}, "optim": {}}
    for path in sorted(folder.iterdir()):
        name = _NAME.fullmatch(path.name)
        if (name and int(name[3])) or re.match(r"(layer|expp_rank)_.*_states\.pt", path.name):
            raise BadInput(
                f"{path.name} is from a run with tensor, pipeline or expert parallelism, whose slices lie along axes "
                "that nothing records. Merge them with DeepSpeed's ds_to_universal.py."
            )
        if name and paths[name[4].lower()].setdefault(int(name[2] or 0), path) != path:
            raise BadInput(f"{path.name} is a second file for its rank: the folder holds two saves")
    return paths


def _groups(model: _File) -> list[Shapes]:
    groups = model.state.get("param_shapes") or []
    return [_shapes(group) for group in (groups if type(groups) is list else [groups])]


def _shapes(group: Any) -> Shapes:
    return {name: size_of(size) for name, size in members(group).items()}


def _gathered(model: _File, load: Callable[[str, int], _File], present: set[int]) -> dict[str, Tensor]:
    first = load("optim", 0)
    settings = members(first.state["optimizer_state_dict"])
    counts = settings["partition_count"]
    count = max(counts) if isinstance(counts, list) else counts
    if max(present) >= count:
        raise BadInput(
            f"it has a file for rank {max(present)}, and was saved by {count} ranks: the folder holds two saves"
        )
    flat_key = next((name for name in _FLAT_KEYS if name in settings), None)
    if flat_key is None:
        raise BadInput("its ZeRO optimizer files hold the weights in a form that zoo does not know")
    optimizers = [first, *(load("optim", rank) for rank in range(1, count))]
    flats = [
        [file.reader.read(part) for part in members(file.state["optimizer_state_dict"])[flat_key]]
        for file in optimizers
    ]
    frozen = _shapes(model.state.get("frozen_param_shapes"))
    if _FLAT_KEYS[flat_key] == 2:
        tensors, holders = _cut_by_group(_groups(model), flats, settings.get("param_alignment_paddings")), [model]
    else:
        tensors = _cut_by_parameter(_groups(model), flats)
        holders = [model, *(load("model", rank) for rank in range(1, count if frozen else 0))]
    for name, shape in frozen.items():
        parts = [file.reader.read(members(file.state["frozen_param_fragments"])[name]) for file in holders]
        tensors[name] = _tensor(parts, 0, shape)
    return tensors


def _cut_by_group(groups: list[Shapes], flats: list[list[Tensor]], paddings: Any) -> dict[str, Tensor]:
    """Stages 1 and 2: a group's parameters lie end to end, and that run is cut across the ranks."""
    tensors = {}
    for index, (group, parts) in enumerate(zip(groups, zip(*flats, strict=True), strict=True)):
        start = 0
        for (name, shape), padding in zip(
            group.items(), paddings[index] if paddings else [0] * len(group), strict=True
        ):
            tensors[name] = _tensor(parts, start, shape)
            start += math.prod(shape) + padding
        unit = 2 * len(flats)  # The run is padded to a multiple of this.
        if -(-start // unit) != -(-sum(part.size for part in parts) // unit):
            raise BadInput(_NOT_ONE_SAVE)
    return tensors


def _cut_by_parameter(groups: list[Shapes], flats: list[list[Tensor]]) -> dict[str, Tensor]:
    """Stage 3: each parameter is padded and cut across the ranks, and a rank's shares lie end to end."""
    tensors, start = {}, 0
    for name, shape in (item for group in groups for item in group.items()):
        share = -(-math.prod(shape) // len(flats))
        tensors[name] = _tensor([part for rank in flats for part in flat_range(rank, start, share)], 0, shape)
        start += share
    if any(sum(part.size for part in rank) != start for rank in flats):
        raise BadInput(_NOT_ONE_SAVE)
    return tensors


def _tensor(parts: Sequence[Tensor], start: int, shape: tuple[int, ...]) -> Tensor:
    if not math.prod(shape):
        return viewed(_EMPTY, shape)
    found = flat_range(parts, start, math.prod(shape))
    if sum(part.size for part in found) != math.prod(shape):
        raise BadInput(_NOT_ONE_SAVE)
    return joined(found, shape)


def _with_masters(module: Checkpoint, tensors: dict[str, Tensor], model: _File) -> Checkpoint:
    aliases = {name: source for group in module.ties for source in group if source in tensors for name in group}
    aliases |= members(model.state.get("shared_params"))
    tensors = {name: tensors[source] for name, source in aliases.items() if source in tensors} | tensors
    buffers = set(model.state.get("buffer_names") or ())
    if empty := [
        name
        for name in module.entries
        if name not in tensors and name not in buffers and name in module and module[name].shape == (0,)
    ]:
        raise BadInput(
            f"no rank holds {listing(empty)}: ZeRO-3 left only empty placeholders, "
            "as it does for frozen weights that are excluded"
        )
    return replace(module, entries=module.entries | tensors)
