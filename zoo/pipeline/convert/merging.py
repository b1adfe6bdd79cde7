"""A merge of an adapter: the base that it needs, the type that keeps its update, and the config that it leads to."""

import math
import re
from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import Any

from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.dtypes import DTYPES, is_float
from zoo.checkpoints.huggingface import model_config, model_files
from zoo.checkpoints.io.paths import in_any_case
from zoo.checkpoints.tensor import Tensor
from zoo.converters import patterns
from zoo.converters.weights import cast, lora, survival
from zoo.errors import BadInput
from zoo.models import registry, sources
from zoo.models.records import ModelRecord
from zoo.options import ConvertOptions, ModelOptions
from zoo.pipeline.load import open_checkpoint

LEAST_SHARE = 0.95  # of each weight's update
_TOKEN_TABLE = re.compile(r"emb|wte|lm_head|shared")


def changes_a_token_table(adapter: Checkpoint) -> bool:
    return any(map(_TOKEN_TABLE.search, adapter))


def open_base(adapter: Checkpoint, model: str | None, asked: ConvertOptions, opened: ExitStack) -> Checkpoint:
    """A file stores a tied table once. An adapter may change one of its uses alone, so the model gives the others."""
    source = str(asked.base)
    base = opened.enter_context(open_checkpoint(source))
    if sources.is_model(source) or not changes_a_token_table(adapter):
        return base
    folder = base.paths[0].parent
    if model is None and (config_file := in_any_case(folder, model_files.CONFIG)).is_file():
        may_tie = model_config.read_config(config_file).get("tie_word_embeddings") is not False
        model = f"hf:{folder.absolute()}" if may_tie else None
    if model and (record := registry.resolve(model)).library == "hf":
        from zoo.models.build import fit_checkpoint
        from zoo.models.stored_types import in_stored_types

        with suppress(BadInput):  # The base need not be a whole model of transformers.
            fitted = fit_checkpoint(record, base, ModelOptions(model_args=asked.model_args))
            return in_stored_types(fitted.weights, base) if fitted.weights.ties else base
    return base


def merged(
    adapter: Checkpoint, base: Checkpoint, asked: ConvertOptions, is_graph: bool = False
) -> tuple[Checkpoint, list[str]]:
    """In the base's types if they keep the update. Otherwise in float32, which is rounded only to what is asked for."""
    base = cast.dequantize(base)
    weights, notes = lora.merge(adapter, base)
    changed = [name for name, tensor in weights.items() if tensor is not base.get(name) and is_float(tensor.dtype)]
    if is_graph or asked.dtype or asked.quantize:
        spared = {name for name in weights if any(patterns.covers(pattern, name) for pattern in asked.keep_float)}
        if asked.dtype and not asked.quantize:
            types = {name: asked.dtype for name in changed if name not in spared}
            share, told = _surviving(base, weights, types, "survives")
            notes += [told + ". --dtype fp32 keeps all of it" * (share < LEAST_SHARE)] if told else []
        return _widened(weights, spared), notes
    usual = next(iter(model_config.float_types(base)), "float32")
    types = {name: base[name].dtype if name in base else usual for name in changed}
    share, told = _surviving(base, weights, types, "would survive")
    if share < LEAST_SHARE:
        return _widened(weights), [*notes, f"{told}, so the weights are written in float32. --dtype chooses a type"]
    narrowed = weights.mapped(lambda name, tensor: cast.cast_tensor(name, tensor, types.get(name, tensor.dtype)))
    return narrowed, notes


def changed_settings(record: ModelRecord, base: Checkpoint, weights: Checkpoint) -> dict[str, Any]:
    """The arguments that build a transformers model for the merged weights."""
    from zoo.models.transformers_models import config_of

    settings: dict[str, Any] = {"tie_word_embeddings": False} if len(weights.ties) < len(base.ties) else {}
    config = config_of(record)
    text = config.get_text_config()
    tables = [name for name, tensor in base.items() if tensor.shape[:1] == (getattr(text, "vocab_size", -1),)]
    for size in {weights[name].shape[0] for name in tables if weights[name].shape != base[name].shape}:
        text.vocab_size = size
        settings |= {key: text for key, part in vars(config).items() if part is text}
        settings |= {"vocab_size": size} if hasattr(config, "vocab_size") else {}
    return settings


def _surviving(base: Checkpoint, weights: Checkpoint, types: dict[str, str], verb: str) -> tuple[float, str]:
    """The least share of any weight's update that is left in these types, and the figures in words."""
    found = {
        name: survival.rounded(base[name], weights[name], dtype)
        for name, dtype in types.items()
        if DTYPES[dtype].size < 4 and name in base and base[name].shape[1:] == weights[name].shape[1:]
    }
    if not (found := {name: part for name, part in found.items() if part.update}):
        return 1.0, ""
    worst = min(found, key=lambda name: found[name].share)
    whole, least = (math.floor(100 * part.share) for part in (survival.total(found.values()), found[worst]))
    detail = f" ({least}% in {worst})" * (least < whole)
    return found[worst].share, f"{whole}% of the adapter's update {verb} in {types[worst]}{detail}"


def _widened(weights: Checkpoint, spared: Collection[str] = ()) -> Checkpoint:
    def wide(name: str, tensor: Tensor) -> Tensor:
        return tensor if name in spared or tensor.dtype == "float64" else cast.cast_tensor(name, tensor, "float32")

    return weights.mapped(wide)
