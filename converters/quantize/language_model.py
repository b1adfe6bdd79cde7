"""A transformers language model in float32 on a device, whose matrices stay where they are until they are used."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn
from torch.nn import functional

from zoo.models.blocks import blocks_in

_WIDENED_UP_TO = 150_000_000  # values. A larger model stays in its stored type, and is widened as it is used.
_ROWS_AT_ONCE = 4096


class Enough(Exception):
    """Ends a run that has shown what was wanted."""


@dataclass(frozen=True)
class Matrix:
    """Takes a parameter's place in the model's own code, and hands each use of it to the LanguageModel."""

    model: "LanguageModel"
    name: str
    expert: int | None = None
    dtype = torch.float32

    def __getitem__(self, expert: Any) -> "Matrix":
        return replace(self, expert=int(expert))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> torch.Tensor:
        if function is functional.embedding:
            return args[1].model.looked_up(args[1], args[0])
        if function is torch.addmm:
            bias, inputs, matrix = args
        elif function is functional.linear:
            inputs, matrix, bias = (*args, None)[:3]
        else:
            return NotImplemented
        result: torch.Tensor = matrix.model.multiply(matrix, inputs)
        return result if bias is None else result.add_(bias)


class Call(NamedTuple):
    """What a block is given beside the stream, such as its mask."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class LanguageModel:
    """The module that it is made of is left as it was."""

    def __init__(self, module: Any, device: torch.device | str = "cpu") -> None:
        self.device, self.config = torch.device(device), module.config
        shared = {name: held for name, held in module.named_parameters() if held.ndim > 1}
        names = {id(held): name for name, held in shared.items()}
        self.table, self.head = (
            names[id(layer.weight)] for layer in (module.get_input_embeddings(), module.get_output_embeddings())
        )
        self.matrices = {name: held.detach() for name, held in shared.items()}  # as [outputs, inputs]
        self.module = copy.deepcopy(module, {id(held): held for held in shared.values()}).eval()
        for layer in self.module.modules():
            for own, held in [pair for pair in layer._parameters.items() if id(pair[1]) in names]:
                del layer._parameters[own]
                setattr(layer, own, Matrix(self, names[id(held)]))
                if type(layer).__name__ == "Conv1D":
                    self.matrices[names[id(held)]] = held.detach().T
        nn.Module.to(self.module, self.device, torch.float32)
        self.module.config._experts_implementation = "eager"
        self.blocks = blocks_in(self.module)
        self.loaded: dict[str, torch.Tensor] = {}  # on the device. A caller may drop them.
        self.changed: dict[str, torch.Tensor] = {}  # used in place of the stored ones
        self.multiply: Callable[[Matrix, torch.Tensor], torch.Tensor] = self.product
        self._widens = sum(held.numel() for held in shared.values()) <= _WIDENED_UP_TO

    def stored(self, name: str) -> torch.Tensor:
        if name not in self.loaded:
            self.loaded[name] = self.matrices[name].to(self.device, torch.float32 if self._widens else None)
        return self.loaded[name]

    def product(self, matrix: Matrix, inputs: torch.Tensor) -> torch.Tensor:
        rows = self.changed[matrix.name] if matrix.name in self.changed else self.stored(matrix.name)
        rows = rows if matrix.expert is None else rows[matrix.expert]
        if rows.dtype == torch.float32:
            return inputs @ rows.T
        return torch.cat([inputs @ some.float().T for some in rows.split(_ROWS_AT_ONCE)], -1)

    def looked_up(self, table: Matrix, ids: torch.Tensor) -> torch.Tensor:
        rows = self.changed.get(table.name, self.matrices[table.name])
        return rows[ids.to(rows.device)].to(self.device, torch.float32)

    @contextmanager
    def multiplying(self, multiply: Callable[[Matrix, torch.Tensor], torch.Tensor]) -> Iterator[None]:
        with mock.patch.object(self, "multiply", multiply), suppress(Enough):
            yield

    def entering(self, ids: torch.Tensor) -> tuple[torch.Tensor, list[Call]]:
        """The stream before the first block, and each block's other arguments."""
        calls: list[Call] = []

        def noting(stream: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            calls.append(Call((stream, *args), kwargs))
            return stream

        self.last_states(ids, noting)
        return calls[0].args[0], [Call(call.args[1:], call.kwargs) for call in calls]

    def last_states(self, ids: torch.Tensor, in_place_of_blocks: Callable[..., Any] | None = None) -> torch.Tensor:
        """What the head is applied to."""
        found = []

        def until_the_head(matrix: Matrix, inputs: torch.Tensor) -> torch.Tensor:
            if matrix.name == self.head:
                found.append(inputs)
                raise Enough
            return self.product(matrix, inputs)

        with ExitStack() as patches, self.multiplying(until_the_head):
            for block in self.blocks.values() if in_place_of_blocks else ():
                patches.enter_context(mock.patch.object(block, "forward", in_place_of_blocks))
            self.module(input_ids=ids.to(self.device), use_cache=False)
        return found[0]
