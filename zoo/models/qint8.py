"""Every use of torch's quantized tensors and modules. They are deprecated, so they stay behind this one file."""

import copy
import re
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
_OF_RECURRENT_LAYERS = (
    "input_size",
    "hidden_size",
    "num_layers",
    "bias",
    "batch_first",
    "bidirectional",
    "nonlinearity",
)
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


def packed_weights(module: nn.Module) -> dict[str, torch.Tensor]:
    """What quantized layers hold, under the names that the float layers have for it."""
    found = {}
    for name, layer in module.named_modules():
        if hasattr(layer, "get_weight") and hasattr(layer, "get_bias") and _is_torchs_quantized(layer):
            own = layer.get_weight() | layer.get_bias()
        elif callable(getattr(layer, "weight", None)) and _is_torchs_quantized(layer):
            own = {"weight": layer.weight(), "bias": getattr(layer, "bias", lambda: None)()}
        else:
            continue
        in_half = getattr(getattr(layer, "_packed_params", layer), "dtype", None) == torch.float16
        for key, tensor in ((key, tensor) for key, tensor in own.items() if tensor is not None):
            found[f"{name}.{key}".lstrip(".")] = tensor.half() if in_half and key.startswith("weight") else tensor
    return found


@_without_deprecation_warnings()
def unpacked(module: nn.Module) -> nn.Module | None:
    """A copy with float layers in the place of the dynamically quantized ones. None where others are quantized too."""
    holder = nn.Sequential(copy.deepcopy(module))
    for name, layer in list(holder.named_modules()):
        if _is_torchs_quantized(layer) and name in dict(holder.named_modules()):
            if (plain := _float_layer_like(layer)) is None:
                return None
            weights = {key: value.detach().dequantize().float() for key, value in packed_weights(layer).items()}
            plain.load_state_dict(weights, assign=True)
            vars(plain).update({key: value for key, value in vars(layer).items() if key.startswith("_forward")})
            holder.set_submodule(name, plain.train(layer.training))
    return holder[0]


def _is_torchs_quantized(layer: nn.Module) -> bool:
    return any(re.match(r"torch\.ao\.nn\..*quantized", kind.__module__) for kind in type(layer).__mro__)


def _float_layer_like(layer: Any) -> nn.Module | None:
    """Only for torch's very classes: a subclass may compute anything."""
    from torch.ao.nn import quantized
    from torch.ao.nn.quantized import dynamic

    kind = next((kind for kind in DYNAMIC_LAYERS if type(layer) is getattr(dynamic, kind.__name__)), None)
    if type(layer) is quantized.Embedding:
        return nn.Embedding(layer.num_embeddings, layer.embedding_dim, device="meta")
    if kind is nn.Linear:
        return nn.Linear(layer.in_features, layer.out_features, layer.bias() is not None, device="meta")
    settings = {key: getattr(layer, key) for key in _OF_RECURRENT_LAYERS if hasattr(layer, key)}
    return kind and kind(**settings, device="meta")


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
