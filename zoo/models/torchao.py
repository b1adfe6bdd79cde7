"""Every use of torchao's quantized tensors. They are classes of their own inside ordinary layers."""

import copy
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zoo.checkpoints.encodings.table import decode, gathered
from zoo.checkpoints.reading import open_source
from zoo.checkpoints.tensor import Encoding
from zoo.errors import blaming


def is_quantized(tensor: torch.Tensor) -> bool:
    return type(tensor).__module__.startswith("torchao.")


def quantized_in(module: nn.Module) -> dict[str, torch.Tensor]:
    return {name: held for name, held in module.named_parameters() if is_quantized(held)}


def rounds_activations(tensor: Any) -> bool:
    settings = tensor.__tensor_flatten__()[1]
    named = settings if isinstance(settings, dict) else vars(tensor)
    return any(value is not None for name, value in named.items() if name.startswith(("act", "input_quant")))


def decoded(name: str, tensor: Any) -> tuple[torch.Tensor, Encoding]:
    """The values are torchao's own, and zoo's reader of its files knows their grid."""
    with blaming(f"can't decode {name}"), tempfile.TemporaryDirectory(prefix="zoo-") as folder:
        torch.save({"layer.weight": tensor}, path := Path(folder, "weight.pt"))
        with open_source(path) as file:
            values, encoding = decode(gathered(file)["layer.weight"])
            try:
                return tensor.dequantize().detach().cpu(), encoding
            except NotImplementedError:  # Some packed layouts have only their kernel.
                return torch.from_numpy(values.numpy().astype("float32")), encoding


def with_values(module: nn.Module, values: dict[str, torch.Tensor]) -> nn.Module:
    """A copy with plain tensors in the place of the quantized ones."""
    plain = {id(held): nn.Parameter(values[name].to(held.dtype), False) for name, held in quantized_in(module).items()}
    return copy.deepcopy(module, plain)
