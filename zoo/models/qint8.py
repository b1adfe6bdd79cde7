"""Every use of torch's quantized tensors and modules. They are deprecated, so they stay behind this one file."""

import copy
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from zoo.errors import BadInput, blaming

DYNAMIC_LAYERS = (nn.Linear, nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell, nn.RNNCell)
# Only these are rebuilt: a file must not choose which of torch's classes receives its data.
_PACKED_KINDS = {
    f"__torch__.torch.classes.{name}"
    for name in (
        "rnn.CellParamsBase",
        "quantized.LinearPackedParamsBase",
        "quantized.Conv2dPackedParamsBase",
        "quantized.Conv3dPackedParamsBase",
        "quantized.EmbeddingPackedParamsBase",
    )
}
_DYNAMIC_STATE = ("._packed_params.", "._all_weight_values.", "._packed_weight_ih.")


@contextmanager
def _without_deprecation_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*(deprecated|reduce_range)")
        yield


@_without_deprecation_warnings()
def join(codes: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor, axis: int | None) -> torch.Tensor:
    with blaming("torch refuses a quantized tensor"):
        if axis is None:
            return torch._make_per_tensor_quantized_tensor(codes, float(scale), int(zero_point))
        return torch._make_per_channel_quantized_tensor(codes, scale, zero_point, axis)


def split(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int | None]:
    if tensor.qscheme() == torch.per_tensor_affine:
        scale = torch.tensor(tensor.q_scale(), dtype=torch.float64)
        return tensor.int_repr(), scale, torch.tensor(tensor.q_zero_point()), None
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return tensor.int_repr(), scales, zero_points, tensor.q_per_channel_axis()


@_without_deprecation_warnings()
def pack(name: str, kind: str, state: Any) -> Any:
    if kind not in _PACKED_KINDS:
        raise BadInput(f"{name!r} is an object of the class {kind}, which is not one of torch's packed weights")
    with blaming(f"torch can't rebuild the packed weights {name!r}"):
        packed: Any = torch.ScriptObject.__new__(torch.ScriptObject)
        packed.__setstate__((state, kind))
    return packed


def unpack(packed: Any) -> tuple[str, Any]:
    state, kind = packed.__getstate__()
    return kind, state


def dynamic_layers_in(names: Iterable[str]) -> list[str]:
    """The layers whose state, in a state dict with these names, is that of a dynamically quantized layer."""
    found = (f".{name}.".partition(mark)[0][1:] for name in names for mark in _DYNAMIC_STATE if mark in f".{name}.")
    return list(dict.fromkeys(found))


@_without_deprecation_warnings()
def quantize_dynamic(module: nn.Module, layers: Collection[str]) -> nn.Module:
    """A copy of the module, with int8 weights in the named layers."""
    from torch.ao import quantization

    configs = {}
    modules = dict(module.named_modules())
    for name in layers:
        if type(modules.get(name)) not in DYNAMIC_LAYERS:
            raise BadInput(f"{name!r} is quantized in the file, and is no linear or recurrent layer of the model")
        linear = isinstance(modules[name], nn.Linear)
        configs[f"0.{name}".rstrip(".")] = (
            quantization.per_channel_dynamic_qconfig if linear else quantization.default_dynamic_qconfig
        )
    with blaming("torch can't quantize the model"):
        # torch replaces only children, and the model itself may be the layer.
        holder: nn.Sequential = quantization.quantize_dynamic(
            nn.Sequential(copy.deepcopy(module)), configs, inplace=True
        )
    for layer in holder.modules():
        if isinstance(layer, nn.TransformerEncoderLayer):
            layer.activation_relu_or_gelu = 0  # Its fused path reads float weights directly.
        elif isinstance(layer, nn.TransformerEncoder):
            layer.use_nested_tensor = False
    return holder[0]
