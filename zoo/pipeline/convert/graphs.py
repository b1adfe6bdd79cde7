"""Which graphs a model becomes, with which axes, and the folder that holds several."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx
import torch

from zoo.checkpoints.atomic_folder import staged_folder
from zoo.checkpoints.checkpoint import listing
from zoo.checkpoints.huggingface import model_config, model_files
from zoo.converters.folder.companions import copy_companion, write_config
from zoo.converters.onnx import cached, files
from zoo.converters.onnx.export import Export, export, fixed_axes
from zoo.errors import BadInput
from zoo.models.batch import Batch
from zoo.models.companions import companions_of
from zoo.options import ConvertOptions
from zoo.pipeline.convert.origin import Origin
from zoo.pipeline.convert.parts import with_the_adapters_tokenizer
from zoo.progress import progress
from zoo.tasks.base import Task
from zoo.tasks.datasets import make_batch
from zoo.tasks.media.base import Axes
from zoo.validate.backends.module.eager import EagerRuntime
from zoo.validate.backends.module.state import starting_weights
from zoo.validate.core.runtime import Setup

ALONE, ENCODER, DECODER = "model.onnx", "encoder_model.onnx", "decoder_model_merged.onnx"


@dataclass
class Graphs:
    graphs: dict[str, onnx.ModelProto]  # by their names in a folder
    batches: list[Batch]  # to check them on
    notes: list[str]
    derived: list[str] = field(default_factory=list)  # outputs that the model itself does not have


def check_options(task: Task, asked: ConvertOptions, is_folder: bool) -> None:
    if not asked.kv_cache:
        return
    if not (task.generates and task.main_input):
        raise BadInput(f"--kv-cache is for a transformers model that generates, and {task.model.record.name} is none.")
    if task.name == "describe":
        raise BadInput("--kv-cache writes only the language model, without its images: add --task generate.")
    if task.has_a_decoder and not is_folder:
        raise BadInput(
            "with --kv-cache this model is two graphs, an encoder and a decoder: give a DEST that ends in /."
        )
    if asked.quantize == "int8-static":
        raise BadInput("int8-static can't calibrate a graph with a cache. Use int8-dynamic or int8-weights.")
    if asked.dynamic:
        raise BadInput("with --kv-cache every axis that can vary does: leave --dynamic out.")


@progress("exporting to ONNX")
def exported(task: Task, asked: ConvertOptions) -> Graphs:
    batch = make_batch(task, asked.batch_options)
    setup, required = Setup(batch, starting_weights(task.module)), _asked_axes(asked, batch)
    plain = EagerRuntime(task.module, dtype=torch.float32)
    few = batch if batch.kind == "inputs" else batch.rows(slice(2))  # A user's first axis may be no batch.
    outputs = plain.run(replace(setup, batch=few)).outputs  # A wrong shape is no exporter's fault.
    derived = task.derived(outputs, few)
    with plain.prepared(setup, sparing=all(held.dtype == torch.float32 for held in task.module.parameters())):
        if asked.kv_cache:
            parts = _for_generation(task, batch, asked.opset)
        else:
            how: dict[str, Any] = {"may_be_fixed": True, "counted": task.counted(outputs | derived)}
            parts = {ALONE: export(task.module, batch, asked.opset, task.axes(batch), required, task.derived, **how)}
    notes = [note for part in parts.values() for note in part.notes]
    if fixed := [axis for part in parts.values() for axis in fixed_axes(part.graph)]:
        notes.append(f"these axes are fixed: {', '.join(fixed)}")
    if task.generates and not asked.kv_cache and task.name != "describe":
        notes.append("the graph has no cache, so it reads the whole text again for each token. --kv-cache adds one")
    batches = _to_check(batch, next(iter(parts.values())))
    return Graphs({name: part.graph for name, part in parts.items()}, batches, notes, list(derived))


def _to_check(batch: Batch, first: Export) -> list[Batch]:
    if first.fixed_batch:
        return [first.fixed_batch, *filter(None, [first.other_sizes])]
    single = batch.resized(1)
    single = replace(single, inputs=single.inputs | first.other_sizes.inputs) if first.other_sizes else single
    return [batch.resized(max(3, min(batch.size, 5))), single]


def save_folder(
    graphs: dict[str, onnx.ModelProto],
    dest: Path,
    origin: Origin,
    asked: ConvertOptions,
    approve: Callable[[Path], None],
) -> list[Path]:
    """With the configs, tokenizer and processor that a server needs beside them."""
    assert origin.model is not None
    model = origin.model()
    with staged_folder(dest, asked.force) as folder:
        provenance = origin.provenance.final()
        (folder / model_files.GRAPHS).mkdir()
        written = [
            path
            for name, graph in graphs.items()
            for path in files.write(files.noted(graph, provenance), folder / model_files.GRAPHS / name)
        ]
        for name, source in with_the_adapters_tokenizer(companions_of(model.record), origin).files.items():
            copy_companion(source, folder / name)
            written.append(folder / name)
        written += _settle_config(folder / model_files.CONFIG, model.module, asked)
        if sides := [path.name.removesuffix("_data") for path in written if path.name.endswith(".onnx_data")]:
            config = model_config.read_config(folder / model_files.CONFIG)  # transformers.js fetches none unless told.
            settings = config.get("transformers.js_config", {}) | {"use_external_data_format": dict.fromkeys(sides, 1)}
            write_config(folder / model_files.CONFIG, config | {"transformers.js_config": settings})
        approve(written[0] if origin.adapter else folder)  # An adapter's tokenizer is meant to differ from its base's.
    return [dest / path.relative_to(folder) for path in written]


def _settle_config(path: Path, module: Any, asked: ConvertOptions) -> list[Path]:
    """The source's copy stays, unless the module was built otherwise. Returns the file if it is new."""
    if not path.exists():
        module.config.to_json_file(path)
        return [path]
    from zoo.converters.folder.stock import changed_config

    published = model_config.read_config(path)
    if (config := changed_config(published, module, dict(asked.model_args))) != published:
        write_config(path, config)
    return []


def _for_generation(task: Task, batch: Batch, opset: int | None) -> dict[str, Export]:
    if not task.has_a_decoder:
        return {ALONE: cached.export_decoder(task.module, None, opset)}
    source = batch.for_the_encoder
    encoder = cached.export_encoder(task.module, source, opset, task.axes(source))
    return {ENCODER: encoder, DECODER: cached.export_decoder(task.module, source, opset)}


def _asked_axes(asked: ConvertOptions, batch: Batch) -> Axes:
    axes: Axes = {}
    tensors = batch.tensors
    for text in asked.dynamic:
        typed, _, number = (part.strip() for part in text.rpartition(":"))
        name = typed if typed in tensors else next((known for known in tensors if known.lower() == typed.lower()), None)
        if name is None or not number.removeprefix("-").isdecimal():
            raise BadInput(
                f"--dynamic takes INPUT:AXIS, not {text!r}. The model's inputs are {listing(list(tensors))}."
            )
        if not -(rank := tensors[name].ndim) <= int(number) < rank:
            raise BadInput(
                f"--dynamic {text}: {name} has the shape {list(tensors[name].shape)}, and its axes count from 0."
            )
        axis = int(number) % rank
        axes.setdefault(name, {})[axis] = f"{name}_{axis}".replace(".", "_")
    return axes
