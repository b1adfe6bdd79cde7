"""Between checkpoints and torch state dicts."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from zoo.checkpoints.checkpoint import Checkpoint, Packed, TorchName
from zoo.checkpoints.dtypes import DTYPES
from zoo.checkpoints.tensor import Quantization, Tensor, chunks_of
from zoo.errors import BadInput
from zoo.models import qint8
from zoo.models.paging import paged


def to_state_dict(
    checkpoint: Checkpoint, read: Callable[[Tensor], torch.Tensor] | None = None
) -> "OrderedDict[str, Any]":
    loaded: dict[Tensor, torch.Tensor] = {}

    def convert(name: str, entry: Any) -> Any:
        if isinstance(entry, Tensor):
            if entry not in loaded:
                try:
                    loaded[entry] = (read or to_torch)(entry)
                except BadInput as error:
                    raise BadInput(f"{error} (tensor {name!r})") from error
            return loaded[entry]
        if isinstance(entry, TorchName):
            return getattr(torch, entry.name)
        if isinstance(entry, Packed):
            return qint8.pack(name, entry.kind, convert(name, entry.state))
        if isinstance(entry, dict):
            return {key: convert(name, member) for key, member in entry.items()}
        if isinstance(entry, tuple | list):
            return type(entry)(convert(name, member) for member in entry)
        return entry

    state = OrderedDict((name, convert(name, entry)) for name, entry in checkpoint.entries.items())
    if checkpoint.module_metadata:
        state._metadata = OrderedDict(checkpoint.module_metadata)  # type: ignore[attr-defined]
    return state


def to_torch(tensor: Tensor) -> torch.Tensor:
    if scaling := tensor.quantization:
        return qint8.join(to_torch(tensor.codes()), to_torch(scaling.scale), to_torch(scaling.zero_point), scaling.axis)
    dtype = getattr(torch, tensor.dtype)
    if not tensor.size:
        return torch.empty(tensor.shape, dtype=dtype)
    values = torch.from_numpy(tensor.numpy().reshape(-1).view(np.uint8)).view(dtype).reshape(tensor.shape)
    return values.clone() if (kept := paged(values)) is values else kept


def from_state_dict(state: Mapping[str, Any]) -> Checkpoint:
    shared: dict[object, Tensor] = {}

    def convert(name: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            plain = value.numel() and not value.is_quantized and value.layout == torch.strided
            view = (value.data_ptr(), value.dtype, value.shape, value.stride()) if plain else object()
            return shared.setdefault(view, from_torch(value))
        if isinstance(value, torch.dtype | torch.qscheme):
            return TorchName(str(value).removeprefix("torch."))
        if isinstance(value, torch.ScriptObject):
            kind, packed_state = qint8.unpack(value)
            return Packed(kind, convert(name, packed_state))
        if isinstance(value, dict):
            return {key: convert(name, member) for key, member in value.items()}
        if isinstance(value, tuple | list):
            return (tuple if isinstance(value, tuple) else list)(convert(name, member) for member in value)
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise BadInput(f"the model's state {name!r} holds a {type(value).__name__}, which is not weights")

    modules = {name: dict(info) for name, info in (getattr(state, "_metadata", None) or {}).items()}
    return Checkpoint({name: convert(name, value) for name, value in state.items()}, modules or None)


def from_torch(value: torch.Tensor) -> Tensor:
    value = value.detach()
    if value.is_quantized:
        codes, scale, zero_point, axis = qint8.split(value)
        return from_torch(codes).quantized(Quantization(from_torch(scale), from_torch(zero_point), axis))
    dtype = str(value.dtype).removeprefix("torch.")
    if dtype not in DTYPES:
        raise BadInput(f"tensors of type {dtype} are not supported")

    def stream() -> Iterator[bytes]:
        if value.numel():
            flat = value.to_dense().cpu().resolve_conj().resolve_neg().reshape(-1)
            yield from chunks_of((flat if flat.stride() == (1,) else torch.cat([flat])).view(torch.uint8).numpy())

    return Tensor(dtype, tuple(value.shape), stream)
