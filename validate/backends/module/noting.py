"""Modes that note what a model's code does as it runs: the conditions on its sizes, and its order of weights."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


class NotingBounds(TorchFunctionMode):
    """The sizes that the code reads note each number that they are compared with."""

    def __init__(self) -> None:
        super().__init__()
        self.bounds: set[tuple[int, int]] = set()

        def noting(name: str) -> Callable[[int, Any], Any]:
            def compare(size: int, other: Any) -> Any:
                self.bounds |= {(int(size), int(other))} if isinstance(other, int) else set()
                return getattr(int, name)(size, other)

            return compare

        self._size = type("Size", (int,), {name: noting(name) for name in ("__lt__", "__le__", "__gt__", "__ge__")})

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Size):
            return torch.Size(map(self._size, result))
        return self._size(result) if type(result) is int and func.__name__ == "size" else result


class NotingUses(TorchFunctionMode):
    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.names = {id(held): name for name, held in tensors.items()}
        self.used: dict[str, None] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.used |= {self.names[id(leaf)]: None for leaf in tree_leaves((args, kwargs)) if id(leaf) in self.names}
        return func(*args, **kwargs or {})
