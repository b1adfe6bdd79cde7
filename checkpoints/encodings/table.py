"""The one way from stored tensors to weights, and from a weight to its values and its encoding."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from zoo.checkpoints.arrays import dequantized
from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.encodings import (
    awq,
    bitsandbytes,
    compressed_tensors,
    gptq,
    mlx,
    scaled_floats,
    torchao,
    unexplained,
    unknown,
)
from zoo.checkpoints.encodings.affine import Affine
from zoo.checkpoints.encodings.base import Stored
from zoo.checkpoints.encodings.plain import Plain
from zoo.checkpoints.huggingface.configs import QUANTIZATION
from zoo.checkpoints.io import json_text
from zoo.checkpoints.tensor import Encoding, Tensor
from zoo.errors import BadInput, brief, warn


class Scheme(NamedTuple):
    ending: str  # of the name of one tensor that each such weight has
    read: Callable[[Stored, str], tuple[str, Tensor] | None]  # takes the name without it, and gives the weight


SCHEMES = (
    Scheme(".quant_state.bitsandbytes__nf4", bitsandbytes.read_4bit),
    Scheme(".quant_state.bitsandbytes__fp4", bitsandbytes.read_4bit),
    Scheme("SCB", bitsandbytes.read_int8),
    Scheme("qweight", gptq.read),
    Scheme("qweight", awq.read),
    Scheme("_scale", compressed_tensors.read),
    Scheme("scales", mlx.read),
    Scheme("qdata", torchao.read_flattened),
    Scheme("blocks", scaled_floats.read_experts),
    Scheme("", scaled_floats.read),
)
METHODS = (
    *("awq", "bitsandbytes", "compressed-tensors", "fbgemm-fp8", "fp8", "gptq", "mlx", "modelopt", "mxfp4", "mxfp8"),
    *("onnx", "torchao"),
)
_OF_ACTIVATIONS = re.compile(
    r"(^|\.)((input|output|(\w+_)?activation)_(global_)?(scale(_ub)?|zero_point)|scale_input"
    rf"|_\w+_({'|'.join(torchao.ACTIVATION_SCALES)}))$"
)
_OF_ATTENTION = re.compile(r"\.([qkv]|kv|prob)_(scale|zero_point)$|^scaled_fp8$")


class Undecodable(BadInput):
    """The real values of some weights can't be told. Their stored tensors can still be copied."""


@dataclass
class Recognised:
    weights: dict[str, Tensor] = field(default_factory=dict)  # those that several stored tensors make up
    owners: dict[str, str] = field(default_factory=dict)  # for each of those stored tensors, its weight
    activation_scales: list[str] = field(default_factory=list)


def decode(tensor: Tensor) -> tuple[Tensor, Encoding]:
    if tensor.coding:
        return dequantized(tensor), tensor.coding.encoding
    if scaling := tensor.quantization:
        return dequantized(tensor), Affine.of_codes(tensor.numpy(), scaling.axis)
    return tensor, Plain(tensor.dtype)


def gathered(checkpoint: Checkpoint) -> Checkpoint:
    """One tensor for each weight, under its own name and shape. Refuses what only looks like plain numbers."""
    try:
        found = recognise(checkpoint)
        if checkpoint.is_partial and (found.weights or any(map(scaled_floats.is_fp8, checkpoint.values()))):
            raise Undecodable("it is one file of a set, and scales of its codes may be in the others")
    except Undecodable as error:
        source = f"{checkpoint.paths[0]}: " if checkpoint.paths else ""
        advice = "Its real values can't be told, so it can only be copied as it is, without --dtype or --quantize."
        raise Undecodable(f"{source}{error}. {advice}") from error
    entries, dropped = {}, set(found.activation_scales)
    for name, entry in checkpoint.entries.items():
        if owner := found.owners.get(name):
            entries[owner] = found.weights[owner]
        elif name not in dropped:
            entries[name] = entry
    explaining = {*found.weights, *checkpoint.entries, "tensor_names"} if found.weights else set()  # torchao's keys
    metadata = {key: text for key, text in checkpoint.metadata.items() if not (is_config(key) or key in explaining)}
    result = replace(checkpoint, entries=entries, metadata=metadata, skipped=list(checkpoint.skipped), warnings=[])
    result.skip(found.activation_scales, "left out the scales of activations, which decoded weights have no use for")
    for message in (news := [message for message in result.warnings if message not in checkpoint.warnings]):
        warn(message)
    result.warnings = checkpoint.warnings + news
    return result


