"""Merges a LoRA adapter, as peft saves it, into the weights of its base model, a few rows at a time."""

import json
import math
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from zoo.checkpoints import arrays, notes
from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.dtypes import is_float
from zoo.checkpoints.encodings.rows import row_batches, row_reader
from zoo.checkpoints.huggingface.configs import ADAPTER
from zoo.checkpoints.io.streams import viewed
from zoo.checkpoints.tensor import Tensor
from zoo.converters.weights.cast import cast_tensor
from zoo.errors import BadInput
from zoo.models.matching import pair_names

_FACTOR = re.compile(r"(.*)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.default)?(?:\.weight|(\.bias))?")
_TOKENS = re.compile(r"(.*)\.token_adapter\.trainable_tokens_delta(?:\.default)?")
_WRAPPER = re.compile(r"\.((token_adapter\.)?base_layer|modules_to_save(\.default)?)\.")
_APPLIED = (
    *("r", "lora_alpha", "alpha_pattern", "rank_pattern", "use_rslora", "use_dora", "fan_in_fan_out", "lora_bias"),
    "trainable_token_indices",
)
# They chose the layers or shaped the training, and the tensors show the result.
_WITHOUT_EFFECT = (
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision", "bias"),
    *("inference_mode", "target_modules", "exclude_modules", "modules_to_save", "layers_pattern", "lora_dropout"),
    *("layers_to_transform", "megatron_core", "qalora_group_size", "eva_config", "runtime_config", "merge_weights"),
    *("init_lora_weights", "ensure_weight_tying"),
)
_KEEPING_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")  # Other ways to start change the base too.


def merge(adapter: Checkpoint, base: Checkpoint) -> tuple[Checkpoint, list[str]]:
    """The base, which holds plain floats, with the adapter in it, and notes. No sum is rounded to under float32."""
    config = _config(adapter)
    layers: dict[str, dict[str, Tensor]] = {}
    whole: dict[str, Tensor] = {}  # layers that were trained in full or resized, and biases
    rows: dict[str, Tensor] = {}  # of single tokens
    for name, tensor in adapter.items():
        name = name.removeprefix("base_model.model.")
        if factor := _FACTOR.fullmatch(name):
            layers.setdefault(factor[1], {})[factor[2] + (factor[3] or "")] = tensor
        elif tokens := _TOKENS.fullmatch(name):
            rows[f"{tokens[1]}.weight"] = tensor
        elif re.search(r"lora_|trainable_tokens", name):
            raise BadInput(f"zoo does not know how to merge the adapter's tensor {name}")
        elif ".original_module." not in name:  # Its trained copy runs in its place.
            whole[_WRAPPER.sub(".", name)] = tensor
    if not layers:
        raise BadInput("--base is for a LoRA adapter, and the source has no lora_A and lora_B tensors")
    targets = {layer: _target(layer, layers) for layer in layers}
    pairs = pair_names(base.entries, dict.fromkeys([*targets.values(), *whole, *rows]))
    targets = {layer: pairs.get(name, name) for layer, name in targets.items()}
    ties = {name: group for group in base.ties for name in group}
    entries = dict(base.entries)
    for name, tensor in whole.items():
        if not _is_trained_apart(name, config):
            entries |= dict.fromkeys(ties.get(pairs.get(name, name), ()), tensor)
    entries |= {pairs.get(name, name): tensor for name, tensor in whole.items()}
    tables = dict(entries)
    for name, trained in rows.items():
        own = pairs.get(name, name)
        entries |= dict.fromkeys(ties.get(own, [own]), _with_rows(name, tables.get(own), trained, config))
    if missing := [layer for layer in layers if targets[layer] not in entries]:
        raise BadInput(
            f"the base has no weight for the adapter's {listing(missing)}: "
            "it is another model, or stores a tied weight once"
        )
    orders = _evident_orders(base)
    for layer, factors in layers.items():
        name, scale = targets[layer], _scale(config, layer, factors)
        entries[name] = _merged(name, entries[name], factors, scale, _inputs_first(name, orders, config))
        if "B.bias" in factors:
            if (bias := name.removesuffix("weight") + "bias") not in entries:
                raise BadInput(f"the adapter adds a bias to {layer}, which has none in the base")
            entries[bias] = _with_bias(entries[bias], factors["B.bias"], scale)
    notes.retie(entries, base.ties)
    told = [f"merged the adapter into {len(layers)} weights"]
    if replaced := [name for name in whole if name in pairs]:
        told.append(f"took whole from the adapter: {listing(replaced)}")
    if added := [name for name in whole if name not in pairs]:
        told.append(f"added from the adapter, and not in the base: {listing(added)}")
    if untied := [name for group in base.ties if len({entries.get(name) for name in group}) > 1 for name in group]:
        told.append(f"no longer tied, as the adapter changes them differently: {listing(untied)}")
    merged = replace(base, entries=entries, files=adapter.files + base.files, skipped=adapter.skipped + base.skipped)
    return replace(merged, warnings=adapter.warnings + base.warnings), told


