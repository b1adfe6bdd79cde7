"""What a model returns beside tensors: numbers, text, arrays, distributions and other objects."""

import dataclasses
import enum
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributions import Distribution

_DEEPEST = 8


class OtherValues:
    """Each as a tensor, so that one metric serves all. Tensors that `named_tensors` finds are left to it."""

    def __init__(self, name: str, value: Any, with_tensors: bool = False) -> None:
        self.found: dict[str, torch.Tensor] = {}
        self.opaque: list[str] = []  # objects that show no values
        self._within: list[int] = []
        self._walk(name, value, with_tensors)

    def _walk(self, name: str, value: Any, with_tensors: bool) -> None:
        if isinstance(value, torch.Tensor):
            self.found |= {name: value} if with_tensors else {}
        elif isinstance(value, str | bytes | enum.Enum):
            encoded = value if isinstance(value, bytes) else str(value).encode(errors="replace")
            self.found[name] = torch.tensor(list(encoded), dtype=torch.uint8, device="cpu")
        elif isinstance(value, numbers.Number | np.generic | np.ndarray):
            if (array := np.asarray(value)).dtype.kind in "biufc":
                self.found[name] = torch.from_numpy(array.copy())
            else:
                self._walk(name, str(array.tolist()), with_tensors)
        elif isinstance(value, Mapping):
            self._enter(name, value, value.items(), with_tensors)
        elif isinstance(value, tuple | list):
            self._enter(name, value, enumerate(value), with_tensors)
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            self._enter(name, value, vars(value).items(), with_tensors)
        elif not isinstance(value, torch.dtype | torch.device | None):
            count = len(self.found)
            self._enter(name, value, _members(value), with_tensors=True)
            self.opaque += [name] if len(self.found) == count else []

    def _enter(self, name: str, holder: Any, members: Iterable[tuple[Any, Any]], with_tensors: bool) -> None:
        if id(holder) in self._within:
            return
        if len(self._within) == _DEEPEST:
            self.opaque.append(name)
            return
        self._within.append(id(holder))
        for key, member in members:
            self._walk(f"{name}.{key}" if name else str(key), member, with_tensors)
        self._within.pop()


def _members(value: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(value, nn.Module | type):
        return ()
    if isinstance(value, set | frozenset):
        return [("members", repr(sorted(map(repr, value))))]
    slots = (name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()) if name[:2] != "__")
    held = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
    if not isinstance(value, Distribution):
        return [(name, member) for name, member in held.items() if not isinstance(member, type)]
    # Two that were given as probabilities and as logits may be the same.
    stated = {name: getattr(value, name, None) for name in getattr(value, "arg_constraints", ()) if name != "logits"}
    inner = {name: member for name, member in held.items() if name[0] != "_" and name != "logits"}
    return ({"family": type(value).__name__} | inner | stated).items()
