"""The element types, under torch's names, and what each format calls them."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import numpy as np


class DType(NamedTuple):
    size: int
    safetensors: str | None = None
    torch_storage: str | None = None
    npy: str | None = None
    codes: str | None = None  # for a quantized type, the integer type that holds its codes


FP4_PAIRS = "float4_e2m1fn_x2"  # An element is a byte that holds two values, the first in its low half.
DTYPES = {
    "float64": DType(8, "F64", "DoubleStorage", "f8"),
    "float32": DType(4, "F32", "FloatStorage", "f4"),
    "float16": DType(2, "F16", "HalfStorage", "f2"),
    "bfloat16": DType(2, "BF16", "BFloat16Storage"),
    "float8_e4m3fn": DType(1, "F8_E4M3"),
    "float8_e4m3fnuz": DType(1, "F8_E4M3FNUZ"),
    "float8_e5m2": DType(1, "F8_E5M2"),
    "float8_e5m2fnuz": DType(1, "F8_E5M2FNUZ"),
    "float8_e8m0fnu": DType(1, "F8_E8M0"),
    FP4_PAIRS: DType(1, "F4"),
    "complex64": DType(8, "C64", "ComplexFloatStorage", "c8"),
    "complex128": DType(16, None, "ComplexDoubleStorage", "c16"),
    "int64": DType(8, "I64", "LongStorage", "i8"),
    "int32": DType(4, "I32", "IntStorage", "i4"),
    "int16": DType(2, "I16", "ShortStorage", "i2"),
    "int8": DType(1, "I8", "CharStorage", "i1"),
    "uint64": DType(8, "U64", None, "u8"),
    "uint32": DType(4, "U32", None, "u4"),
    "uint16": DType(2, "U16", None, "u2"),
    "uint8": DType(1, "U8", "ByteStorage", "u1"),
    "bool": DType(1, "BOOL", "BoolStorage", "b1"),
    "qint8": DType(1, None, "QInt8Storage", codes="int8"),
    "quint8": DType(1, None, "QUInt8Storage", codes="uint8"),
    "qint32": DType(4, None, "QInt32Storage", codes="int32"),
}
FROM_SAFETENSORS = {info.safetensors: name for name, info in DTYPES.items() if info.safetensors}
FROM_TORCH_STORAGE = {info.torch_storage: name for name, info in DTYPES.items() if info.torch_storage}
FROM_NPY = {info.npy: name for name, info in DTYPES.items() if info.npy}
QSCHEMES = (
    "per_tensor_affine",
    "per_tensor_symmetric",
    "per_channel_affine",
    "per_channel_symmetric",
    "per_channel_affine_float_qparams",
)


def is_float(dtype: str) -> bool:
    return dtype.startswith(("float", "bfloat")) and dtype != FP4_PAIRS


def numpy_dtype(name: str) -> "np.dtype":
    import numpy as np

    name = "uint8" if name == FP4_PAIRS else DTYPES[name].codes or name
    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes  # Only now: it can take over a second.

    return np.dtype(getattr(ml_dtypes, name))
