"""Runs a caller's module in place, with other weights, and gives it back as it was.

A deep copy would be simpler, but hooks and closures would go on pointing at the original.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils._pytree import tree_leaves, tree_map_only

from zoo.errors import BadInput
from zoo.models import torchao
from zoo.models.stored import is_large, stands_for_float32
from zoo.validate.core.runtime import widened
from zoo.validate.core.stored import EXTRA_STATE
from zoo.validate.devices.accelerators import ACCELERATORS

_RANDOM_LAYER = re.compile(r"Drop(out|Path|Block|Connect)|StochasticDepth|RReLU", re.I)
_RANDOM_RATE = re.compile(r"(\w*dropout(_p|_prob|_rate)?|drop_(rate|prob)|\w*layerdrop)")
_DEVICE_ATTRIBUTE, _DEVICE = re.compile(r"(\w*_)?dev(ice)?"), re.compile(rf"cpu|({'|'.join(ACCELERATORS)})(:\d+)?")
_LIBRARIES = ("torch", "transformers", "timm", "torchvision")
# Hooks too: transformers installs some on first use, and notes that among the module's attributes.
_TABLES = ("_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_ATTENTION = "_attn_implementation_internal"
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers. A tied one appears once."""
    return dict(chain(module.named_parameters(), module.named_buffers()))


def require_values(module: nn.Module) -> None:
    if any(nn.parameter.is_lazy(tensor) or tensor.is_meta for tensor in tensors_of(module).values()):
        raise BadInput("the model has parameters with no values yet: load its weights, or run its lazy layers once")


def starting_weights(module: nn.Module) -> dict[str, torch.Tensor]:
    """On the CPU. The small ones are in at least float32, which holds every narrower value exactly."""
    require_values(module)
    tensors = tensors_of(module)
    on_the_cpu = {name: held.detach().cpu() for name, held in tensors.items()}
    return {name: held if is_large(tensors[name]) else widened(held) for name, held in on_the_cpu.items()}


def is_library_code(module: nn.Module) -> bool:
    """Such code is known not to change its weights as it runs, and to use them only in torch's own operators."""
    return all(
        type(layer).__module__.partition(".")[0] in _LIBRARIES
        and not isinstance(layer, torch.jit.ScriptModule)
        and not (layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer))
        and not (getattr(layer, "max_norm", None) or getattr(layer, "gradient_checkpointing", False))
        and not layer._backward_hooks
        for layer in module.modules()
    ) and not any(held._backward_hooks or held._post_accumulate_grad_hooks for held in module.parameters())


def float_types_of(module: nn.Module) -> set[torch.dtype]:
    """Those of its parameters or, failing them, of its buffers."""
    if stands_for_float32(module):
        return {torch.float32}
    of_parameters, of_buffers = (
        {held.dtype for held in group if held.is_floating_point()} for group in (module.parameters(), module.buffers())
    )
    return of_parameters or of_buffers


def placed(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype, channels_last: bool = False) -> torch.Tensor:
    """A copy on the device. `dtype` applies to floats, and to the parts of complex numbers."""
    wanted = dtype if tensor.is_floating_point() else None
    if tensor.is_complex():
        wanted = torch.promote_types(dtype, torch.complex64)
    layout = torch.channels_last if channels_last and tensor.ndim == 4 else torch.preserve_format
    return tensor.detach().to(device=device, dtype=wanted, copy=True, memory_format=layout)


@contextmanager
def borrowed(
    module: nn.Module,
    weights: Mapping[str, torch.Tensor],
    device: torch.device,
    dtype: torch.dtype | None,
    channels_last: bool = False,
    in_place: bool = False,
    on_demand: bool = False,
) -> Iterator[list[torch.Tensor]]:
    """Without a `dtype`, each tensor keeps its own.

    With `in_place`, large weights of the right type are not copied. With `on_demand` nor are narrower ones: it yields
    those, to be widened when they are used.
    """
    layers = list(module.modules())
    modes = [layer.training for layer in layers]
    tables: list[tuple[dict[str, Any], dict[str, Any]]] = [
        (table, dict(table))
        for layer in layers
        for table in (layer.__dict__, _settings_of(layer), *(vars(layer).get(name) for name in _TABLES))
        if isinstance(table, dict)
    ]
    tensors = {name: held for name, held in tensors_of(module).items() if not torchao.is_quantized(held)}
    originals = [(tensor, tensor.data, tensor.grad if tensor.is_leaf else None) for tensor in tensors.values()]
    registered = set(map(id, tensors.values()))

    def is_constant(value: Any) -> bool:
        return type(value) is torch.Tensor and not value.is_quantized and id(value) not in registered

    def moved(constant: torch.Tensor) -> torch.Tensor:
        return placed(constant, device, dtype or constant.dtype)

    narrow = []
    in_place = in_place and not any(isinstance(layer, torch.jit.ScriptModule | nn.RNNBase) for layer in layers)
    is_trusted = in_place and is_library_code(module)
    try:
        for name, tensor in tensors.items():
            given, wanted, tensor.grad = weights.get(name, tensor).detach(), dtype or tensor.dtype, None
            if name.endswith("inv_freq"):  # Rotary frequencies stay in float32 wherever a model is served.
                wanted = torch.promote_types(wanted, tensor.dtype)
            stays = in_place and is_large(tensor) and given.device == device
            if stays and given.dtype == wanted:
                tensor.data = given if is_trusted else _copied_on_write(given)
            elif stays and on_demand and given.itemsize < wanted.itemsize and not tensor._backward_hooks:
                tensor.data = given
                narrow.append(tensor if given.itemsize > 2 else _with_wide_gradient(tensor, layers))
            else:
                tensor.data = placed(given, device, wanted, channels_last)
        for layer in layers:
            for name, value in list(layer.__dict__.items()):
                if _names_a_device(name, value):
                    layer.__dict__[name] = str(device) if isinstance(value, str) else device
                elif name not in _OF_EVERY_MODULE and any(map(is_constant, tree_leaves(value))):
                    layer.__dict__[name] = tree_map_only(is_constant, moved, value)
        yield narrow
    finally:
        for tensor, data, gradient in originals:
            tensor.grad = None
            tensor.data = data
            tensor.grad = gradient
        for table, content in tables:
            table.clear()
            table.update(content)
        for layer, training in zip(layers, modes, strict=True):
            layer.training = training


