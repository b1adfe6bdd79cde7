"""fp8 and fp4 codes with scales: for the tensor, its rows, or blocks, as in MXFP4 and NVFP4."""

from collections.abc import Sequence

import numpy as np

from zoo.checkpoints.arrays import mapped
from zoo.checkpoints.dtypes import FP4_PAIRS, is_float
from zoo.checkpoints.encodings import rows
from zoo.checkpoints.encodings.base import Stored
from zoo.checkpoints.encodings.grid import FP4, MX_FP4, Grid
from zoo.checkpoints.io.streams import viewed
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput

POWERS_OF_TWO = "float8_e8m0fnu"
MX_BLOCK, NV_BLOCK = 32, 16
_SCALE_ENDINGS = ("_scale", "_scale_inv")


def read(stored: Stored, name: str) -> tuple[str, Tensor] | None:
    codes, layer = stored.tensors[name], name.removesuffix("weight")
    is_modelopt_fp4 = codes.dtype == "uint8" and stored.method == "modelopt" and f"{name}_scale_2" in stored.tensors
    if not (is_fp8(codes) or codes.dtype == FP4_PAIRS or is_modelopt_fp4):
        return None
    names = [name + ending for ending in _SCALE_ENDINGS] + ([layer + "scale_weight"] if layer != name else [])
    if len(found := [scale for scale in names if scale in stored.tensors]) != 1:
        return None
    codes, scale = stored.take(name), stored.take(found[0])
    if is_fp8(codes):
        if stored.method == "fbgemm-fp8" and name.endswith("down_proj") and scale.shape[2:] == (1,):
            scale = viewed(scale, (scale.shape[0], 1, scale.shape[1]))  # They are the columns', whatever the shape.
        if found[0].endswith("_inv") and _divides(stored, scale):
            scale = mapped(scale, "float32", lambda start, block: 1 / block.astype(np.float32))
        return name, fp8(codes, scale, _fp8_block(stored, codes, scale))
    if is_modelopt_fp4:
        if stored.config.get("in_header") and scale.shape[-2] % 128 == 0 and scale.shape[-1] % 4 == 0:
            raise BadInput("ModelOpt's export for ComfyUI may have swizzled its scales, and does not record it")
        return name, fp4(codes, scale, stored.take(f"{name}_scale_2"))
    return name, fp4(codes, scale)


def read_experts(stored: Stored, start: str) -> tuple[str, Tensor] | None:
    """gpt-oss: NAME_blocks holds [..., outputs, blocks, 16 bytes], and its transformers weight is transposed."""
    if start + "scales" not in stored.tensors or stored.tensors[start + "blocks"].dtype != "uint8":
        return None
    packed, scale = stored.take(start + "blocks"), stored.take(start + "scales")
    if (
        len(packed.shape) < 3
        or packed.shape != (*scale.shape, MX_BLOCK // 2)
        or scale.dtype not in ("uint8", POWERS_OF_TWO)
    ):
        raise BadInput(f"blocks of shape {packed.shape} and {scale.dtype} scales of shape {scale.shape} are not MXFP4")
    weight = fp4(viewed(packed, (*packed.shape[:-2], packed.shape[-2] * packed.shape[-1])), scale)
    return start[:-1], rows.transposed(weight) if start.endswith("_") else weight


def is_fp8(tensor: Tensor) -> bool:
    return tensor.dtype.startswith("float8") and tensor.dtype != POWERS_OF_TWO


def fp8(codes: Tensor, scale: Tensor, block: Sequence[int]) -> Tensor:
    scale = _as_floats(scale)
    name = "fp8-" + (
        "tensor" if scale.size == 1 else "channel" if block[-1] >= codes.shape[-1] and block[-2] == 1 else "block"
    )
    if scale.dtype == POWERS_OF_TWO and tuple(block) == rows.along_rows(block, MX_BLOCK):
        name = "mxfp8"
    grid = Grid(name, 8, rows.float_spacing(codes.dtype, scale.dtype == POWERS_OF_TWO), tuple(block))
    return rows.coded(rows.scaled(codes, scale, block), grid, codes, scale)


def fp4(packed: Tensor, scale: Tensor, overall: Tensor | None = None, divide: bool = False, length: int = 0) -> Tensor:
    """Scales that are powers of two mean MXFP4, and others NVFP4. `overall` scales the scales."""
    scale = _as_floats(scale)
    name, spacing, usual = ("mxfp4", MX_FP4, MX_BLOCK) if scale.dtype == POWERS_OF_TWO else ("nvfp4", FP4, NV_BLOCK)
    codes = rows.looked_up(rows.unpacked(packed, 4), rows.FP4_VALUES)
    block = rows.along_rows(codes.shape, length or usual)
    values = rows.scaled(codes, scale if overall is None else rows.times(scale, overall, divide), block)
    return rows.coded(values, Grid(name, 4, spacing, block), packed, scale, overall)


def evident_block(shape: tuple[int, ...], scale: Tensor) -> tuple[int, ...] | None:
    """Where the scale's shape leaves no doubt: on each axis it has one value, or one for each index."""
    counts = (1,) * len(shape) if scale.size == 1 else scale.shape
    counts += (1,) * (len(shape) - len(counts))
    if len(counts) != len(shape) or any(count not in (1, size) for count, size in zip(counts, shape, strict=True)):
        return None
    return tuple(max(size, 1) if count == 1 else 1 for count, size in zip(counts, shape, strict=True))


def _divides(stored: Stored, scale: Tensor) -> bool:
    """`weight_scale_inv` multiplies in DeepSeek's and transformers' files, and divides in GPTQModel's."""
    if (meaning := stored.config.get("weight_scale_semantics")) not in (None, "inverse"):
        raise BadInput(f"zoo does not know the weight_scale_semantics {meaning!r}")
    if (
        not stored.config
        and is_float(scale.dtype)
        and (values := scale.numpy().astype(np.float32)).min() >= 1
        and values.max() > 1
    ):
        raise BadInput("its scales are so large that they may divide, which only its config.json can say")
    return meaning is not None


def _fp8_block(stored: Stored, codes: Tensor, scale: Tensor) -> tuple[int, ...]:
    stated = stored.config.get("weight_block_size")
    sizes = filter(None, (settings.get("weight_block_size") for settings in stored.with_overrides()))
    blocks = {rows.along_rows(codes.shape, *size) for size in sizes}
    if len(fitting := [block for block in blocks if rows.block_counts(codes.shape, block) == scale.shape]) == 1:
        return fitting[0]
    if evident := evident_block(codes.shape, scale):
        return evident
    block = rows.along_rows(codes.shape, MX_BLOCK)
    if scale.dtype in (POWERS_OF_TWO, "uint8") and codes.shape == (*scale.shape[:-1], scale.shape[-1] * MX_BLOCK):
        return block
    reason = (
        f"do not fit the config's blocks of {stated}" if stated else "need the weight_block_size of its config.json"
    )
    raise BadInput(f"scales of shape {scale.shape} for fp8 codes of shape {codes.shape} {reason}")


def _as_floats(scale: Tensor) -> Tensor:
    if scale.dtype == "uint8":
        return viewed(scale, dtype=POWERS_OF_TWO)
    if not is_float(scale.dtype):
        raise BadInput(f"its scales are {scale.dtype}")
    return scale
