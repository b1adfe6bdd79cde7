"""GGUF's block types, each of which holds its scales among its codes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import gguf
import numpy as np

from zoo.checkpoints.encodings import rows
from zoo.checkpoints.encodings.grid import FP4, MX_FP4, Grid, Spacing, integers
from zoo.checkpoints.io.streams import viewed
from zoo.checkpoints.tensor import Tensor

_IQ4 = Spacing(0.25, 0.11)
# Types whose step does not follow from the digit in their name.
_SPACINGS = {"MXFP4": MX_FP4, "NVFP4": FP4, "IQ4_NL": _IQ4, "IQ4_XS": _IQ4, "TQ1_0": integers(2)}
# Types in which fewer values share a scale than a block holds.
_SHARING = dict.fromkeys(("Q2_K", "Q3_K", "Q6_K", "NVFP4"), 16) | dict.fromkeys(("Q4_K", "Q5_K", "IQ4_XS"), 32)
# Their scales and minima are codes up to this, relative to the whole block's.
_LEVELS = {"Q2_K": 15, "Q3_K": 32, "Q4_K": 63, "Q5_K": 63, "Q6_K": 128, "IQ4_XS": 32}
_OF_SCALES = {name: Spacing(0, 1 / levels) for name, levels in _LEVELS.items()}
# llama.cpp rounds Q8_0's scale to float16 after it has chosen the codes. That moves code 127 by 0.06 of a step.
_OF_SCALES["Q8_0"] = Spacing(2**-10, 0)


def block_bytes(kind: gguf.GGMLQuantizationType) -> tuple[int, int]:
    """How many values a block holds, and in how many bytes."""
    if kind.name == "Q8_1":  # The package's table still has the size from when its two scales were float32.
        return 32, 36
    return gguf.GGML_QUANT_SIZES[kind]


def decoded(raw: Tensor, kind: gguf.GGMLQuantizationType, shape: tuple[int, ...]) -> Tensor:
    length, size = block_bytes(kind)
    decode = _OWN_DECODERS.get(kind.name) or partial(_by_package, kind)
    values = viewed(rows.by_rows(viewed(raw, (raw.size // size, size)), "float32", length, decode), shape)
    bits = next(int(letter) for letter in kind.name if letter.isdigit())
    grid = Grid(kind.name, bits, _SPACINGS.get(kind.name, integers(bits)), (_SHARING.get(kind.name, length),))
    if spacing := _OF_SCALES.get(kind.name):
        grid = replace(grid, of_scales=replace(grid, spacing=spacing, block=(length,)))
    return rows.coded(values, grid, raw)


def _by_package(kind: gguf.GGMLQuantizationType, blocks: np.ndarray) -> np.ndarray:
    """`gguf.dequantize` would cut the batch up again, into 16 rows at a time."""
    decoder = getattr(gguf.quants, kind.name)
    decoder.init_grid()
    return np.asarray(decoder.dequantize_blocks(blocks))


def _scale(blocks: np.ndarray, dtype: str) -> np.ndarray:
    return blocks[:, : np.dtype(dtype).itemsize].view(dtype).astype(np.float32)


# The types that the package lists and can't decode.
_OWN_DECODERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Q8_1": lambda blocks: blocks[:, 4:].view(np.int8) * _scale(blocks, "<f2"),
    "Q8_K": lambda blocks: blocks[:, 4:260].view(np.int8) * _scale(blocks, "<f4"),
    "Q1_0": lambda blocks: np.where(np.unpackbits(blocks[:, 2:], 1, bitorder="little"), 1, -1) * _scale(blocks, "<f2"),
}
