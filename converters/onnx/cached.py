"""Exports for generation: one graph reads a prompt and decodes, with a cache that starts empty."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import onnx
import onnx_ir
import torch
from torch import nn

from zoo.converters.onnx import conditions
from zoo.converters.onnx.export import Export, as_onnx, export, exporting, finished
from zoo.converters.onnx.tracing import Tracer
from zoo.errors import BadInput, CheckFailed, blaming
from zoo.models.batch import Batch, argument_names
from zoo.tasks.decoding import ModuleDecoder, NoCache, cache_keyword
from zoo.tasks.media.base import Axes

Tensors = dict[str, torch.Tensor]
_PAST, _PRESENT, _PARTS = "past_key_values", "present", ("key", "value")
_ROWS, _EARLIER, _NEW, _ENCODED = 2, 5, 3, 4  # Sizes of 0 and 1 would be baked in.
_WRAPPERS = "model.model"
_SIZES = (2, 3, 7, 100, 500)


class _Encoder(nn.Module):
    """The half that reads."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.model = module

    def forward(self, **inputs: torch.Tensor) -> Tensors:
        return {"last_hidden_state": self.model.get_encoder()(**inputs)[0]}


class _Step(nn.Module):
    """The decoder with its cache as plain tensors, by their names in the graph."""

    def __init__(self, module: nn.Module, layers: int) -> None:
        super().__init__()
        self.model, self.layers, self.keyword = module, layers, str(cache_keyword(module))

    def forward(self, **inputs: torch.Tensor) -> Tensors:
        from transformers import EncoderDecoderCache
        from transformers.modeling_outputs import BaseModelOutput

        if "encoder_hidden_states" not in inputs:
            caches = {"": self._cache(inputs, "")}
            given = {name: tensor for name, tensor in inputs.items() if name in argument_names(self.model)}
            logits = self.model(**given, **{self.keyword: caches[""]}, use_cache=True).logits
        else:
            caches = {side: self._cache(inputs, side) for side in (".decoder", ".encoder")}
            both = EncoderDecoderCache(*caches.values())
            both.is_updated = dict.fromkeys(range(self.layers), False)
            # The states that are not in the cache yet: all of them at the first step, and none after it.
            states = inputs["encoder_hidden_states"]
            cached = inputs[f"{_PAST}.0.encoder.key"].shape[2]
            masks = {}
            if (mask := inputs.get("encoder_attention_mask")) is not None:
                masks["attention_mask"] = (mask[:, None, None] == 0).to(states.dtype) * torch.finfo(states.dtype).min
            logits = self.model(
                decoder_input_ids=inputs["input_ids"],
                encoder_outputs=BaseModelOutput(states.narrow(1, cached, states.shape[1] - cached)),
                use_cache=True,
                **{self.keyword: both},
                **masks,
            ).logits
        presents = {
            f"{_PRESENT}.{at}{side}.{part}": getattr(cache.layers[at], f"{part}s")
            for at, (side, cache), part in product(range(self.layers), caches.items(), _PARTS)
        }
        return {"logits": logits, **presents}

    def _cache(self, inputs: Mapping[str, torch.Tensor], side: str) -> Any:
        """It keeps every position, and leaves a sliding window to the mask."""
        from transformers import DynamicCache

        cache = DynamicCache()
        for at in range(self.layers):
            cache.update(*(inputs[f"{_PAST}.{at}{side}.{part}"] for part in _PARTS), at)
        return cache


@dataclass(frozen=True)
class _Example:
    inputs: Tensors
    axes: Axes
    layers: int
    sizes_at: Callable[[int, int, int], dict[str, int]]  # every size, for so many rows, earlier tokens and new ones


def export_encoder(module: nn.Module, source: Batch, opset: int | None, axes: Axes) -> Export:
    exported = export(_Encoder(module), source, opset, axes, wrappers=_WRAPPERS)
    _with_optimums_axes(exported.graph)
    return exported