def _is_trained_apart(name: str, config: dict[str, Any]) -> bool:
    """peft trains a copy of each of modules_to_save, which leaves a tie."""
    return any(f"{module}." in name for module in config.get("modules_to_save") or ())


def _with_rows(name: str, table: Tensor | None, trained: Tensor, config: dict[str, Any]) -> Tensor:
    """Although peft calls them a delta, the trained rows take the place of the table's."""
    tokens = config.get("trainable_token_indices")
    if isinstance(tokens, dict):  # A head that is not listed shares the rows of its table.
        listed = [found for layer, found in tokens.items() if name.endswith(f"{layer}.weight")] or [*tokens.values()]
        tokens = listed[0] if len(listed) == 1 else None
    if table is None or not isinstance(tokens, list) or trained.shape != (len(tokens), *table.shape[1:]):
        raise BadInput(f"the adapter's rows of {name} do not fit the base, or its trainable_token_indices")
    if not all(isinstance(token, int) and 0 <= token < table.shape[0] for token in tokens):
        raise BadInput(
            f"the adapter trains tokens past the {table.shape[0]} rows of {name}, and does not hold the resized table. "
            "Save it with save_embedding_layers=True."
        )
    wide = cast_tensor(name, table, _wide_type(table))

    def stream() -> Iterator[bytes]:
        read, values, places = row_reader(wide), trained.numpy(), np.array(tokens)
        for start, count in row_batches(wide.shape):
            batch, inside = read(count).copy(), (start <= places) & (places < start + count)
            batch[places[inside] - start] = values[inside]
            yield batch.tobytes()

    return Tensor(wide.dtype, wide.shape, stream)


def _wide_type(tensor: Tensor) -> str:
    return "float64" if tensor.dtype == "float64" else "float32"


def _target(layer: str, layers: Collection[str]) -> str:
    """For nn.MultiheadAttention, peft adapts the joint input projection, and out_proj inside the wrapped layer."""
    if f"{layer}.base_layer.out_proj" in layers:
        return f"{layer}.in_proj_weight"
    return f"{layer}.weight".replace(".base_layer.", ".")


def _evident_orders(base: Checkpoint) -> dict[str, set[bool]]:
    """For each module, whether its layers hold [inputs, outputs], where a bias shows which axis is the outputs."""
    orders: dict[str, set[bool]] = {}
    for name, weight in base.items():
        bias = base.get(name.removesuffix("weight") + "bias")
        if name.endswith(".weight") and bias and len(set(weight.shape)) == len(weight.shape) == 2:
            orders.setdefault(_module_of(name), set()).add(bias.shape == weight.shape[1:])
    return orders


def _module_of(weight: str) -> str:
    return weight.rpartition(".")[0].rpartition(".")[0]


def _inputs_first(name: str, orders: dict[str, set[bool]], config: dict[str, Any]) -> bool | None:
    """For a square weight. Its neighbours come first: peft saves the fan_in_fan_out of the last layer it adapted."""
    near = orders.get(_module_of(name), set()) if _module_of(name) else set()
    if not near:
        return bool(config.get("fan_in_fan_out"))
    return True in near if len(near) == 1 else None


