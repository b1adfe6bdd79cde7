"""compressed-tensors: `weight` or `weight_packed` beside `weight_scale`, in a scheme that the config lists."""

import re
from typing import Any

from zoo.checkpoints.dtypes import is_float
from zoo.checkpoints.encodings import rows, scaled_floats
from zoo.checkpoints.encodings.base import Stored
from zoo.checkpoints.encodings.grid import Grid, integers
from zoo.checkpoints.io.strided import transposed
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput

_FORMATS = (
    *("dense", "int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
Scheme = dict[str, Any]


def check_config(config: dict[str, Any]) -> None:
    groups = (config.get("config_groups") or {}).values()
    for place in (config, config.get("sparsity_config") or {}, *groups):
        if isinstance(place, dict) and (place.get("format") or "dense") not in _FORMATS:
            raise BadInput(
                f"its config names the compressed-tensors format {place['format']!r}, which zoo does not know"
            )


def read(stored: Stored, name: str) -> tuple[str, Tensor] | None:
    is_packed = f"{name}_packed" in stored.tensors
    if stored.method != "compressed-tensors" or not (is_packed or name in stored.tensors):
        return None
    codes = stored.take(f"{name}_packed" if is_packed else name)
    if is_float(codes.dtype) and not scaled_floats.is_fp8(codes):  # calibrated, and not yet compressed
        return None
    scale, zero = stored.take(f"{name}_scale"), stored.maybe(f"{name}_zero_point")
    if codes.dtype in ("int8", "int32"):
        return name, _integers(stored, name, codes, scale, zero)
    if zero is not None and zero.numpy().astype(float).any():
        raise BadInput("its floating-point codes have zero points")
    if scaled_floats.is_fp8(codes):
        return name, scaled_floats.fp8(codes, scale, _scheme(stored, name, "float", [8], codes.shape, scale)[1])
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    block = _scheme(stored, name, "float", [4] if codes.dtype == "uint8" else [], shape, scale)[1]
    overall = (stored.take if scaled_floats.is_fp8(scale) else stored.maybe)(f"{name}_global_scale")
    stored.maybe(f"{name}_shape")
    return name, scaled_floats.fp4(codes, scale, overall, divide=True, length=block[-1])


def _integers(stored: Stored, name: str, packed: Tensor, scale: Tensor, packed_zero: Tensor | None) -> Tensor:
    widths, shape = list(range(1, 9)), packed.shape
    if packed.dtype == "int32":
        shape = tuple(stored.take(f"{name}_shape").numpy().tolist())
        widths = [bits for bits in widths if packed.shape == (*shape[:-1], -(-shape[-1] * bits // 32))]
    scheme, block = _scheme(stored, name, "int", widths, shape, scale)
    bits, codes, zero = scheme["num_bits"], packed, packed_zero
    if zero is None and not scheme.get("symmetric", True):
        raise BadInput(f"the config says that it is asymmetric, and {name}_zero_point is missing")
    if packed.dtype == "int32":  # Packed codes are stored without a sign.
        codes = rows.shifted(rows.unpacked(packed, bits, shape[-1]), -(2 ** (bits - 1)))
        if zero is not None and zero.dtype == "int32":
            zero = rows.shifted(transposed(rows.unpacked(transposed(zero), bits, shape[-2])), -(2 ** (bits - 1)))
    groups = stored.maybe(f"{name}_g_idx")
    shuffled = None if groups is None or (groups.numpy() == -1).all() else groups
    if groups is None and scheme.get("actorder") in (True, "group", "dynamic") and block[-1] < shape[-1]:
        raise BadInput(f"the config says that the groups are shuffled, and {name}_g_idx is missing")
    reach = block if shuffled is None else rows.along_rows(shape, shape[-1])
    grid = Grid(f"compressed-tensors-int{bits}", bits, integers(bits), reach)
    return rows.coded(rows.scaled(codes, scale, block, zero, groups=shuffled), grid, packed, scale, packed_zero, groups)


def _scheme(
    stored: Stored, name: str, kind: str, widths: list[int], shape: tuple[int, ...], scale: Tensor
) -> tuple[Scheme, tuple[int, ...]]:
    """A config may target layers by class, which a file doesn't record. So shapes choose, and then names."""
    fitting = []
    for group in stored.config.get("config_groups", {}).values():
        scheme = group.get("weights") or {}
        if (
            scheme.get("type", "int") == kind
            and scheme.get("num_bits") in widths
            and (block := _block(scheme, shape, scale))
        ):
            fitting.append((scheme, block, group.get("targets") or []))
    layer = name.rpartition(".")[0]
    by_name = [fit for fit in fitting if layer in fit[2]]
    by_pattern = [
        fit for fit in fitting if any(text.startswith("re:") and re.match(text[3:], layer) for text in fit[2])
    ]
    by_class = [fit for fit in fitting if any(text.isidentifier() and text[0].isupper() for text in fit[2])]
    chosen = by_name or by_pattern or by_class or fitting
    if len({(scheme["num_bits"], block, scheme.get("symmetric", True)) for scheme, block, _ in chosen}) != 1:
        count = "several schemes" if chosen else "no scheme"
        raise BadInput(f"its config has {count} for a weight of shape {shape} with scales of shape {scale.shape}")
    return chosen[0][:2]


def _block(scheme: Scheme, shape: tuple[int, ...], scale: Tensor) -> tuple[int, ...] | None:
    if scheme.get("block_structure"):
        block = rows.along_rows(shape, *scheme["block_structure"])
    elif (scheme.get("group_size") or 0) > 0:
        block = rows.along_rows(shape, scheme["group_size"])
    else:
        return scaled_floats.evident_block(shape, scale)
    return block if rows.block_counts(shape, block) == scale.shape else None
