"""NumPy arrays in a pickle, and the MegEngine and Jittor objects that wrap them."""

import math
from typing import Any

from zoo.checkpoints.dtypes import DTYPES, FROM_NPY
from zoo.checkpoints.io.regions import Divisible, FileRegion, MemoryRegion
from zoo.checkpoints.io.stored import column_major_strides, stored_tensor
from zoo.checkpoints.pickles.machine import Call, Global, OldString
from zoo.checkpoints.tensor import Quantization, Tensor, check_shape
from zoo.errors import BadInput

_WRAPPERS = ("megengine.tensor.", "megengine.core.tensor.", "jittor.jittor_core.Var", "jittor_core.Var")


def is_array(call: Call) -> bool:
    return call.path.startswith("numpy.") and call.path.endswith(("._reconstruct", "._frombuffer"))


def is_wrapper(call: Call) -> bool:
    return call.path.startswith(_WRAPPERS)


def read_array(call: Call) -> Tensor | None:
    """None for an array of text or objects, which is no weight."""
    strides = None
    if call.path.endswith("._frombuffer"):
        data, dtype, shape, order, *rest = call.arguments
        if order == "K":
            strides = _permuted_strides(shape, rest[0])
            shape = tuple(shape[list(rest[0]).index(axis)] for axis in range(len(shape)))
        fortran = order == "F"
    else:
        shape, dtype, fortran, data = call.state[-4:]
    name = _dtype_name(dtype)
    if name is None:
        return None
    shape, region = tuple(shape), as_region(data)
    check_shape(shape)
    if region.size != math.prod(shape) * DTYPES[name].size:
        raise BadInput(f"an array of shape {shape} has {region.size} bytes: the file is damaged")
    strides = column_major_strides(shape) if fortran else strides
    return _with_scale(stored_tensor(region, name, shape, 0, strides, big_endian=dtype.state[1] == ">"), dtype)


def read_wrapper(call: Call) -> Tensor | None:
    state = call.state if isinstance(call.state, dict) else {}
    array = state["data"] if "data" in state else call.arguments[0]
    tensor = read_array(array)
    dtype = state.get("dtype", call.arguments[1] if len(call.arguments) > 1 else None)
    return tensor and _with_scale(tensor, dtype)


def as_region(data: Any) -> Divisible:
    """The ways in which Python 2 and 3 and the six protocols spell bytes."""
    if isinstance(data, FileRegion | MemoryRegion):
        return data
    if isinstance(data, OldString):
        return MemoryRegion(data.raw())
    if isinstance(data, bytes):
        return MemoryRegion(data)
    if isinstance(data, Call) and data.path in ("_codecs.encode", "builtins.bytes", "builtins.bytearray"):
        if len(data.arguments) == 2:
            return MemoryRegion(data.arguments[0].encode("latin1"))
        return as_region(data.arguments[0] if data.arguments else b"")
    raise ValueError("an array's data is not bytes")


def _dtype_name(dtype: Call) -> str | None:
    code = dtype.arguments[0]
    if isinstance(code, Global):  # ml_dtypes' types are named by their class
        code = code.path.rpartition(".")[2]
        name = code if code in DTYPES else None
    else:
        name = FROM_NPY.get(code)
    if name is None and code[0] not in "OUSMm":
        raise BadInput(f"it has the unsupported NumPy type {code!r}")
    return name


def _permuted_strides(stored_shape: tuple[int, ...], axis_order: tuple[int, ...]) -> tuple[int, ...]:
    order = list(axis_order)
    return tuple(math.prod(stored_shape[order.index(axis) + 1 :]) for axis in range(len(order)))


def _with_scale(tensor: Tensor, dtype: Any) -> Tensor:
    """MegEngine keeps a quantized array's scale in the metadata of its NumPy dtype."""
    state = dtype.state if isinstance(dtype, Call) and isinstance(dtype.state, tuple) else ()
    info = state[8].get("mgb_dtype") if len(state) > 8 and isinstance(state[8], dict) else None
    if tensor.quantization or not info or "scale" not in info:
        return tensor
    return tensor.quantized(Quantization.per_tensor(info["scale"], info.get("zero_point", 0)))
