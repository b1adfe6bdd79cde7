"""One run of a block, with what each matrix was given, and which of them add to the residual stream."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from zoo.converters.quantize.language_model import Call, Enough, LanguageModel, Matrix


@dataclass
class Use:
    inputs: torch.Tensor
    streams: int  # how many had been seen by then
    product: torch.Tensor | None = None


@dataclass
class BlockRun:
    uses: dict[str, Use] = field(default_factory=dict)  # in their order
    streams: list[torch.Tensor] = field(default_factory=list)  # what each norm was given, and the block's result

    def groups(self, among: Collection[str]) -> list[list[str]]:
        """Matrices that have one input."""
        found: dict[int, list[str]] = {}
        for name in (name for name in self.uses if name in among):
            found.setdefault(id(self.uses[name].inputs), []).append(name)
        return list(found.values())

    def around(self, name: str) -> list[torch.Tensor]:
        """The stream before this matrix, and after it if the run went so far."""
        return self.streams[max(self.uses[name].streams - 1, 0) : self.uses[name].streams + 1]

    def share_added(self, name: str, bias: torch.Tensor | float) -> float | None:
        """The factor with which its result goes into the stream, if it goes straight there."""
        (before, after), result = self.around(name), self.uses[name].product
        if result is None or result.numel() != after.numel():
            return None
        added, result = (after - before).flatten(), (result + bias).flatten()
        factor = float(added @ result / (result @ result))
        return factor if (added - factor * result).norm() < 1e-2 * added.norm() else None


def run_block(
    model: LanguageModel, block: nn.Module, stream: torch.Tensor, call: Call, until: str | None = None
) -> BlockRun:
    """Experts' matrices are left out. It ends before the matrix `until`."""
    run = BlockRun()

    def noting(matrix: Matrix, inputs: torch.Tensor) -> torch.Tensor:
        if matrix.expert is not None:
            return model.product(matrix, inputs)
        use = run.uses[matrix.name] = Use(inputs, len(run.streams))
        if matrix.name == until:
            raise Enough
        use.product = model.product(matrix, inputs)
        return use.product.clone()

    def at_a_norm(layer: nn.Module, args: Any) -> None:
        run.streams.append(args[0])

    with ExitStack() as hooks, model.multiplying(noting):
        for norm in (layer for layer in block.children() if "Norm" in type(layer).__name__):
            hooks.enter_context(norm.register_forward_pre_hook(at_a_norm))
        run.streams.append(block(stream, *call.args, **call.kwargs))
    return run
