"""The tensors that lie in a region, in any order of axes and bytes."""

import math

from zoo.checkpoints.dtypes import DTYPES
from zoo.checkpoints.io.regions import CUT_SHORT, Region, Span, row_major_strides
from zoo.checkpoints.tensor import Tensor, check_shape
from zoo.errors import BadInput


def column_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return row_major_strides(shape[::-1])[::-1]


def _impossible(shape: tuple[int, ...], strides: tuple[int, ...]) -> BadInput:
    return BadInput(f"a tensor of shape {shape} has the impossible strides {strides}")


def stored_tensor(
    region: Region,
    dtype: str,
    shape: tuple[int, ...],
    start: int = 0,
    strides: tuple[int, ...] | None = None,
    big_endian: bool = False,
) -> Tensor:
    """A view into a region. `start` counts bytes and `strides` elements; no strides means row-major."""
    check_shape(shape)
    item, count = DTYPES[dtype].size, math.prod(shape)
    if count == 0:
        return Tensor.of_bytes(dtype, shape, b"")
    span, contiguous = count, True
    if strides is not None:
        if len(strides) != len(shape):
            raise _impossible(shape, strides)
        span, plain = 1, count
        for size, step in zip(shape, strides, strict=True):
            if type(step) is not int or step < 0:
                raise _impossible(shape, strides)
            span, plain = span + (size - 1) * step, plain // size
            contiguous = contiguous and (size == 1 or step == plain)
    if type(start) is not int or start < 0 or start + span * item > region.size:
        raise BadInput(f"a tensor of shape {shape} does not fit the {region.size:,} bytes stored for it: {CUT_SHORT}")
    if contiguous and not big_endian:
        return Tensor(dtype, shape, Span(region, start, count * item))

    from zoo.checkpoints.io import strided

    if contiguous or strides is None:
        tensor = Tensor(dtype, shape, lambda: region.stream(start, count * item))
    else:
        tensor = Tensor(dtype, shape, lambda: strided.gather(region, item, start, shape, strides))
    return strided.byte_swapped(tensor) if big_endian else tensor
