"""Finds the first part of a model whose result llama.cpp does not compute. Values pair them, so any model will do."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from zoo.errors import ZooError
from zoo.models.batch import Batch
from zoo.models.blocks import blocks_in
from zoo.models.gguf.engine import Engine
from zoo.validate.backends.module.eager import EagerRuntime
from zoo.validate.core import metrics
from zoo.validate.core.runtime import Setup


def first_differing_layer(
    reference: EagerRuntime, engine: Engine, run: Callable[[Setup], object], setup: Setup, limit: float
) -> str | None:
    """On the batch's longest text."""
    setup, module = replace(setup, batch=_longest(setup.batch)), reference.module
    blocks = blocks_in(module)
    with suppress(ZooError):
        results = _results(reference, setup, blocks)
        sizes = {results[name].numel() for name in blocks if name in results}
        found = [one for size in sizes for one in engine.inner_values(size, partial(run, setup))]
        results = {name: held for name, held in results.items() if held.numel() in sizes}

        def is_right(name: str) -> bool:
            """Each token has its own scale, as the first one's values dwarf the others'."""
            exact = results[name].flatten(0, -2)
            alike = (torch.from_numpy(one).view(exact.shape) for one in found if one.size == exact.numel())
            return any(all(metrics.error(*pair) <= limit for pair in zip(one, exact, strict=True)) for one in alike)

        order = list(results)
        ends = [name for name in order if name in blocks]
        last = next((name for name in reversed(ends) if is_right(name)), None)
        later = order[order.index(last) + 1 :] if last else order
        wrong = next((name for name in ends if name in later), None)
        suspects = later[: later.index(wrong)] if wrong else later
        head = getattr(module, "get_output_embeddings", lambda: None)()
        otherwise = wrong or next((name for name, layer in module.named_modules() if layer is head), None)
        return next((name for name in suspects if not is_right(name)), otherwise)
    return None


def _longest(batch: Batch) -> Batch:
    tokens = batch.tensors["input_ids"]
    kept = batch.tensors.get("attention_mask", torch.ones_like(tokens)) != 0
    at = int(kept.sum(1).argmax())
    inputs = {"input_ids": tokens[at][kept[at]][None]}
    if "decoder_input_ids" in batch.tensors:
        inputs["decoder_input_ids"] = batch.tensors["decoder_input_ids"][at][None]
    return Batch(inputs, 0)


def _results(reference: EagerRuntime, setup: Setup, blocks: dict[str, nn.Module]) -> dict[str, torch.Tensor]:
    """Of the blocks, their children, the token table and the last norm, in the order in which they are made."""
    results: dict[str, torch.Tensor] = {}
    stacks = {name.rpartition(".")[0].rpartition(".")[0] for name in blocks}
    table = reference.module.get_input_embeddings()  # type: ignore[operator]

    def keep(name: str, layer: nn.Module, args: Any, result: Any) -> None:
        first = next((one for one in tree_leaves(result) if isinstance(one, torch.Tensor)), None)
        if first is not None and first.ndim > 1:
            results[name] = first.detach().clone()

    with ExitStack() as hooks:
        for name, layer in reference.module.named_modules():
            parent = name.rpartition(".")[0]
            is_beside = layer is table or (parent in stacks and "Norm" in type(layer).__name__)
            if name in blocks or parent in blocks or is_beside:
                hooks.callback(layer.register_forward_hook(partial(keep, name)).remove)
        reference.run(setup)
    return results
