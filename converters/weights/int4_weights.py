"""int4-weights: runs of 32 weights share a scale. ONNX's MatMulNBits and compressed-tensors pack the codes alike."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from zoo.converters.quantize.grids import Symmetric
from zoo.converters.quantize.matrices import Rounded
from zoo.converters.quantize.packing import BlockType, Fields, as_bytes

RUN = 32


class Packed(NamedTuple):
    codes: np.ndarray  # bytes, by row and run. A code has no sign: half its range stands for zero.
    scales: np.ndarray  # by row and run

    @classmethod
    def of(cls, rows: np.ndarray, inputs: int) -> "Packed":
        blocks = rows.reshape(len(rows), inputs // RUN, -1)
        return cls(np.ascontiguousarray(blocks[..., 4:]), blocks[..., :4].copy().view("<f4")[..., 0])

    @property
    def bits(self) -> int:
        return int(8 * self.codes.shape[-1] // RUN)


def block_type(bits: int, scale_type: str = "float32") -> BlockType:
    half = 1 << (bits - 1)
    return BlockType(Symmetric(-half, half - 1, RUN, step_type=getattr(torch, scale_type)), partial(_fields, bits))


def _fields(bits: int, rounded: Rounded) -> Fields:
    codes = as_bytes(rounded.codes + (1 << (bits - 1)), RUN)
    scales = rounded.scales.steps.cpu().numpy().astype("<f4").reshape(-1, 1).view(np.uint8)
    return [scales, codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4]
