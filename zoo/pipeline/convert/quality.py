"""Measures a lossy file against its float32 model, and refuses one that is below the floor."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from zoo.checkpoints.arrays import dequantized
from zoo.converters import int8_weights
from zoo.converters.onnx.ranges import range_of
from zoo.converters.patterns import covers
from zoo.errors import BadInput, CheckFailed, warn
from zoo.flags import given, spelled
from zoo.models.torch_state import from_torch, to_torch
from zoo.options import ConvertOptions
from zoo.pipeline.convert.result import Quality
from zoo.progress import progress
from zoo.tasks.base import Samples, Task
from zoo.tasks.figures import TOP1
from zoo.validate import fidelity
from zoo.validate.outputs import Selection
from zoo.validate.policy import limits
from zoo.validate.runtimes.base import Runtime, Setup, Tensors
from zoo.validate.runtimes.borrowing import starting_weights
from zoo.validate.runtimes.eager import EagerRuntime

_NAMED = 5
_FEW_TOKENS = 32  # There is a run for each layer.


def measure_quality(
    task: Task, runtime: Runtime, weights: Tensors, test: Samples, kind: str, asked: ConvertOptions
) -> Quality:
    """`runtime` and `weights` are those of the reloaded file."""
    setup = Setup(test.pieces[0], starting_weights(task.module))
    original = fidelity.outputs_of(EagerRuntime(task.module, dtype=torch.float32), setup.weights)
    found = fidelity.measure(Selection(task), fidelity.outputs_of(runtime, weights), original, test.pieces)
    for option in given(asked, *found.unused_options()):
        unused = f"{option} does not apply: this model's outputs are not measured that way"
        if option != "--min-agreement":
            raise BadInput(f"{unused}. Leave it out.")
        warn(unused)
    figures = found.judged_figures(kind, asked)
    top1 = next((figure.value for figure in figures if figure.name == TOP1), None)
    floors = found.floor_db(kind, asked), limits.of_figure(TOP1, kind, asked)
    quality = Quality(found.snr_db, floors[0], test.description, top1, floors[1], figures=figures)
    if quality.passed:
        return quality
    deciding = [figure for figure in figures if figure.limit is not None]
    message = f"the result has a signal-to-noise ratio of {found.snr_db:.1f} dB (floor {floors[0]:g})"
    message += "".join(f", {figure}" for figure in deciding) + f" on {test.description}, so it was discarded."
    if kind == "int8" and (worst := sorted(_sensitivities(task, setup, asked), key=lambda pair: pair[1])[:_NAMED]):
        message += "\nThe most sensitive layers, each quantized alone:"
        message += "".join(f"\n  {name}  {snr:.1f} dB" for name, snr in worst)
    options = ["min_snr"] * (found.snr_db < floors[0])
    options += [limits.FIGURES[figure.name].option for figure in deciding if not figure.passed]
    flags = " and ".join(spelled(asked, option) for option in options)
    raise CheckFailed(f"{message}\nSpare layers with --keep-float, or move the limit with {flags}.")


def _sensitivities(task: Task, setup: Setup, asked: ConvertOptions) -> Iterator[tuple[str, float]]:
    module, piece = task.module, setup.batch.rows(slice(4 if task.batch_size >= 4 else 1))
    if task.name == "generate" and piece.length > _FEW_TOKENS:
        piece = piece.mapped(lambda held: held[:1, :_FEW_TOKENS])
    runtime = EagerRuntime(module, dtype=torch.float32)
    reference = fidelity.outputs_of(runtime, setup.weights)(piece)
    layers = list(module.named_modules())
    with progress("finding the sensitive layers", len(layers)) as advance:
        for name, layer in layers:
            advance(1)
            own = {key: from_torch(held) for key, held in layer.named_parameters(name, recurse=False)}
            own = {key: held for key, held in own.items() if int8_weights.is_weight_matrix(held)}
            skipped = asked.quantize == "int8-dynamic" and isinstance(layer, nn.modules.conv._ConvNd)
            skipped |= asked.quantize != "int8-weights" and isinstance(layer, nn.Embedding)
            if skipped or not own or any(covers(pattern, key) for pattern in asked.keep_float for key in own):
                continue
            try:
                rounded = {
                    key: to_torch(dequantized(int8_weights.quantize_tensor(key, held))) for key, held in own.items()
                }
            except BadInput:
                continue
            with ExitStack() as hooks:
                if asked.quantize != "int8-weights":
                    hooks.callback(layer.register_forward_pre_hook(_round_input).remove)
                outputs = fidelity.outputs_of(runtime, setup.weights | rounded)
                found = fidelity.measure(Selection(task), outputs, lambda _: reference, [piece], with_figures=False)
            yield name or next(iter(own)), found.snr_db


def _round_input(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    if args and isinstance(args[0], torch.Tensor) and args[0].is_floating_point() and args[0].isfinite().all():
        return range_of("an input", args[0], is_typical=True).rounded(args[0]), *args[1:]
    return args
