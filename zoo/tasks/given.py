"""The batch that `--inputs` gives: a file of tensors, or in the library the values themselves."""

import difflib
from collections.abc import Container
from dataclasses import replace

import torch
from torch import nn

from zoo.checkpoints.arrays import dequantized
from zoo.checkpoints.checkpoint import listing
from zoo.errors import BadInput, warn
from zoo.models import sources
from zoo.models.batch import Batch, argument_names, takes_any_keyword
from zoo.models.torch_state import to_torch
from zoo.options import BatchOptions
from zoo.options.shared import MOST_VALUES

_MISSPELT = 0.85  # the least likeness of two names


def read_inputs(source: str, module: nn.Module, not_inputs: Container[str] = ()) -> Batch:
    """`not_inputs` are arrays that the caller reads, in lower case."""
    with sources.open_file_source(source) as file:
        keys = {name.lower(): name for name in file} | {name: name for name in file}

        def read(name: str) -> torch.Tensor:
            if file[keys[name]].size > MOST_VALUES:
                raise BadInput(f"{source}: {name} is past the limit of {MOST_VALUES:,} values")
            tensor = to_torch(dequantized(file[keys[name]]))
            return tensor.float() if tensor.is_floating_point() else tensor  # NumPy's default is float64.

        arguments = [name for name in argument_names(module) if name != "labels"]
        inputs = {name: read(name) for name in arguments if name in keys}
        first = getattr(module, "main_input_name", None) or next(iter(arguments), "input")
        taken = {keys[name] for name in (*inputs, "labels") if name in keys}
        if first not in inputs and (alias := next((name for name in ("input", "tensor") if name in keys), None)):
            inputs, taken = {first: read(alias), **inputs}, taken | {keys[alias]}
        if not inputs:
            wanted = listing(list(dict.fromkeys(["input", *arguments])))
            raise BadInput(f"{source} holds {listing(list(file))}, and none of the model's inputs: {wanted}")
        unread = [name for name in file if name not in taken and name.lower() not in not_inputs]
        if takes_any_keyword(module):
            inputs, unread = inputs | {name: read(name) for name in unread}, []
        lacking = [name for name in (*arguments, "labels") if name not in inputs and name not in keys]
        for name in unread:  # The model would run without its mask, say, and a graph would lack that input.
            if meant := difflib.get_close_matches(name.lower(), lacking, 1, _MISSPELT):
                raise BadInput(f"{source} holds {name}, and the model takes {meant[0]}. Rename it, or leave it out.")
        if unread:
            warn(f"{source} holds {listing(unread)}, which the model does not take. It takes {listing(arguments)}.")
        labels = read("labels") if "labels" in keys else None
        batch = Batch(inputs, int(not arguments), labels, unread=tuple(unread))
    for name, tensor in inputs.items():
        if not tensor.numel():
            raise BadInput(f"{source}: {name} is empty")
    leading = next((at for at, name in enumerate(inputs) if arguments[at : at + 1] != [name]), len(inputs))
    return batch if not arguments or hasattr(module, "main_input_name") else replace(batch, positional=leading)


def given_batch(module: nn.Module, options: BatchOptions, not_inputs: Container[str] = ()) -> Batch:
    if isinstance(options.inputs, str):
        batch = read_inputs(options.inputs, module, not_inputs)
    else:
        batch = Batch.of_values(module, options.inputs)
    shape = options.input_shape
    if shape and [tensor.shape[1:] for tensor in batch.tensors.values()][:1] != [shape]:
        raise BadInput(
            f"{label_of(options.inputs)} holds a batch of shape {batch.shape}, "
            f"which is not made of --input-shape {shape}"
        )
    return batch


def label_of(inputs: object) -> str:
    return sources.label(inputs) if isinstance(inputs, str) else "inputs="
