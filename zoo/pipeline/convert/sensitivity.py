"""Finds the layers that lose most in int8, for a conversion that is below its floor."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from zoo.checkpoints.arrays import dequantized
from zoo.converters.onnx.ranges import range_of
from zoo.converters.patterns import covers
from zoo.converters.weights import int8_weights
from zoo.errors import BadInput
from zoo.models.torch_state import from_torch, to_torch
from zoo.options import ConvertOptions
from zoo.progress import progress
from zoo.validate.core.outputs import Selection
from zoo.validate.measure import quality
from zoo.validate.measure.case import Case

_NAMED = 5
_FEW_TOKENS = 32  # There is a run for each layer.


def most_sensitive(case: Case, asked: ConvertOptions) -> str:
    worst = sorted(_sensitivities(case, asked), key=lambda pair: pair[1])[:_NAMED]
    lines = "".join(f"\n  {name}  {snr:.1f} dB" for name, snr in worst)
    return lines and f"\nThe most sensitive layers, each quantized alone:{lines}"


def _sensitivities(case: Case, asked: ConvertOptions) -> Iterator[tuple[str, float]]:
    task, runtime, weights = case.task, case.reference.original, case.reference.weights
    batch = case.samples.pieces[0] if case.samples else case.batch
    module, piece = task.module, batch.rows(slice(4 if task.batch_size >= 4 else 1))
    if task.name == "generate" and piece.length > _FEW_TOKENS:
        piece = piece.mapped(lambda tensor: tensor[:1, :_FEW_TOKENS])
    reference = quality.outputs_of(runtime, weights)(piece)
    layers = list(module.named_modules())
    with progress("finding the sensitive layers", len(layers)) as advance:
        for name, layer in layers:
            advance(1)
            own = {key: from_torch(tensor) for key, tensor in layer.named_parameters(name, recurse=False)}
            own = {key: tensor for key, tensor in own.items() if int8_weights.is_weight_matrix(tensor)}
            skipped = asked.quantize == "int8-dynamic" and isinstance(layer, nn.modules.conv._ConvNd)
            skipped |= asked.quantize != "int8-weights" and isinstance(layer, nn.Embedding)
            if skipped or not own or any(covers(pattern, key) for pattern in asked.keep_float for key in own):
                continue
            try:
                rounded = {
                    key: to_torch(dequantized(int8_weights.quantize_tensor(key, tensor))) for key, tensor in own.items()
                }
            except BadInput:
                continue
            with ExitStack() as hooks:
                if asked.quantize != "int8-weights":
                    hooks.callback(layer.register_forward_pre_hook(_round_input).remove)
                outputs = quality.outputs_of(runtime, weights | rounded)
                found = quality.measure(Selection(task), outputs, lambda _: reference, [piece])
            yield name or next(iter(own)), found.snr_db


def _round_input(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    if args and isinstance(args[0], torch.Tensor) and args[0].is_floating_point() and args[0].isfinite().all():
        return range_of("an input", args[0], is_typical=True).rounded(args[0]), *args[1:]
    return args