def export_decoder(module: nn.Module, source: Batch | None, opset: int | None) -> Export:
    """`source` is a batch for the encoder, if there is one."""
    example = _example(module, source.resized(_ROWS) if source else None)
    with exporting():
        tracer = Tracer(_Step(module, example.layers), Batch(example.inputs, 0), example.axes)
        trace = tracer.trace(tracer.sizes)
        model = as_onnx(tracer, trace, opset)
        guards = trace.guards()
    # Sizes of 0 and 1 are left to the runs that follow. No other size may choose other code.
    longest = getattr(module.config, "max_position_embeddings", None) or 2 * _SIZES[-1]
    lengths = [size for size in (*_SIZES, longest // 2) if 2 * size <= longest]
    for sizes in (example.sizes_at(*point) for point in product(_SIZES[:3], lengths, lengths)):
        if not all(conditions.evaluate(guard, sizes) for guard in guards):
            at = ", ".join(f"{name} {size}" for name, size in sizes.items())
            raise CheckFailed(f"the model runs other code at {at} than when it was traced, so no graph was written")
    _name_output_axes(model)
    return Export(_with_optimums_axes(finished(model, _WRAPPERS)), example.axes)


def _example(module: nn.Module, source: Batch | None) -> _Example:
    tokens = torch.arange(_ROWS * (_EARLIER + _NEW)).view(_ROWS, -1) % module.get_output_embeddings().weight.shape[0]  # type: ignore[operator]
    mask, positions = torch.ones_like(tokens), torch.arange(tokens.shape[1]).repeat(_ROWS, 1)
    try:
        with blaming("the model can't generate"):
            decoder = ModuleDecoder(module, source)
            decoder(tokens[:, :1], mask[:, :1], positions[:, :1])
    except NoCache as why:
        raise BadInput(f"--kv-cache needs a cache of keys and values, and {why}") from None
    cache, inputs = decoder.cache, {"input_ids": tokens[:, _EARLIER:].clone()}
    axes = {"input_ids": {1: "sequence"}}
    if source is None:
        inputs |= {"attention_mask": mask, "position_ids": positions[:, _EARLIER:].clone()}
        axes |= {"attention_mask": {1: "total_sequence"}, "position_ids": {1: "sequence"}}
        sides = {"": (cache, "past_sequence", _EARLIER)}
    else:
        states = decoder.encoded.last_hidden_state
        inputs["encoder_hidden_states"] = states[:, torch.arange(_ENCODED + 7) % states.shape[1]]
        if "input_ids" in source.inputs:
            inputs["encoder_attention_mask"] = torch.ones(_ROWS, _ENCODED + 7, dtype=torch.long)
        axes |= {name: {1: "encoder_sequence"} for name in inputs if name.startswith("encoder_")}
        sides = {".decoder": (cache.self_attention_cache, "past_sequence", _EARLIER)}
        sides[".encoder"] = cache.cross_attention_cache, "past_encoder_sequence", _ENCODED
    layers = len(getattr(next(iter(sides.values()))[0], "layers", ()))
    for at, (side, (cache, axis, length)), part in product(range(max(layers, 1)), sides.items(), _PARTS):
        one = getattr(cache.layers[at], f"{part}s", None) if layers else None
        if one is None or one.ndim != 4:
            raise BadInput("--kv-cache needs a cache of keys and values, and this model keeps another kind of state")
        inputs[f"{_PAST}.{at}{side}.{part}"] = one[:, :, :1].repeat(1, 1, length, 1)
        axes[f"{_PAST}.{at}{side}.{part}"] = {2: axis}

    def sizes_at(rows: int, earlier: int, new: int) -> dict[str, int]:
        sizes = {"batch": rows, "sequence": new, "past_sequence": earlier, "total_sequence": earlier + new}
        return sizes | ({"encoder_sequence": earlier + new, "past_encoder_sequence": new} if source else {})

    return _Example(inputs, axes, layers, sizes_at)


def _name_output_axes(model: onnx_ir.Model) -> None:
    for output in model.graph.outputs:
        if str(output.name).startswith(_PRESENT) and output.shape is not None:
            length = "encoder_sequence" if ".encoder." in str(output.name) else "total_sequence"
            output.shape = onnx_ir.Shape(["batch", output.shape[1], length, output.shape[3]])


def _with_optimums_axes(model: onnx.ModelProto) -> onnx.ModelProto:
    """transformers.js finds the batch of an empty cache by its axis's name."""
    for item in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        for size in (size for size in item.type.tensor_type.shape.dim if size.dim_param):
            size.dim_param = re.sub(
                r"sequence\b", "sequence_length", re.sub(r"\bbatch\b", "batch_size", size.dim_param)
            )
    return model
