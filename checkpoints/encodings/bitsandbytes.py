"""bitsandbytes: 4-bit codes into a table, in runs of the flattened weight, and int8 with a scale for each row."""

import json
import math
from collections.abc import Sequence

import numpy as np

from zoo.checkpoints import limits
from zoo.checkpoints.arrays import mapped
from zoo.checkpoints.encodings import rows
from zoo.checkpoints.encodings.base import Stored
from zoo.checkpoints.encodings.grid import Grid, Spacing, integers
from zoo.checkpoints.io.streams import viewed
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput

SPACINGS = {"nf4": Spacing(0.36, 0.1), "fp4": Spacing(0.4, 1 / 6)}


def read_4bit(stored: Stored, name: str) -> tuple[str, Tensor]:
    kind = next(kind for kind in SPACINGS if f"{name}.quant_state.bitsandbytes__{kind}" in stored.tensors)
    text = stored.take(f"{name}.quant_state.bitsandbytes__{kind}")
    limits.check_header(text.nbytes, "quantization state")
    state = json.loads(text.numpy().tobytes())
    packed, stored_scales = stored.take(name), stored.take(f"{name}.absmax")
    scales, nested_scales = stored_scales, None
    if "nested_offset" in state:
        nested_scales = stored.take(f"{name}.nested_absmax")
        table = _table(stored.take(f"{name}.nested_quant_map"), 256)
        nested = in_flat_blocks(rows.looked_up(scales, table), nested_scales, state["nested_blocksize"], scales.shape)
        scales = rows.shifted(nested, state["nested_offset"])
    if (stored_scales.dtype == "uint8") != (nested_scales is not None):
        raise BadInput(f"its scales are {stored_scales.dtype}, which its quantization state does not explain")
    values = table_values(
        packed, _table(stored.take(f"{name}.quant_map"), 16), scales, state["blocksize"], state["shape"]
    )
    grid = Grid(f"bitsandbytes-{kind}", 4, SPACINGS[kind], state["blocksize"])
    return name, _as_in_model(stored, name, rows.coded(values, grid, packed, stored_scales, nested_scales))


def read_int8(stored: Stored, layer: str) -> tuple[str, Tensor]:
    codes, largest, layout = (
        stored.take(layer + "weight"),
        stored.take(layer + "SCB"),
        stored.maybe(layer + "weight_format"),
    )
    if codes.dtype != "int8" or (layout is not None and layout.numpy().any()):
        raise BadInput("its codes are not int8 in rows: they may be tiled for one kind of GPU")
    block = rows.along_rows(codes.shape, codes.shape[-1])
    values = rows.scaled(codes, mapped(largest, "float32", lambda start, row: row.astype(np.float32) / 127), block)
    weight = rows.coded(values, Grid("bitsandbytes-int8", 8, integers(8), block), codes, largest)
    return layer + "weight", _as_in_model(stored, layer, weight)


def table_values(packed: Tensor, table: np.ndarray, scales: Tensor, length: int, shape: Sequence[int]) -> Tensor:
    """Two codes to a byte, the first in the high half, whatever type the bytes are labelled as."""
    if packed.nbytes != -(-math.prod(shape) // 2):
        raise BadInput(f"{packed.nbytes:,} bytes of codes do not fit the shape {tuple(shape)}")
    codes = rows.unpacked(viewed(packed, (packed.nbytes, 1), "uint8"), 4, high_first=True)
    return in_flat_blocks(rows.looked_up(codes, table), scales, length, shape)


def in_flat_blocks(codes: Tensor, scales: Tensor, length: int, shape: Sequence[int]) -> Tensor:
    if not 0 < length <= max(codes.size, rows.BATCH_VALUES):
        raise BadInput(f"blocks of {length} do not fit {codes.size} values")
    return rows.first_of(rows.scaled(rows.in_runs(codes, length), scales, (1, length)), shape)


def _table(tensor: Tensor, size: int) -> np.ndarray:
    if tensor.shape != (size,):
        raise BadInput(f"its table has the shape {tensor.shape}, not ({size},)")
    return tensor.numpy().astype(np.float32)


def _as_in_model(stored: Stored, name: str, weight: Tensor) -> Tensor:
    return rows.transposed(weight) if stored.is_conv1d(name.removesuffix("weight")) else weight
