"""llama.cpp's block types as grids, and the bytes of a matrix that lies on one."""

import numpy as np
import torch

from zoo.converters.quantize.grids import Affine, Symmetric
from zoo.converters.quantize.matrices import Rounded
from zoo.converters.quantize.packing import BlockType, Fields, as_bytes


def _halves(values: torch.Tensor) -> np.ndarray:
    return values.cpu().numpy().astype("<f2").reshape(-1, 1).view(np.uint8)


def _q8_0(rounded: Rounded) -> Fields:
    return [_halves(rounded.scales.steps), as_bytes(rounded.codes, 32)]


def _q4_0(rounded: Rounded) -> Fields:
    codes = as_bytes(rounded.codes + 8, 2, 16)
    return [_halves(rounded.scales.steps), codes[:, 0] | codes[:, 1] << 4]


def _q4_k(rounded: Rounded) -> Fields:
    """The first four 6-bit scales of a kind have a byte each, whose top bits are those of the last four."""
    unit, low_unit, multiples, lows = rounded.scales.fields
    steps, starts, codes = as_bytes(multiples, 2, 4), as_bytes(lows, 2, 4), as_bytes(rounded.codes, 4, 2, 32)
    first = [six[:, 0] | six[:, 1] >> 4 << 6 for six in (steps, starts)]
    last = steps[:, 1] & 15 | starts[:, 1] << 4
    return [_halves(unit), _halves(low_unit), *first, last, (codes[:, :, 0] | codes[:, :, 1] << 4).reshape(-1, 128)]


def _q6_k(rounded: Rounded) -> Fields:
    unit, multiples = rounded.scales.fields
    codes = as_bytes(rounded.codes + 32, 2, 4, 32)
    low = codes[:, :, :2] & 15 | codes[:, :, 2:] << 4
    high = np.bitwise_or.reduce([codes[:, :, quarter] >> 4 << 2 * quarter for quarter in range(4)])
    return [low.reshape(-1, 128), high.reshape(-1, 64), as_bytes(multiples, 16), _halves(unit)]


BLOCK_TYPES = {
    "Q8_0": BlockType(Symmetric(-127, 127, 32), _q8_0),  # Some kernels negate a code, which -128 does not survive.
    "Q4_0": BlockType(Symmetric(-8, 7, 32), _q4_0),
    "Q4_K": BlockType(Affine(15, 32, runs=8, levels=64), _q4_k),
    "Q6_K": BlockType(Symmetric(-32, 31, 16, runs=16, levels=128), _q6_k),
}
