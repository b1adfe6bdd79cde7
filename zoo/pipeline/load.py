"""Opens any SOURCE as a checkpoint, a state dict or a module."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.reading import open_path, open_source
from zoo.errors import BadInput, warn
from zoo.models import registry, sources
from zoo.models.sources import Source
from zoo.options import ModelOptions

if TYPE_CHECKING:
    from collections import OrderedDict

    from torch import nn

    from zoo.models.build import Model
    from zoo.models.records import ModelRecord


def open_checkpoint(source: Source, *, key: str | None = None) -> Checkpoint:
    """An ordered mapping of names to lazy tensors. Close it, or use it in a `with` block. Files need no torch."""
    if not sources.is_model(source):
        return sources.open_file_source(source, key)
    if key is not None:
        raise BadInput(f"{source} is a model, with one set of weights: leave --key out.")
    return _model_weights(str(source))


def load_checkpoint(source: Source, *, key: str | None = None, dequantize: bool = False) -> "OrderedDict[str, Any]":
    """What `load_state_dict` takes, with the names and shapes of the file. No code in the file is run."""
    with open_checkpoint(source, key=key) as checkpoint:
        from zoo.converters.weights import cast
        from zoo.models.torch_state import to_state_dict

        if dequantize:
            return to_state_dict(cast.dequantize(checkpoint))
        if coded := {tensor.coding.encoding.name for tensor in checkpoint.values() if tensor.coding}:
            names = listing(sorted(coded))
            warn(f"{source}: plain tensors can't hold {names}, so they are decoded, as by dequantize=True")
        return to_state_dict(checkpoint)


def load_model(
    model: str,
    *,
    checkpoint: Source | None = None,
    key: str | None = None,
    map_file: Source | None = None,
    model_args: Mapping[str, Any] | None = None,
    random_weights: bool = False,
    seed: int = 0,
) -> "nn.Module":
    """The module in eval mode, with its pretrained weights or those of `checkpoint`."""
    from zoo.models.build import build

    options = ModelOptions(as_text(checkpoint), key, as_text(map_file), model_args or {}, random_weights, seed)
    return build(model, options).module


def published_state(record: "ModelRecord", options: ModelOptions) -> Checkpoint | None:
    """The published file, where it is known to be the module's state dict. That saves importing torch."""
    from zoo.models import pretrained

    as_published = not (options.checkpoint or options.model_args or options.random_weights)
    return (
        open_path(pretrained.pull(record)) if as_published and record.registered and record.library == "timm" else None
    )


def state_of(model: "Model", options: ModelOptions) -> Checkpoint:
    """The module's state dict. A hub model is built in float32, so its tensors get their published types back."""
    from zoo.models import pretrained
    from zoo.models.stored_types import in_stored_types
    from zoo.models.torch_state import from_state_dict

    state = from_state_dict(model.module.state_dict())
    if model.record.library != "hf" or options.checkpoint or options.random_weights:
        return state
    with open_source(pretrained.pull(model.record)) as published:
        return in_stored_types(state, published)


def _model_weights(name: str) -> Checkpoint:
    record = registry.resolve(name)
    if (weights := published_state(record, ModelOptions())) is not None:
        return weights
    from zoo.models.build import build

    return replace(state_of(build(record.name, ModelOptions()), ModelOptions()), format="model")


def as_text(source: Source | None) -> str | None:
    return None if source is None else os.fspath(source)
