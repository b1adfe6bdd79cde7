"""Files that each rank of a run saved for itself. DTensors say where their shards belong; plain slices don't."""

import re
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.digest import fingerprint
from zoo.checkpoints.dtypes import is_float
from zoo.checkpoints.io.paths import allow_open_files
from zoo.checkpoints.layouts.folder import RANK_IN_NAME
from zoo.checkpoints.layouts.pieces import Incomplete, assembled
from zoo.checkpoints.parsing import open_part
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput


def siblings(path: Path) -> list[Path]:
    """The files whose names differ from this one's only in the rank."""

    def without_rank(name: str) -> str:
        return RANK_IN_NAME.sub(r"\1", name)

    if not RANK_IN_NAME.search(path.name):
        return []
    return [
        other
        for other in sorted(path.parent.iterdir())
        if without_rank(other.name) == without_rank(path.name) and other.name != path.name
    ]


def refuse_plain_slices(path: Path) -> None:
    number = RANK_IN_NAME.search(path.name)
    if (others := siblings(path)) or (number and number[1].lower().startswith("consolidated") and int(number[2])):
        raise BadInput(
            f"{listing([file.name for file in (path, *others)])}: the ranks of a parallel run. Nothing in them records "
            "along which axis each tensor was sliced, so merge them with the library that wrote them."
        )


def joined(given: Checkpoint, path: Path, key: str | None) -> Checkpoint:
    own = max(given.pieces.values(), key=lambda piece: piece.ranks)
    if all(piece.values.shape == given[name].shape for name, piece in given.pieces.items()):
        return replace(given, pieces={}, format="dtensor")
    others = _other_ranks(path, own.rank)
    allow_open_files(len(others))
    with ExitStack() as opened:
        ranks = [given, *(opened.enter_context(open_part(other, key)) for other in others)]
        for other, rank in zip(others, ranks[1:], strict=True):
            if rank.pieces.keys() != given.pieces.keys() or any(
                rank[name].shape != given[name].shape for name in given.pieces
            ):
                raise BadInput(f"{other.name} does not hold the same DTensors, so it is no other rank of this save")
        ranks.sort(key=_rank)
        numbers = [_rank(rank) for rank in ranks]
        if len(set(numbers)) != len(numbers):
            raise BadInput(f"two of {listing([path.name, *(other.name for other in others)])} are of the same rank")

        def whole(name: str, tensor: Tensor) -> Tensor:
            pieces = [rank.pieces[name] for rank in ranks if name in rank.pieces]
            return assembled(name, tensor.dtype, tensor.shape, pieces) if pieces else tensor

        try:
            checkpoint = ranks[0].mapped(whole)
        except Incomplete as error:
            missing = [str(rank) for rank in range(min(own.ranks, 1 << 16)) if rank not in numbers]
            names = listing([RANK_IN_NAME.sub(rf"\g<1>{rank}", path.name) for rank in missing])
            raise BadInput(
                f"it holds DTensor shards, and rank {listing(missing)} of {own.ranks} is missing"
                f"{f' ({names})' if RANK_IN_NAME.search(path.name) else ''}: {error}. Put every rank's file in this "
                "folder, under names that differ only in the rank."
            ) from error
        checkpoint = replace(checkpoint, pieces={}, format="dtensor", files=[], unpacked=[])
        for rank in ranks:
            checkpoint.absorb(rank)
        plain = [name for name in checkpoint if name not in given.pieces]
        differing = [name for name in plain if len({name in rank and fingerprint(rank[name]) for rank in ranks}) > 1]
        differing += list(dict.fromkeys(name for rank in ranks for name in rank if name not in checkpoint))
        unequal = {name: rank[name] for rank in ranks for name in differing if name in rank}
        if weights := [name for name, tensor in unequal.items() if _could_be_a_weight(name, tensor)]:
            raise BadInput(
                f"the ranks differ in {listing(weights)}, which are no DTensors, so nothing records how to join them. "
                "Merge them with the library that wrote them."
            )
        checkpoint.skip(
            [f"{name} of the other ranks" for name in differing],
            f"took rank {numbers[0]}'s where ranks differ, and left out",
        )
        opened.pop_all()
    return checkpoint


def _could_be_a_weight(name: str, tensor: Tensor) -> bool:
    """Each rank has its own counters, random state and batch statistics. DDP keeps the first's too."""
    return is_float(tensor.dtype) and tensor.size > 1 and not name.endswith(("running_mean", "running_var"))


def _rank(checkpoint: Checkpoint) -> int:
    return max(checkpoint.pieces.values(), key=lambda piece: piece.ranks).rank


def _other_ranks(path: Path, rank: int) -> list[Path]:
    """Without a word for it, the rank is the one number in the name that equals it: another may be the step."""
    if RANK_IN_NAME.search(path.name):
        return siblings(path)
    numbers = [found for found in re.finditer(r"\d+", path.name) if int(found[0]) == rank]
    if len(numbers) != 1:
        return []
    pattern = rf"{re.escape(path.name[: numbers[0].start()])}\d+{re.escape(path.name[numbers[0].end() :])}"
    return [
        other
        for other in sorted(path.parent.iterdir())
        if re.fullmatch(pattern, other.name) and other.name != path.name
    ]
