"""Groups tensors into layers, whichever framework named them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from zoo.checkpoints.tensor import Tensor
from zoo.models.matching import COUNTER, Mismatch

_ROLES = {
    "weight": ("weight", "gamma", "w", "s"),
    "bias": ("bias", "beta", "b"),
    # Caffe2's "running inverse variance" is the plain variance.
    "running_var": ("running_var", "moving_var", "riv"),
    "running_mean": ("running_mean", "moving_mean", "rm"),
    COUNTER: (COUNTER,),
}
_ROLE_OF = {spelling: role for role, spellings in _ROLES.items() for spelling in spellings}
_NAME = re.compile(rf"(?:(.*?)[._])??({'|'.join(_ROLE_OF)})")
_NOT_WEIGHTS = re.compile(r"(gpu_\d+/)?(data|lr|iter|optimizer_iteration)|.*_momentum|.*_(observer|fake_quant)\..*")
STATISTICS = ("running_mean", "running_var", COUNTER)


@dataclass
class Layer:
    name: str
    tensors: dict[str, Tensor] = field(default_factory=dict)  # by role; "" for a tensor of no known role
    names: dict[str, str] = field(default_factory=dict)  # by role

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensors.get("weight", next(iter(self.tensors.values()))).shape

    @property
    def kind(self) -> str:
        if "" in self.tensors:
            return "tensor"
        return {1: "norm", 2: "linear"}.get(len(self.shape), "convolution")

    @property
    def signature(self) -> str:
        return f"{self.kind} {self.shape}"


def is_weight(name: str) -> bool:
    return not _NOT_WEIGHTS.fullmatch(name)


def split_name(name: str) -> tuple[str, str]:
    """The layer's name and the tensor's role."""
    name = re.sub(r"^(arg:|aux:|gpu_0/)", "", name)
    found = _NAME.fullmatch(name)
    return (found[1] or "", _ROLE_OF[found[2]]) if found else (name, "")


def group(tensors: Mapping[str, Tensor]) -> dict[str, Layer]:
    layers: dict[str, Layer] = {}
    for name, tensor in tensors.items():
        layer_name, role = split_name(name)
        layer = layers.setdefault(layer_name, Layer(layer_name))
        if role in layer.names:
            raise Mismatch(f"{layer.names[role]} and {name} are both the {role} of one layer")
        layer.tensors[role], layer.names[role] = tensor, name
    return layers


def in_torch_shapes(layer: Layer, model_shapes: set[tuple[int, ...]]) -> list[str]:
    """Undoes MegEngine's shapes, and returns the names reshaped. No values move."""
    reshaped = []
    for role, tensor in layer.tensors.items():
        shape = tensor.shape
        per_channel = role not in ("weight", "") or (role == "weight" and "running_var" in layer.tensors)
        if per_channel and len(shape) > 1 and shape[0] == 1 and shape[1] == tensor.size:
            shape = (tensor.size,)
        elif role == "weight" and len(shape) > 3 and shape not in model_shapes:
            merged = (shape[0] * shape[1], *shape[2:])  # (groups, outputs in a group, ...)
            shape = merged if merged in model_shapes else shape
        if shape != tensor.shape:
            layer.tensors[role] = replace(tensor, shape=shape)
            reshaped.append(layer.names[role])
    return reshaped