def _copied_on_write(tensor: torch.Tensor) -> torch.Tensor:
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:  # Its memory is not torch's own.
        return tensor.clone()


def _with_wide_gradient(half: torch.Tensor, layers: list[nn.Module]) -> torch.Tensor:
    """A stand-in takes its place, since a parameter's `grad_dtype` can't be unset again."""
    if not torch.is_grad_enabled():
        return half
    other = nn.Parameter(half.data, half.requires_grad)
    other.grad_dtype = torch.float32
    for table in (layer._parameters for layer in layers):
        table.update({name: other for name, held in table.items() if held is half})
    return other


def _names_a_device(name: str, value: Any) -> bool:
    if isinstance(value, torch.device):
        return value.type in ACCELERATORS or bool(_DEVICE_ATTRIBUTE.fullmatch(name))
    return isinstance(value, str) and bool(_DEVICE_ATTRIBUTE.fullmatch(name) and _DEVICE.fullmatch(value))


def train_with_chance(module: nn.Module) -> None:
    """Train mode for dropout alone: norms keep their statistics, and a speech model its frames."""
    for layer in module.train().modules():
        layer.training &= not keeps_statistics(layer)
        _without_masking(layer)


def train_without_chance(module: nn.Module, freeze_norm: bool) -> None:
    """Train mode with dropout and stochastic depth off. `borrowed` undoes it."""
    module.train()
    for layer in module.modules():
        kinds = " ".join(getattr(kind, "__name__", "") for kind in type(layer).__mro__)
        is_leaf = next(layer.children(), None) is None and next(layer.parameters(), None) is None
        if (is_leaf and _RANDOM_LAYER.search(kinds)) or (freeze_norm and keeps_statistics(layer)):
            layer.training = False
        for table in (layer.__dict__, _settings_of(layer) or {}):
            for name, value in table.items():
                if type(value) is float and _RANDOM_RATE.fullmatch(name):
                    table[name] = 0.0
        _without_masking(layer)


def _without_masking(layer: nn.Module) -> None:
    if layer.__dict__.get("_requires_grad") is True:  # transformers' speech models would set it on their input.
        layer.__dict__["_requires_grad"] = False
    if hasattr(layer, "_mask_hidden_states") or hasattr(layer, "_mask_input_features"):
        layer.config.apply_spec_augment = False  # type: ignore[union-attr]


def _settings_of(layer: nn.Module) -> dict[str, Any] | None:
    """transformers' models read some rates from their config as they run."""
    config = layer.__dict__.get("config")
    return vars(config) if hasattr(config, "model_type") else None


def attention_of(module: nn.Module) -> str | None:
    kinds = (settings.get(_ATTENTION) for settings in filter(None, map(_settings_of, module.modules())))
    return " and ".join(dict.fromkeys(filter(None, kinds))) or None


def with_plain_attention(module: nn.Module) -> None:
    """The other kernels need a GPU or a narrow type. `borrowed` undoes it."""
    for settings in filter(None, map(_settings_of, module.modules())):
        if settings.get(_ATTENTION) not in (None, "eager", "sdpa"):
            settings[_ATTENTION] = "eager"


def keeps_statistics(layer: nn.Module) -> bool:
    return isinstance(layer, _NormBase) or isinstance(getattr(layer, "running_var", None), torch.Tensor)


def extra_state_of(module: nn.Module) -> dict[str, object]:
    return {
        f"{name}.{EXTRA_STATE}".lstrip("."): layer.get_extra_state()
        for name, layer in module.named_modules()
        if type(layer).get_extra_state is not nn.Module.get_extra_state
    }