def recognise(checkpoint: Checkpoint) -> Recognised:
    found = Recognised()
    # A pipeline's components each have a config of their own.
    prefixes = [key.removesuffix(QUANTIZATION) for key in checkpoint.metadata if is_config(key)]
    groups: dict[str, dict[str, Tensor]] = {prefix: {} for prefix in sorted({"", *prefixes}, key=len, reverse=True)}
    for name, entry in checkpoint.entries.items():
        if isinstance(entry, Tensor):
            prefix = next(prefix for prefix in groups if name.startswith(prefix))
            groups[prefix][name[len(prefix) :]] = entry
    for prefix, tensors in groups.items():
        config = _checked(checkpoint.metadata.get(prefix + QUANTIZATION, "{}"))
        own = _recognise_in(Stored(tensors, config, checkpoint.metadata))
        found.weights |= {prefix + name: weight for name, weight in own.weights.items()}
        found.owners |= {prefix + part: prefix + name for part, name in own.owners.items()}
        found.activation_scales += [prefix + name for name in own.activation_scales]
    return found


def is_config(key: str) -> bool:
    return key == QUANTIZATION or key.endswith(f".{QUANTIZATION}")


def _checked(text: str) -> dict[str, Any]:
    try:
        config = dict(json_text.loads(text, QUANTIZATION))
        method = Stored({}, config, {}).method
        if "unreadable" in config:
            raise BadInput(config["unreadable"])
        if config and method not in METHODS:
            raise BadInput(
                f"its config names the quantization method {config.get('quant_method')!r}, which zoo does not know"
            )
        if key := unexplained.setting(config):
            raise BadInput(f"its config sets {key}, which changes what the weights mean, and which zoo does not apply")
        if method == "compressed-tensors":
            compressed_tensors.check_config(config)
    except BadInput as error:
        raise Undecodable(str(error)) from error
    except (ValueError, TypeError, AttributeError) as error:
        raise Undecodable(f"its quantization config is malformed ({brief(error)})") from error
    return config


def _recognise_in(stored: Stored) -> Recognised:
    found, tied = Recognised(), dict[tuple[Tensor, ...], Tensor]()
    for scheme in SCHEMES:
        for name in stored.tensors:
            if name.endswith(scheme.ending) and name not in found.owners and (read := _read(scheme, stored, name)):
                owner, weight = read
                if owner in found.weights or (owner in stored.tensors and owner not in stored.taken):
                    raise Undecodable(f"{owner} is there twice: as a tensor, and encoded in {name}")
                found.weights[owner] = tied.setdefault(tuple(stored.tensors[part] for part in stored.taken), weight)
                found.owners |= dict.fromkeys(stored.taken, owner)
    found.activation_scales = _activation_scales(stored, found)
    explained = {*found.owners, *found.activation_scales}
    rest = {name: tensor for name, tensor in stored.tensors.items() if name not in explained}
    # llama.cpp keeps the overall scale of an NVFP4 weight in a tensor of its own.
    in_gguf = {name for name, tensor in rest.items() if tensor.coding and tensor.coding.encoding.name == "NVFP4"}
    if seen := unexplained.tensors([name for name in rest if name not in in_gguf], [*found.weights, *in_gguf]):
        raise Undecodable(seen)
    if seen := unknown.undecoded(rest, is_quantized=bool(stored.config or found.weights)):
        hint = (
            f"zoo does not know as {stored.method}"
            if stored.config
            else "zoo does not know, or whose config.json is missing"
        )
        raise Undecodable(f"{seen}: a scheme that {hint}")
    return found


def _activation_scales(stored: Stored, found: Recognised) -> list[str]:
    """Those that only round activations. One for each input may be a smoothing, which the weight makes up for."""
    layers = {name.rpartition(".")[0]: weight for name, weight in found.weights.items()}
    listed = set(stored.config.get("activation_scales", ()))

    def only_rounds(name: str, tensor: Tensor) -> bool:
        if (weight := layers.get(name.rpartition(".")[0])) and _OF_ACTIVATIONS.search(name):
            is_of_experts = len(weight.shape) > 2 and tensor.size == weight.shape[0]
            return tensor.size == 1 or is_of_experts or stored.method == "compressed-tensors"
        return bool(layers and _OF_ATTENTION.search(name)) and (tensor.size <= 2 or tensor.shape[-1] == 1)

    return [
        name
        for name, tensor in stored.tensors.items()
        if name not in found.owners and (name in listed or only_rounds(name, tensor))
    ]


def _read(scheme: Scheme, stored: Stored, name: str) -> tuple[str, Tensor] | None:
    stored.taken = []
    try:
        return scheme.read(stored, name.removesuffix(scheme.ending))
    except BadInput as error:
        raise Undecodable(f"can't decode {name}: {error}") from error
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, re.error) as error:
        raise Undecodable(f"can't decode {name}: its tensors and its config do not agree ({brief(error)})") from error
