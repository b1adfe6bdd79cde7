"""Between float32 and the two 16-bit types, by integer arithmetic on runs that stay in the processor's cache.

NumPy converts float16 one value at a time, and ml_dtypes can take longer to import than a gigabyte takes to convert.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from zoo.checkpoints import arrays
from zoo.checkpoints.arrays import RUN
from zoo.checkpoints.io.streams import read_ahead, viewed
from zoo.checkpoints.tensor import Tensor

_LEAST_HALF_EXPONENT = np.full(RUN, 113, np.uint32)  # `maximum` is four times as slow with a scalar.


class Range(NamedTuple):
    most: float
    smallest_normal: float
    smallest_step: float
    epsilon: float


@cache
def range_of(dtype: str) -> Range:
    if dtype == "bfloat16":
        return Range((2 - 2.0**-7) * 2.0**127, 2.0**-126, 2.0**-133, 2.0**-7)
    if hasattr(np, dtype):
        found = np.finfo(dtype)
    else:
        import ml_dtypes

        found = ml_dtypes.finfo(arrays.numpy_dtype(dtype))
    return Range(*map(float, (found.max, found.smallest_normal, found.smallest_subnormal, found.eps)))


def runs(tensor: Tensor) -> Iterator[tuple[int, np.ndarray]]:
    """As `arrays.blocks`, but shorter, and in float32 unless the tensor is float64."""
    tensor, as_bits = read_ahead(tensor), tensor.dtype in ("float16", "bfloat16")
    for start, run in arrays.blocks(viewed(tensor, dtype="uint16") if as_bits else tensor, RUN):
        if tensor.dtype == "float16":
            run = _all_halves().take(run, mode="wrap")
        elif tensor.dtype == "bfloat16":
            bits = run.astype(np.uint32)
            run = np.left_shift(bits, 16, out=bits).view(np.float32)
        yield start, run if tensor.dtype == "float64" else run.astype(np.float32, copy=False)


def narrowed(run: np.ndarray, dtype: str) -> np.ndarray:
    """The bytes of a run, rounded to the nearest even. It must be within the type's range, and hold no NaN."""
    if run.dtype != np.float32 or dtype not in ("float16", "bfloat16"):
        return run.astype(arrays.numpy_dtype(dtype), copy=False)
    return (_half_bits if dtype == "float16" else _bfloat16_bits)(run.view(np.uint32)).astype(np.uint16)


def _half_bits(bits: np.ndarray) -> np.ndarray:
    """Adding 2**13 times a value's power of two makes the processor round it to ten bits, which are then the lowest.

    The term that is added carries float16's exponent just above those bits. Subnormals share the step of 2**-14.
    """
    sizes = bits & 0x7FFFFFFF
    terms = sizes >> 23
    np.maximum(terms, _LEAST_HALF_EXPONENT[: bits.size], out=terms)
    terms *= (1 << 23) + (1 << 10)
    terms += (13 << 23) - (113 << 10)
    np.add(sizes.view(np.float32), terms.view(np.float32), out=sizes.view(np.float32))
    signs = np.right_shift(bits, 16, out=terms)
    signs &= 0x8000
    sizes |= signs
    return sizes


def _bfloat16_bits(bits: np.ndarray) -> np.ndarray:
    rounded = bits >> 16
    rounded &= 1  # A tie goes up only from an odd value.
    rounded += bits
    rounded += 0x7FFF
    rounded >>= 16
    return rounded


@cache
def _all_halves() -> np.ndarray:
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
