"""A sharded set: a JSON index whose `weight_map` says which file holds each entry."""

import json
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from zoo.checkpoints import notes
from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.io import json_text
from zoo.checkpoints.io.paths import allow_open_files, beside, inside
from zoo.checkpoints.io.regions import FileRegion
from zoo.checkpoints.parsing import naming, open_part
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput


def read(region: FileRegion, key: str | None) -> Checkpoint:
    index = read_index(region)
    allow_open_files(len(shard_names(index)))
    if all(re.fullmatch(r"(/.*)?/vars", name) for name in index["weight_map"] or [""]):
        from zoo.checkpoints.formats import keras

        return keras.read_shards(Path(region.file.name), index["weight_map"])
    entries: dict[str, Any] = {}
    with ExitStack() as opened:
        shards = {
            name: opened.enter_context(open_part(beside(Path(region.file.name), name, "shard")))
            for name in dict.fromkeys(index["weight_map"].values())
        }
        for name, shard_name in index["weight_map"].items():
            if name not in shards[shard_name].entries:
                raise BadInput(f"the index puts {name!r} in {shard_name}, which does not hold it")
            entries[name] = shards[shard_name].entries[name]
        checkpoint = _joined(entries, list(shards.values()), index.get("metadata") or {})
        opened.pop_all()
    return checkpoint


def read_index(region: FileRegion) -> dict[str, Any]:
    index = json_text.read(region, "index")
    if not isinstance(index.get("weight_map"), dict):
        if "nodes" in index and "heads" in index:
            raise BadInput("it is an MXNet graph with no weights. They are in the .params file beside it.")
        shown = json.dumps(index)[:160]
        raise BadInput(f"it is JSON but no shard index; perhaps a config, or a server's error message: {shown}")
    return dict(index)


def shard_names(index: dict[str, Any]) -> set[str]:
    return {name for files in index["weight_map"].values() for name in (files if isinstance(files, list) else [files])}


def named_by(index: Path) -> list[str]:
    """The shards to download with an index, as paths below its folder."""
    with naming(index), open(index, "rb") as file:
        names = shard_names(read_index(FileRegion(file)))
        return sorted({inside(Path(), name, "shard").as_posix() for name in names})


def _joined(entries: dict[str, Any], shards: list[Checkpoint], index_metadata: dict[str, Any]) -> Checkpoint:
    note = notes.loads(index_metadata["zoo"]) if "zoo" in index_metadata else {}
    tensors = {name: entry for name, entry in entries.items() if isinstance(entry, Tensor)}
    notes.retie(tensors, note.get("ties", []), restore_dropped="order" in note)
    entries |= tensors
    in_order = {name: entries[name] for name in note.get("order", []) if name in entries} | entries
    checkpoint = Checkpoint(in_order, provenance=note.get("provenance"))
    for shard in shards:
        checkpoint.absorb(shard)
        checkpoint.pieces |= shard.pieces
        checkpoint.metadata |= shard.metadata
        if shard.module_metadata:
            checkpoint.module_metadata = (checkpoint.module_metadata or {}) | shard.module_metadata
    unlisted = [name for shard in shards for name in shard.entries if name not in entries]
    checkpoint.skip(unlisted, "left out tensors that the index does not list")
    return checkpoint
