"""Paddle's pickles: NumPy arrays, with bfloat16 stored as uint16."""

import re
from typing import Any

from zoo.checkpoints import limits
from zoo.checkpoints.io.streams import joined, viewed
from zoo.checkpoints.pickles.containers import as_dict
from zoo.checkpoints.pickles.machine import Call
from zoo.checkpoints.pickles.tensors import TensorReader
from zoo.checkpoints.tensor import Tensor

_NAMES, _CUT_UP = "StructuredToParameterName@@", "UnpackBigParamInfor@@"
_OWN_NAME = re.compile(r".*\.(w|b|tmp)_\d+.*|(generated_tensor|eager_tmp|param|create_parameter|learning_rate)_\d+.*")


def is_paddle(root: Any) -> bool:
    level = [root]
    for _ in range(4):
        below: dict[int, Any] = {}  # each once, however often it is shared
        for value in level:
            if (pair := _named_array(value)) is not None:  # Python itself never pickles a tuple as a call.
                if isinstance(value, Call) or _OWN_NAME.fullmatch(pair[0]):
                    return True
            elif _NAMES in (inside := dict(enumerate(value)) if type(value) is list else as_dict(value) or {}):
                return True
            else:
                below |= {id(member): member for member in inside.values()}
        level = list(below.values())
    return False


def as_tree(root: Any, reader: TensorReader) -> Any:
    """The same containers with tensors in them, and without Paddle's bookkeeping."""
    seen: dict[int, Any] = {}

    def convert(value: Any, depth: int) -> Any:
        limits.check_nesting(depth)
        if id(value) not in seen:
            seen[id(value)] = None  # ends a cycle
            seen[id(value)] = converted(value, depth)
        return seen[id(value)]

    def converted(value: Any, depth: int) -> Any:
        if (pair := _named_array(value)) is not None:
            value = pair[1]
        if reader.is_tensor(value):
            tensor = reader.read(value)
            return viewed(tensor, dtype="bfloat16") if tensor.dtype == "uint16" else tensor
        if type(value) is list:
            return [convert(member, depth + 1) for member in value]
        if (inside := as_dict(value)) is None:
            return value
        tree = {key: convert(member, depth + 1) for key, member in inside.items() if key not in (_NAMES, _CUT_UP)}
        for name, cut in inside.get(_CUT_UP, {}).items():  # Old protocols can't hold an array past 4 GB.
            parts: list[Tensor] = [tree.pop(part) for part in cut["slices"]]
            tree[name] = joined(parts, cut["OriginShape"])
        return tree

    return convert(root, 0)


def _named_array(value: Any) -> tuple[str, Any] | None:
    if isinstance(value, Call) and value.path == "builtins.tuple" and value.arguments:
        value = value.arguments[0]
    is_pair = type(value) is tuple and len(value) == 2 and isinstance(value[0], str)
    return value if is_pair and TensorReader.is_tensor(value[1]) else None
