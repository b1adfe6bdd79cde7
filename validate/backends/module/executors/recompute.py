"""Activation checkpointing: blocks keep only their inputs, and run again during the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

from zoo.models.batch import Batch
from zoo.validate.backends.module.eager import EagerRuntime
from zoo.validate.backends.module.interception import Interceptor
from zoo.validate.core.decisions import Recorder
from zoo.validate.core.runtime import Setup


class RecomputeRuntime(EagerRuntime):
    executor = "recompute"
    is_baseline = shows_dropout = False

    @contextmanager
    def prepared(self, setup: Setup, sparing: bool = False) -> Iterator[None]:
        with super().prepared(setup):
            self._watched = False
            for block in _blocks(self.module) if setup.objective else ():
                block.__dict__["forward"] = self._checkpointed(block, block.forward)
            yield

    def forward(self, batch: Batch, setup: Setup, recorder: Recorder | None) -> Any:
        self._watched = recorder is not None or self.workarounds.tamed
        return super().forward(batch, setup, recorder)

    def _checkpointed(self, block: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            before = {name: buffer.clone() for name, buffer in block.named_buffers()}
            args, kwargs = tree_map(lambda leaf: leaf, (args, kwargs))  # DenseNet goes on filling the list it passed.

            def contexts() -> tuple[Any, Any]:
                return nullcontext(), self._recomputing(block, before)

            return checkpoint(lambda *given: forward(*given, **kwargs), *args, use_reentrant=False, context_fn=contexts)

        return run

    @contextmanager
    def _recomputing(self, block: nn.Module, before: dict[str, torch.Tensor]) -> Iterator[None]:
        """The second pass works on spare buffers, so that batch norm's statistics are updated once."""
        places = [(block.get_submodule(name.rpartition(".")[0])._buffers, name.rpartition(".")[2]) for name in before]
        real = [table[key] for table, key in places]
        for (table, key), spare in zip(places, before.values(), strict=True):
            table[key] = spare
        try:
            with Interceptor(training=True) if self._watched else nullcontext():
                yield
        finally:
            for (table, key), buffer in zip(places, real, strict=True):
                table[key] = buffer


def _blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost composite members of containers, such as residual blocks. Failing that, the whole model."""

    def search(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            composite = next(child.children(), None) is not None and not isinstance(child, containers)
            yield from [child] if composite and isinstance(parent, containers) else search(child)

    containers = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
    return list(dict.fromkeys(search(module))) or [module]
