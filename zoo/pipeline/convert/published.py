"""The origin of a folder or a GGUF file: where it can be, the model's own file as it stands, which needs no torch."""

import re
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.digest import Provenance
from zoo.checkpoints.huggingface import configs, model_files
from zoo.checkpoints.reading import open_file, open_folder
from zoo.errors import BadInput, warn
from zoo.models import pretrained, registry, sources
from zoo.models.records import ModelRecord
from zoo.models.sources import Source
from zoo.options import ConvertOptions
from zoo.pipeline.convert.origin import Origin, open_origin, provenance_of, public_name

_WRAPPED = re.compile(r"^module\.|(^|\.)(_orig_mod|_\w+_wrapped_module|base_layer)\.")


def open_published(model: str | None, file: Source | None, asked: ConvertOptions, opened: ExitStack) -> Origin:
    is_merge = bool(asked.base and file and not model)
    if is_merge:
        model = asked.base if sources.is_model(str(asked.base)) else sources.model_in(str(asked.base))
    if model is None:
        raise BadInput(
            "weights alone have no config or tokenizer. Give their folder, with its config.json, "
            "or say which model they belong to: add --model hf:ORG/REPO."
        )
    record = registry.resolve(model)
    if record.library != "hf" and (record.library != "factory" or record.registered):
        raise BadInput(f"{model} is not a transformers model, and has no config to write. Write a file of weights.")
    if asked.strip_prefix and file is None:
        raise BadInput("with --strip-prefix the weights would no longer fit the model.")
    is_changed = asked.model_args or asked.random_weights or asked.key or asked.map_file or asked.strip_prefix
    if record.library != "hf" or is_changed or (not is_merge and (file or asked.base)):
        return open_origin(record.name, file, asked, opened)
    weights = opened.enter_context(_open_own_file(record))
    if not _is_stock(weights):
        return open_origin(record.name, file or weights.paths[0], asked, opened)
    if file is None:
        provenance = Provenance(public_name(record.name), weights.paths, asked.for_provenance)
        origin = Origin(weights, provenance, record=record, as_saved=True)
    elif (merged := _merged(file, weights, asked, opened)) is None:
        return open_origin(record.name, file, replace(asked, base=record.name), opened)
    else:
        origin = replace(merged, record=record)
    for message in origin.weights.warnings:
        warn(f"{record.name}: {message}")
    return origin


def _open_own_file(record: ModelRecord) -> Checkpoint:
    """Without the layers of sentence-transformers' modules, which have files of their own."""
    path = pretrained.pull(record)
    return open_folder(path, with_rest=False) if path.is_dir() else open_file(path)


def _is_stock(weights: Checkpoint) -> bool:
    """Whether from_pretrained would read this file. Any other has to be fitted to the model first."""
    return (
        model_files.is_stock_weights(weights.paths[0].name)
        and weights.format in ("safetensors", "shards", "torch", "torch-stream")
        and weights.key is None
        and not any(map(_WRAPPED.search, weights))
    )


def _merged(file: Source, base: Checkpoint, asked: ConvertOptions, opened: ExitStack) -> Origin | None:
    """None where only the module can tell what the adapter's names mean, or whether a tie survives it."""
    from zoo.pipeline.convert import merging

    adapter = opened.enter_context(sources.open_file_source(file, to_merge=True))
    if configs.ADAPTER not in adapter.metadata or merging.changes_a_token_table(adapter):
        return None
    try:
        weights, notes = merging.merged(adapter, base, asked)
    except BadInput:
        return None
    if any(name not in base or tensor.shape != base[name].shape for name, tensor in weights.items()):
        return None
    folder = Path(adapter.paths[0]).parent
    return Origin(weights, provenance_of(file, None, weights, asked), notes=notes, as_saved=True, adapter=folder)
