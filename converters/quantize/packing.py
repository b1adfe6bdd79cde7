"""A grid, and the bytes in which a format stores a matrix that lies on it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from zoo.converters.quantize.grids import Grid
from zoo.converters.quantize.matrices import Rounded

Fields = list[np.ndarray]


class BlockType(NamedTuple):
    grid: Grid
    fields: Callable[[Rounded], Fields]  # in the order of a block, each with a row of bytes for each block

    def packed(self, rounded: Rounded) -> np.ndarray:
        return np.concatenate(self.fields(rounded), axis=1).reshape(len(rounded.codes), -1)


def as_bytes(codes: torch.Tensor, *shape: int) -> np.ndarray:
    return codes.to(torch.int16).to(torch.uint8).contiguous().cpu().numpy().reshape(-1, *shape)
