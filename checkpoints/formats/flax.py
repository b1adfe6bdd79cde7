"""Flax's msgpack: a tree of maps, with arrays as extension values. The msgpack package would load each one whole."""

from collections.abc import Iterator
from typing import Any

from zoo.checkpoints import limits
from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.dtypes import DTYPES, FP4_PAIRS
from zoo.checkpoints.io.regions import Cursor, Divisible, FileRegion
from zoo.checkpoints.io.stored import stored_tensor
from zoo.checkpoints.io.streams import joined
from zoo.checkpoints.pickles.weights import WHOLE_FILE
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput

_ARRAY, _SCALAR = 1, 3
_CHUNKED = "__msgpack_chunked_array__"
_WRAPPERS = ("target", "params")
_TRAINING_STATE = ("step", "opt_state", "optimizer", "state", "dynamic_scale", "rng", "key", "epoch", "metrics")
# For each first byte: the kind of value, and how many bytes give its length.
_SIZED = {
    first + step: (kind, width)
    for kind, first, widths in (
        *(("bytes", 0xC4, (1, 2, 4)), ("extension", 0xC7, (1, 2, 4)), ("text", 0xD9, (1, 2, 4))),
        *(
            ("list", 0xDC, (2, 4)),
            ("map", 0xDE, (2, 4)),
            ("number", 0xCC, (1, 2, 4, 8)),
            ("signed", 0xD0, (1, 2, 4, 8)),
        ),
        ("real", 0xCA, (4, 8)),
    )
    for step, width in enumerate(widths)
}


def read(region: FileRegion, key: str | None) -> Checkpoint:
    parser = _Parser(region)
    tree = parser.value(0)
    if parser.cursor.position != region.size:
        raise BadInput("bytes follow its msgpack tree: the file is damaged")
    path, chosen, skipped = ([], tree, []) if key == WHOLE_FILE else _choose(tree, key)
    checkpoint = Checkpoint({}, key=key or ".".join(path) or None, metadata={"framework": "flax"})
    for name, value in _leaves("", chosen):
        if name in checkpoint.entries:
            raise BadInput(f"two tensors have the name {name!r}")
        if isinstance(value, Tensor):
            checkpoint.entries[name] = value
        else:
            skipped.append(name)
    checkpoint.skip(skipped)
    return checkpoint


def _choose(tree: dict[str, Any], key: str | None) -> tuple[list[str], dict[str, Any], list[str]]:
    """A collection beside `params`, such as `batch_stats`, is weights too, so then both keep their names."""
    path: list[str] = []
    skipped: list[str] = []
    steps = key.split(".") if key else []
    while True:
        step = steps.pop(0) if steps else next((name for name in _WRAPPERS if isinstance(tree.get(name), dict)), None)
        if step is None:
            return path, tree, skipped
        if not isinstance(tree.get(step), dict):
            raise BadInput(f"it has no set of weights under {key!r}. Its sets: {listing(list(tree), 20)}.")
        asked = key is not None and len(path) <= key.count(".")
        others = [
            name
            for name in tree
            if name != step and (asked or name in _TRAINING_STATE or not any(_leaves("", tree[name])))
        ]
        skipped += [".".join([*path, name]) for name in others]
        if len(tree) - len(others) > 1:
            return path, {name: value for name, value in tree.items() if name not in others}, skipped
        path, tree = [*path, step], tree[step]


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{name}.{key}" if name else str(key), member)
    else:
        yield name, value


class _Parser:
    def __init__(self, region: Divisible) -> None:
        self.cursor, self.count = Cursor(region), 0

    def value(self, depth: int) -> Any:
        limits.check_nesting(depth)
        kind, length = self._head()
        self.count += {"list": length, "map": 2 * length}.get(kind, 0)
        limits.check_count(self.count, spare=4 * limits.TENSORS)
        if kind == "map":
            found = {str(self.value(depth + 1)): self.value(depth + 1) for _ in range(length)}
            if len(found) != length:
                raise BadInput("a map in it has one key twice")
            return joined(list(found["chunks"].values()), list(found["shape"].values())) if _CHUNKED in found else found
        if kind == "list":
            return [self.value(depth + 1) for _ in range(length)]
        if kind == "text":
            limits.check_header(length, "text")
            return self.cursor.read(length).decode()
        if kind == "bytes":
            return self.cursor.take(length)
        if kind == "extension":
            code, body = self.cursor.number("b"), self.cursor.take(length)
            return _array(body, depth) if code in (_ARRAY, _SCALAR) else body
        return length

    def _head(self) -> tuple[str, int]:
        first = self.cursor.number("B")
        if first in _SIZED:
            kind, width = _SIZED[first]
            return kind, int.from_bytes(self.cursor.read(width), signed=kind == "signed")
        if 0xD4 <= first <= 0xD8:
            return "extension", 1 << (first - 0xD4)
        for kind, start, stop in (("number", 0, 0x80), ("map", 0x80, 0x90), ("list", 0x90, 0xA0), ("text", 0xA0, 0xC0)):
            if start <= first < stop:
                return kind, first - start
        return "other", -1  # nil, a truth value or a small negative number


def _array(body: Divisible, depth: int) -> Tensor:
    shape, dtype, data = _Parser(body).value(depth + 1)
    if dtype not in DTYPES or dtype == FP4_PAIRS:
        raise BadInput(f"an array has the unsupported type {dtype}")
    tensor = stored_tensor(data, dtype, tuple(shape))
    if tensor.nbytes != data.size:
        raise BadInput(f"an array of shape {tuple(shape)} has {data.size} bytes: the file is damaged")
    return tensor