def _config(adapter: Checkpoint) -> dict[str, Any]:
    if ADAPTER not in adapter.metadata:
        raise BadInput("--base needs a LoRA adapter with its adapter_config.json, which says how strongly it applies")
    config = json.loads(adapter.metadata[ADAPTER])
    if not isinstance(config, dict) or str(config.get("peft_type", "LORA")).upper() != "LORA":
        raise BadInput("zoo merges LoRA adapters, and adapter_config.json names another peft_type")
    if (start := config.get("init_lora_weights")) not in _KEEPING_THE_BASE:
        raise BadInput(f"init_lora_weights={start!r} changed the base's weights too. Let peft save it as a plain LoRA.")
    if unknown := [name for name, value in config.items() if value and name not in _APPLIED + _WITHOUT_EFFECT]:
        raise BadInput(f"adapter_config.json sets {listing(unknown)}, which zoo does not apply. Merge it with peft.")
    return config


def _scale(config: dict[str, Any], layer: str, factors: dict[str, Tensor]) -> float:
    def setting(name: str, table: str) -> float:
        own = (
            value for pattern, value in (config.get(table) or {}).items() if re.fullmatch(rf"(.*\.)?({pattern})", layer)
        )
        value = next(own, config.get(name))
        if not isinstance(value, int | float):
            raise BadInput(f"adapter_config.json gives no {name}")
        return value

    down = factors.get("A", factors.get("embedding_A"))
    if down is None or not factors.keys() & {"B", "embedding_B"}:
        raise BadInput(f"the adapter lacks one of the two factors of {layer}")
    if down.shape[:1] != (rank := setting("r", "rank_pattern"),) or not rank:
        raise BadInput(f"the factor of {layer} has the shape {down.shape}, and adapter_config.json says rank {rank}")
    if bool(config.get("use_dora")) != ("magnitude_vector" in factors):
        raise BadInput(f"the adapter and its config disagree on whether {layer} uses DoRA")
    return setting("lora_alpha", "alpha_pattern") / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _merged(name: str, weight: Tensor, factors: dict[str, Tensor], scale: float, inputs_first: bool | None) -> Tensor:
    is_embedding = "embedding_A" in factors
    down, up = (factors[f"embedding_{side}" if is_embedding else side] for side in "AB")
    outputs, inputs, rank = up.shape[0], math.prod(down.shape[1:]), down.shape[0]
    if is_embedding or len(weight.shape) != 2 or inputs != outputs:
        turned = is_embedding or weight.shape == (inputs, outputs)
    elif inputs_first is None:
        raise BadInput(f"{name} is square, and nothing says which of its axes is the outputs. Merge it with peft.")
    else:
        turned = inputs_first
    shape = (inputs, outputs) if turned else (outputs, inputs)
    if (
        not is_float(weight.dtype)
        or up.size != outputs * rank
        or (weight.shape[0], math.prod(weight.shape[1:])) != shape
    ):
        raise BadInput(
            f"factors of shapes {up.shape} and {down.shape} do not fit {name}, of shape {weight.shape}: "
            "it is another base"
        )
    wide: Any = np.dtype(_wide_type(weight)).type

    def batches() -> Iterator[tuple[int, np.ndarray]]:
        left, right = up.numpy().astype(wide).reshape(outputs, rank), down.numpy().astype(wide).reshape(rank, inputs)
        left, right = (right.T, left.T) if turned else (left, right)
        read = row_reader(viewed(weight, shape))
        for start, count in row_batches(shape):
            yield start, read(count).astype(wide) + left[start : start + count] @ right * wide(scale)

    def stream() -> Iterator[bytes]:
        lengths = (
            factors["magnitude_vector"].numpy().astype(wide).reshape(outputs) if "magnitude_vector" in factors else None
        )
        if lengths is not None and turned:  # DoRA gives each output a length of its own.
            lengths = lengths / np.sqrt(sum(np.square(batch).sum(0) for _, batch in batches()))
        for start, batch in batches():
            if lengths is not None:
                batch *= (
                    lengths
                    if turned
                    else (lengths[start : start + len(batch)] / np.linalg.norm(batch, axis=1))[:, None]
                )
            yield batch.tobytes()

    return Tensor(_wide_type(weight), weight.shape, stream)


def _with_bias(bias: Tensor, added: Tensor, scale: float) -> Tensor:
    if added.shape != bias.shape:
        raise BadInput(f"the adapter's bias of shape {added.shape} does not fit the base's {bias.shape}")
    return arrays.computed(
        _wide_type(bias), bias.shape, lambda: bias.numpy().astype(float) + added.numpy().astype(float) * scale
    )
