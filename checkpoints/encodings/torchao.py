"""torchao's tensor subclasses, from a pickle or flattened into safetensors."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from zoo.checkpoints.arrays import computed
from zoo.checkpoints.dtypes import is_float
from zoo.checkpoints.encodings import bitsandbytes, rows, scaled_floats
from zoo.checkpoints.encodings.base import Stored
from zoo.checkpoints.encodings.grid import Grid, integers
from zoo.checkpoints.io import json_text
from zoo.checkpoints.io.streams import viewed
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput

Fields = Mapping[str, Any]  # tensors, plain values, and types by name
_FLAT_TENSORS = ("qdata", "scale", "zero_point", "per_tensor_scale", "act_pre_scale")
ACTIVATION_SCALES = ("act_quant_scale", "act_quant_zero_point", "act_per_tensor_scale")
_NF4_TENSORS = ("quantized_data", "quantized_scalers", "quantization_factor", "scaler_mean", "nf4")
_KNOWN_TENSORS = (*_FLAT_TENSORS, *ACTIVATION_SCALES, *_NF4_TENSORS, "int_data", "float8_data")


def decoded(class_name: str, fields: Fields, shape: tuple[int, ...] | None = None) -> Tensor:
    if class_name not in _CLASSES:
        raise BadInput(f"is torchao's {class_name}, whose layout zoo does not know")
    if fields.get("act_pre_scale") is not None:
        raise BadInput("has a scale for its inputs (act_pre_scale), without which its values mean nothing")
    if others := [name for name, value in fields.items() if isinstance(value, Tensor) and name not in _KNOWN_TENSORS]:
        raise BadInput(f"holds the tensor {others[0]}, which zoo can't apply")
    weight = _CLASSES[class_name](fields, shape)
    if shape is not None and weight.shape != shape:
        raise BadInput(f"has the shape {shape}, and codes for {weight.shape}")
    return weight


def read_flattened(stored: Stored, start: str) -> tuple[str, Tensor] | None:
    """LAYER._weight_qdata and so on, with the class and its settings in the metadata under LAYER.weight."""
    layer, _, leaf = start.removesuffix("_").rpartition("._")
    name = f"{layer}.{leaf}"
    if name not in stored.metadata:
        return None
    described = json_text.loads(stored.metadata[name], "metadata")
    fields = {key: value["_data"] if isinstance(value, dict) else value for key, value in described["_data"].items()}
    fields |= {part: stored.maybe(start + part) for part in _FLAT_TENSORS}
    if missing := [part for part in described.get("_tensor_data_names", ()) if start + part not in stored.tensors]:
        raise BadInput(f"{start}{missing[0]} is missing")
    return name, decoded(described["_type"], fields)


def _integers(fields: Fields, shape: tuple[int, ...] | None) -> Tensor:
    codes, scale, zero, block = fields["qdata"], fields["scale"], fields.get("zero_point"), tuple(fields["block_size"])
    if codes.dtype != "int8":
        raise BadInput(f"has {codes.dtype} codes")
    bits = int(str(fields.get("target_dtype", "int8"))[-1])
    grid = Grid(f"torchao-int{bits}", bits, integers(bits - bool(fields.get("reduce_range"))), block)
    return rows.coded(rows.scaled(codes, scale, block, zero), grid, codes, scale, zero)


def _float8(fields: Fields, shape: tuple[int, ...] | None) -> Tensor:
    codes, scale = fields["qdata"], fields["scale"]
    block = scaled_floats.evident_block(codes.shape, scale) or fields["block_size"]
    return scaled_floats.fp8(codes, scale, block)


def _older_integers(fields: Fields, shape: tuple[int, ...] | None) -> Tensor:
    if (zero := fields.get("zero_point")) is not None and is_float(zero.dtype):
        raise BadInput("has floating-point zero points, which zoo does not know")
    span = (fields.get("quant_max") or 127) - (-128 if fields.get("quant_min") is None else fields["quant_min"])
    return _integers({**fields, "qdata": fields["int_data"], "target_dtype": f"int{span.bit_length()}"}, shape)


def _older_float8(fields: Fields, shape: tuple[int, ...] | None) -> Tensor:
    if fields.get("transposed"):
        raise BadInput("is a transposed view of fp8 codes, which zoo does not know")
    return _float8({**fields, "qdata": fields["float8_data"]}, shape)


def _microscaled(fields: Fields, shape: tuple[int, ...] | None) -> Tensor:
    codes, scale, length = fields["qdata"], fields["scale"], fields["block_size"]
    element = str(fields.get("elem_dtype", "float4"))
    if not element.startswith(("float4", "float8")):
        raise BadInput(f"has codes of the type {element}, which zoo does not know")
    counts = (*codes.shape[:-1], codes.shape[-1] * (1 if scaled_floats.is_fp8(codes) else 2) // length)
    is_swizzled, tiles = fields.get("is_swizzled_scales"), -(-counts[-1] // 4)
    if scale.shape[0] != scale.size and scale.shape[-1] not in (
        (4 * tiles, 16 * tiles) if is_swizzled else counts[-1:]
    ):
        raise BadInput(f"has scales of shape {scale.shape} for codes of shape {codes.shape}, as a transposed view does")
    scale = _unswizzled(scale, counts) if is_swizzled else viewed(scale, counts)
    if scaled_floats.is_fp8(codes):
        return scaled_floats.fp8(codes, scale, rows.along_rows(codes.shape, length))
    return scaled_floats.fp4(codes, scale, fields.get("per_tensor_scale"), length=length)


def _unswizzled(scale: Tensor, counts: tuple[int, ...]) -> Tensor:
    """NVIDIA's kernels want scales in padded tiles of 128 rows and 4 columns, with rows 32 apart side by side."""
    height, width = int(np.prod(counts[:-1])), counts[-1]
    tiles = viewed(scale, (-(-height // 128), -(-width // 4), 32, 4, 4))

    def in_rows() -> np.ndarray:
        return tiles.numpy().transpose(0, 3, 2, 1, 4).reshape(tiles.shape[0] * 128, -1)[:height, :width]

    return computed(scale.dtype, counts, in_rows)


def _nf4(fields: Fields, shape: tuple[int, ...] | None) -> Tensor:
    packed, codes, factors = fields["quantized_data"], fields["quantized_scalers"], fields["quantization_factor"]
    inverse = computed("float32", factors.shape, lambda: 1 / factors.numpy().astype(np.float32))
    nested = bitsandbytes.in_flat_blocks(codes, inverse, fields["scaler_block_size"], codes.shape)
    scales = rows.shifted(nested, float(fields["scaler_mean"].numpy().item()))
    table = viewed(fields["nf4"], (16,)).numpy().astype(np.float32)
    values = bitsandbytes.table_values(packed, table, scales, fields["block_size"], shape or ())
    grid = Grid("torchao-nf4", 4, bitsandbytes.SPACINGS["nf4"], fields["block_size"])
    return rows.coded(values, grid, packed, codes, factors)


_CLASSES: dict[str, Callable[[Fields, tuple[int, ...] | None], Tensor]] = {
    "Int8Tensor": _integers,
    "IntxUnpackedToInt8Tensor": _integers,
    "Float8Tensor": _float8,
    "PlainAQTTensorImpl": _older_integers,
    "Float8AQTTensorImpl": _older_float8,
    "MXTensor": _microscaled,
    "NVFP4Tensor": _microscaled,
    "NF4Tensor": _nf4,
}
