"""Spells a state dict as the protocol-2 pickle that `torch.load(weights_only=True)` accepts."""

import struct
from typing import Any

from zoo.checkpoints.checkpoint import Checkpoint, Packed, TorchName
from zoo.checkpoints.dtypes import DTYPES, is_float
from zoo.checkpoints.io.regions import row_major_strides
from zoo.checkpoints.pickles.machine import Global
from zoo.checkpoints.pickles.subclasses import Rebuilt
from zoo.checkpoints.tensor import Coding, Quantization, Tensor

_EMPTY_ORDERED_DICT = b"ccollections\nOrderedDict\n)R"
_BATCH = 1000


def pickle_state_dict(checkpoint: Checkpoint) -> tuple[bytes, list[Tensor]]:
    """The pickle, and the tensors whose storages it calls "0", "1" and so on."""
    storages: dict[Tensor, int] = {}
    spelled = b"\x80\x02" + _EMPTY_ORDERED_DICT + _items(checkpoint.entries, storages)
    if checkpoint.module_metadata:
        modules = _EMPTY_ORDERED_DICT + _items(checkpoint.module_metadata, storages)
        spelled += b"}" + _value("_metadata", storages) + modules + b"sb"
    return spelled + b".", list(storages)


def _items(mapping: dict[Any, Any], storages: dict[Tensor, int]) -> bytes:
    pairs = [_value(key, storages) + _value(value, storages) for key, value in mapping.items()]
    return b"".join(b"(" + b"".join(pairs[at : at + _BATCH]) + b"u" for at in range(0, len(pairs), _BATCH))


def _value(value: Any, storages: dict[Tensor, int]) -> bytes:
    match value:
        case Tensor(coding=Coding(subclass=subclass)):
            return _value(subclass, storages)
        case Global():
            return "c{0}\n{2}\n".format(*value.path.rpartition(".")).encode()
        case Rebuilt():
            call = _value(Global(value.path), storages) + _value(value.arguments, storages)
            return call + (b"R" if value.state is None else b"\x81" + _value(value.state, storages) + b"b")
        case Tensor():
            return _tensor(value, storages)
        case str():
            text = value.encode("utf-8", "surrogatepass")
            return b"X" + struct.pack("<I", len(text)) + text
        case None:
            return b"N"
        case bool():
            return b"\x88" if value else b"\x89"
        case int():
            length = value.bit_length() // 8 + 1
            return b"\x8a" + bytes([length]) + value.to_bytes(length, "little", signed=True)
        case float():
            return b"G" + struct.pack(">d", value)
        case tuple() | list():
            inside = b"".join(_value(member, storages) for member in value)
            return b"(" + inside + b"t" if isinstance(value, tuple) else b"](" + inside + b"e"
        case dict():
            return b"}" + _items(value, storages)
        case TorchName():
            return f"ctorch\n{value.name}\n".encode()
        case Packed():
            return b"ctorch\nScriptObject\n)\x81" + _value((value.state, value.kind), storages) + b"b"
    raise TypeError(f"a state dict can't hold {type(value).__name__}")


def _tensor(tensor: Tensor, storages: dict[Tensor, int]) -> bytes:
    key = str(storages.setdefault(tensor, len(storages)))
    typed = DTYPES[tensor.dtype].torch_storage
    storage_class = f"ctorch\n{typed}\n".encode() if typed else b"ctorch.storage\nUntypedStorage\n"
    length = tensor.size if typed else tensor.nbytes
    storage = b"(" + _value("storage", storages) + storage_class
    storage += b"".join(_value(part, storages) for part in (key, "cpu", length)) + b"tQ"
    view = b"".join(_value(part, storages) for part in (0, tensor.shape, row_major_strides(tensor.shape)))
    no_gradient = b"\x89" + _EMPTY_ORDERED_DICT
    if tensor.quantization:
        function, rest = "_rebuild_qtensor", _value(_quantizer(tensor.quantization), storages) + no_gradient
    elif typed:
        function, rest = "_rebuild_tensor_v2", no_gradient
    else:
        function, rest = "_rebuild_tensor_v3", no_gradient + _value(TorchName(tensor.dtype), storages)
    return f"ctorch._utils\n{function}\n(".encode() + storage + view + rest + b"tR"


def _quantizer(scaling: Quantization) -> tuple[Any, ...]:
    if scaling.axis is None:
        return TorchName("per_tensor_affine"), scaling.scale.numpy().item(), scaling.zero_point.numpy().item()
    scheme = "per_channel_affine_float_qparams" if is_float(scaling.zero_point.dtype) else "per_channel_affine"
    return TorchName(scheme), scaling.scale, scaling.zero_point, scaling.axis
