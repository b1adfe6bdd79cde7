"""Containers that hold several checkpoints: one of them by `--key`, or all of them under their names."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack

from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.huggingface.configs import QUANTIZATION
from zoo.checkpoints.pickles.weights import WHOLE_FILE, SeveralSets
from zoo.errors import BadInput

Opener = Callable[[str | None], Checkpoint]  # takes a key


def one_of(parts: Mapping[str, Opener], key: str | None, what: str) -> Checkpoint:
    """`what` says why there are several. A key may go on into the part that it names."""
    choices = listing(list(parts), 20)
    if key is None:
        raise SeveralSets(
            f"{what}. Choose one of {choices} with --key (key= in Python), or take them all with --key {WHOLE_FILE}"
        )
    if key == WHOLE_FILE:
        checkpoint = all_of(parts)
    else:
        name = max((name for name in parts if f"{key}.".startswith(f"{name}.")), key=len, default=None)
        if name is None:
            raise BadInput(f"it has no set of weights under {key!r}. Its sets: {choices}.")
        checkpoint = parts[name](key[len(name) + 1 :] or None)
        others = [other for other in parts if other != name]
        checkpoint.other_sets += others
        checkpoint.skip(others, f"took {name}, and left out")
    checkpoint.key = key
    return checkpoint


def all_of(parts: Mapping[str, Opener]) -> Checkpoint:
    """Each part's name, unless it is empty, comes before the names of its tensors."""
    whole = Checkpoint({})
    with ExitStack() as opened:
        for name, open_part in parts.items():
            part, prefix = opened.enter_context(open_part(None)), f"{name}." if name else ""
            whole.absorb(part, prefix)
            whole.format = whole.format or part.format
            if taken := [prefix + key for key in part.entries if prefix + key in whole.entries]:
                raise BadInput(f"two tensors have the name {taken[0]!r}")
            whole.entries |= {prefix + key: entry for key, entry in part.entries.items()}
            whole.pieces |= {prefix + key: piece for key, piece in part.pieces.items()}
            if QUANTIZATION in part.metadata:
                whole.metadata[prefix + QUANTIZATION] = part.metadata[QUANTIZATION]
        opened.pop_all()
    return whole
