"""The batch that `--inputs` gives: a file, or in the library the values themselves. Both mean the same."""

import difflib
import inspect
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from zoo.checkpoints.arrays import dequantized
from zoo.checkpoints.checkpoint import Checkpoint, TorchName, listing, map_entry
from zoo.checkpoints.pickles.weights import AS_SAVED, ROOT
from zoo.checkpoints.reading import open_source
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput, warn
from zoo.models import sources
from zoo.models.batch import LABELS, Batch, argument_names, keyword_names, takes_any_keyword
from zoo.models.torch_state import to_torch
from zoo.options import BatchOptions
from zoo.options.shared import MOST_VALUES

_MISSPELT = 0.85  # the least likeness of two names
_ALIASES = ("input", "tensor")


def given_batch(module: nn.Module, options: BatchOptions, not_inputs: Container[str] = ()) -> Batch:
    """Labels are apart from the inputs, unless the model can't run without them."""
    if isinstance(options.inputs, str):
        batch = _read(options.inputs, module, not_inputs)
    else:
        batch = Batch.of_values(module, options.inputs)
    if LABELS in list(batch.inputs)[batch.positional :] and not _needs_labels(module):
        inputs = {name: value for name, value in batch.inputs.items() if name != LABELS}
        batch = replace(batch, inputs=inputs, labels=batch.inputs[LABELS])
    shape = options.input_shape
    if shape and [tensor.shape[1:] for tensor in batch.tensors.values()][:1] != [shape]:
        raise BadInput(
            f"{label_of(options.inputs)} holds a batch of shape {batch.shape}, "
            f"which is not made of --input-shape {shape}"
        )
    return batch


def with_its_labels(batch: Batch, module: nn.Module, has_a_loss: bool) -> Batch:
    """For a model that takes labels, and so computes a loss of its own."""
    if batch.labels is None or batch.kind != "inputs" or LABELS not in keyword_names(module):
        return batch
    labels = batch.labels if has_a_loss or isinstance(batch.labels, torch.Tensor) else None
    return replace(batch, inputs=batch.inputs | {LABELS: batch.labels}, labels=labels)


def label_of(inputs: object) -> str:
    return sources.label(inputs) if isinstance(inputs, str) else "inputs="


def _needs_labels(module: nn.Module) -> bool:
    argument = inspect.signature(module.forward).parameters.get(LABELS)
    return argument is not None and argument.default is argument.empty


def _read(source: str, module: nn.Module, not_inputs: Container[str]) -> Batch:
    """`not_inputs` are arrays that the caller reads, in lower case."""
    with _opened(source, {*keyword_names(module), *_ALIASES}, takes_any_keyword(module)) as file:
        if ROOT in file.entries:
            return Batch.of_values(module, _value(source, ROOT, file.entries[ROOT]))
        if lost := [name for name in file.skipped if name in keyword_names(module)]:
            raise BadInput(f"{source}: {lost[0]} is an object, which can't be read without running code.")
        batch = _of_entries(source, file.entries, module, not_inputs)
        return replace(batch, unread=(*batch.unread, *file.skipped * (file.key == AS_SAVED)))


def _opened(source: str, names: set[str], takes_any: bool) -> Checkpoint:
    """A pickle is read as it was saved. Any other file, and one whose tensors lie deeper, is read as weights are."""
    with suppress(BadInput):
        file = open_source(sources.existing(source), AS_SAVED)
        if file.key == AS_SAVED and (
            takes_any or any(key == ROOT or {key, key.lower()} & names for key in file.entries)
        ):
            return file
        file.close()
    return sources.open_file_source(source)


def _of_entries(source: str, entries: Mapping[str, Any], module: nn.Module, not_inputs: Container[str]) -> Batch:
    keys = {name.lower(): name for name in entries} | {name: name for name in entries}
    arguments = argument_names(module)
    taken = {name: keys[name] for name in (*keyword_names(module), LABELS) if name in keys}
    first = getattr(module, "main_input_name", None) or next(iter(arguments), "input")
    if first not in taken and (alias := next((keys[name] for name in _ALIASES if name in keys), None)):
        taken = {first: alias} | {name: key for name, key in taken.items() if key != alias}
    unread = [name for name in entries if name not in taken.values() and name.lower() not in not_inputs]
    if takes_any_keyword(module):
        taken, unread = taken | {name: name for name in unread}, []
    if not taken.keys() - {LABELS}:
        wanted = listing(list(dict.fromkeys(["input", *arguments])))
        raise BadInput(f"{source} holds {listing(list(entries))}, and none of the model's inputs: {wanted}")
    lacking = [name for name in (*keyword_names(module), LABELS) if name not in taken and name not in keys]
    for name in unread:  # The model would run without its mask, say, and a graph would lack that input.
        if meant := difflib.get_close_matches(name.lower(), lacking, 1, _MISSPELT):
            raise BadInput(f"{source} holds {name}, and the model takes {meant[0]}. Rename it, or leave it out.")
    if unread:
        warn(f"{source} holds {listing(unread)}, which the model does not take. It takes {listing(arguments)}.")
    inputs = {name: _value(source, name, entries[key]) for name, key in taken.items()}
    leading = next(
        (at for at, name in enumerate(inputs) if arguments[at : at + 1] != [name] or name == LABELS), len(inputs)
    )
    positional = int(first in inputs) if not arguments else 0 if hasattr(module, "main_input_name") else leading
    return Batch(inputs, positional, unread=tuple(unread))


def _value(source: str, name: str, entry: Any) -> Any:
    def read(name: str, stored: Tensor) -> torch.Tensor:
        if stored.size > MOST_VALUES:
            raise BadInput(f"{source}: {name} is past the limit of {MOST_VALUES:,} values")
        tensor = to_torch(dequantized(stored))
        return tensor.float() if tensor.is_floating_point() else tensor  # NumPy's default is float64.

    if isinstance(entry, Tensor) and not entry.size:
        raise BadInput(f"{source}: {name} is empty")
    return getattr(torch, entry.name) if isinstance(entry, TorchName) else map_entry(name, entry, read)
