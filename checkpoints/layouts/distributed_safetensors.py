"""torch.distributed.checkpoint's other form: each rank's slices in safetensors, with their offsets in the metadata."""

import re
from contextlib import ExitStack
from pathlib import Path

from zoo.checkpoints.checkpoint import Checkpoint, Piece
from zoo.checkpoints.io import json_text
from zoo.checkpoints.io.paths import allow_open_files
from zoo.checkpoints.layouts.pieces import Incomplete, assembled
from zoo.checkpoints.parsing import open_part
from zoo.errors import BadInput

OFFSETS = "DCP_SHARDING_INFO"
_NAME = re.compile(r"shard-(\d+)-model-(\d+)-of-(\d+)\.safetensors", re.I)


def read(folder: Path, key: str | None) -> Checkpoint:
    files = {
        path: tuple(map(int, numbered.groups()))
        for path in sorted(folder.iterdir())
        if (numbered := _NAME.fullmatch(path.name))
    }
    ranks = _checked_ranks(set(files.values()))
    allow_open_files(len(files))
    whole, pieces = Checkpoint({}), dict[str, list[Piece]]()
    with ExitStack() as opened:
        for path in files:
            shard = opened.enter_context(open_part(path))
            if OFFSETS not in shard.metadata:
                raise BadInput(f"{path.name} lacks {OFFSETS}, so nothing records the axis of its parallel slices")
            for name, piece in pieces_in(shard).items():
                pieces.setdefault(name, []).append(piece)
            whole.absorb(shard)
            whole.metadata |= {name: text for name, text in shard.metadata.items() if not name.startswith("DCP_")}
        for name, parts in pieces.items():
            ends = (
                [start + size for start, size in zip(part.offsets, part.values.shape, strict=True)] for part in parts
            )
            try:
                whole.entries[name] = assembled(
                    name, parts[0].values.dtype, tuple(map(max, zip(*ends, strict=True))), parts
                )
            except Incomplete as error:
                raise BadInput(f"a rank's file is missing: {error}") from error
        opened.pop_all()
    whole.warnings.append(f"joined {ranks} ranks. These files don't record how many there were, so check that number")
    return whole


def take_alone(checkpoint: Checkpoint) -> None:
    """One process writes the same metadata, with every offset at zero."""
    if moved := [name for name, piece in pieces_in(checkpoint).items() if any(piece.offsets)]:
        raise BadInput(
            f"it holds one rank's slice of {moved[0]!r}. Give the folder with all the shard-*.safetensors files."
        )
    del checkpoint.metadata[OFFSETS]


def pieces_in(shard: Checkpoint) -> dict[str, Piece]:
    saved = json_text.loads(shard.metadata[OFFSETS], OFFSETS)
    return {name: Piece(tuple(saved[name]["saved_offsets"]), shard[name]) for name in shard}


def _checked_ranks(numbers: set[tuple[int, ...]]) -> int:
    ranks, parts = {rank for rank, _, _ in numbers}, {part for _, part, _ in numbers}
    count = max(count for _, _, count in numbers)
    if gap := next((rank for rank in range(1, max(ranks)) if rank not in ranks), None):
        raise BadInput(f"the files of rank {gap - 1}, shard-{gap:05}-model-*.safetensors, are missing")
    if gap := next((part for part in range(1, count + 1) if part not in parts), None):
        raise BadInput(f"the files shard-*-model-{gap:05}-of-{count:05}.safetensors are missing")
    if len(ranks) == 1:
        raise BadInput(
            "it has the slices of one rank, and shard-00002-model-*.safetensors is missing. "
            "If one process saved it all, take shard-00001- off the names."
        )
    return len(ranks)
