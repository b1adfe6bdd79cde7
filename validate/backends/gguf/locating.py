"""Finds the first block in which llama.cpp's values leave the model's."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from zoo.errors import ZooError
from zoo.models.batch import Batch, named_tensors
from zoo.models.gguf.architectures import HEAD, Architecture
from zoo.models.gguf.engine import Engine
from zoo.validate.backends.module.eager import EagerRuntime
from zoo.validate.core import metrics
from zoo.validate.core.decisions import Recorder
from zoo.validate.core.runtime import Setup


def first_differing_layer(
    reference: EagerRuntime, engine: Engine, row: Architecture, setup: Setup, limit: float
) -> str | None:
    """On the batch's longest text. Each token has its own scale, as the first one's values dwarf the others'."""
    tokens = setup.batch.tensors["input_ids"]
    kept = setup.batch.tensors.get("attention_mask", torch.ones_like(tokens)) != 0
    longest = int(kept.sum(1).argmax())
    text = tokens[longest][kept[longest]]
    module = reference.module
    places, exact = list(_places(module, row)), dict[str, torch.Tensor]()

    def keep(node: str, is_input: bool, layer: nn.Module, args: Any, result: Any) -> None:
        exact[node] = next(named_tensors("", args if is_input else result))[1][0].clone()

    with suppress(ZooError):
        found = engine.inner_values(text.numpy())
        setup = replace(setup, batch=Batch({"input_ids": text[None]}, 0))
        with reference.prepared(setup, sparing=True), ExitStack() as hooks, reference.intercepting(setup, Recorder()):
            for node, layer, is_input, _ in places:
                hooks.callback(module.get_submodule(layer).register_forward_hook(partial(keep, node, is_input)).remove)
            setup.batch.feed(module)
        for node, _, _, culprit in (place for place in places if place[0] in found):
            values = torch.from_numpy(found[node]).view(len(text), -1)
            if max(map(metrics.error, values, exact[node])) > limit:
                return culprit
        return row.outer[HEAD] if found else None
    return None


def _places(module: nn.Module, row: Architecture) -> Iterator[tuple[str, str, bool, str]]:
    """llama.cpp's node, the layer that has its values, whether as its input, and what made them."""
    attention, mlp = (row.inner[layer].partition(".")[0] for layer in ("attn_output", "ffn_down"))
    for index in range(len(list(module.get_submodule(row.prefix + row.block).children()))):
        block = f"{row.prefix}{row.block}.{index}"
        first, second = (f"{block}.{row.inner[norm]}" for norm in ("attn_norm", "ffn_norm"))
        yield f"attn_norm-{index}", first, False, first
        yield f"ffn_inp-{index}", second, True, f"{block}.{attention}"
        yield f"ffn_norm-{index}", second, False, second
        yield f"l_out-{index}", block, False, f"{block}.{mlp}"
    last = row.prefix + row.outer["output_norm"]
    yield "result_norm", last, False, last
