"""The one lazy tensor type. NumPy is imported only when values are asked for: plain copies start faster without it."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from zoo.checkpoints import limits
from zoo.checkpoints.dtypes import DTYPES, is_float, numpy_dtype
from zoo.errors import BadInput

if TYPE_CHECKING:
    import numpy as np

CHUNK_BYTES = 1 << 20


class Encoding(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def bits(self) -> float:
        """For each weight."""

    @property
    def quantized(self) -> bool:
        """Its grid is fitted to the values, by a quantizer that may also move them to make up for its errors."""

    def steps(self, exact: np.ndarray) -> np.ndarray:
        """The spacing of the grid that a fair writer would round these values to. It broadcasts to their shape.

        It follows from the values and the layout, never from a file's own scales: those are what is on trial.
        """


@dataclass(frozen=True, eq=False, slots=True)
class Quantization:
    """value = (code - zero_point) * scale. Both are 0-d, or have one value for each index of `axis`."""

    scale: Tensor
    zero_point: Tensor
    axis: int | None = None

    @classmethod
    def per_tensor(cls, scale: float, zero_point: int) -> Quantization:
        return cls(
            Tensor.of_bytes("float64", (), struct.pack("<d", scale)),
            Tensor.of_bytes("int64", (), struct.pack("<q", zero_point)),
        )


@dataclass(frozen=True, eq=False, slots=True)
class Coding:
    """How a tensor is stored whose stream is its decoded values."""

    encoding: Encoding
    parts: tuple[Tensor, ...]  # the codes and scales
    subclass: Any = None  # what a torch file pickles to hold them, where one can


@dataclass(frozen=True, eq=False, slots=True)
class Tensor:
    """Names that share one Tensor object are tied."""

    dtype: str
    shape: tuple[int, ...]
    stream: Callable[[], Iterator[bytes]] = field(repr=False)  # whole elements, row-major and little-endian
    quantization: Quantization | None = None
    coding: Coding | None = None

    def __post_init__(self) -> None:
        check_shape(self.shape)
        scaling = self.quantization
        if (scaling is None) != (DTYPES[self.dtype].codes is None):
            raise BadInput(f"a tensor of type {self.dtype} has {'a' if scaling else 'no'} scale")
        if scaling is not None:
            if scaling.axis is not None and scaling.axis not in range(len(self.shape)):
                raise BadInput(f"a tensor of shape {self.shape} is quantized along axis {scaling.axis}")
            expected = () if scaling.axis is None else (self.shape[scaling.axis],)
            if not scaling.scale.shape == scaling.zero_point.shape == expected or not is_float(scaling.scale.dtype):
                raise BadInput(f"the scales of a quantized tensor do not fit its shape {self.shape}")

    @classmethod
    def of_bytes(cls, dtype: str, shape: tuple[int, ...], data: bytes) -> Tensor:
        return cls(dtype, shape, lambda: chunks_of(data))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].size

    @property
    def stored_bytes(self) -> int:
        return sum(part.stored_bytes for part in self.coding.parts) if self.coding else self.nbytes

    def codes(self) -> Tensor:
        """The same bytes as plain integers."""
        return Tensor(DTYPES[self.dtype].codes or self.dtype, self.shape, self.stream)

    def quantized(self, quantization: Quantization) -> Tensor:
        """These plain integers, as the codes of a quantized tensor."""
        if "q" + self.dtype not in DTYPES:
            raise BadInput(f"{self.dtype} values can't be the codes of a quantized tensor")
        return Tensor("q" + self.dtype, self.shape, self.stream, quantization)

    def numpy(self) -> np.ndarray:
        """A new, writable array. A quantized tensor gives its integer codes."""
        import numpy as np

        raw, filled = np.empty(self.nbytes, np.uint8), 0
        for chunk in self.stream():
            raw[filled : filled + len(chunk)] = np.frombuffer(chunk, np.uint8)
            filled += len(chunk)
        if filled != self.nbytes:
            raise BadInput(f"a tensor of shape {self.shape} has {filled} bytes in place of {self.nbytes}")
        return raw.view(numpy_dtype(self.dtype)).reshape(self.shape)


def chunks_of(flat: Any) -> Iterator[bytes]:
    """Of bytes, or of a flat array of them."""
    return (bytes(memoryview(flat)[at : at + CHUNK_BYTES]) for at in range(0, len(flat), CHUNK_BYTES))


def check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) > limits.DIMENSIONS:
        raise BadInput(f"a tensor has {len(shape)} dimensions, past the limit of {limits.DIMENSIONS}")
    product = 1  # An empty tensor's other sizes must still multiply without overflow, or no library can hold it.
    for size in shape:
        if type(size) is not int or size < 0 or (product := product * (size or 1)) >= 2**58:
            raise BadInput(f"a tensor has the impossible shape {shape}: the file is damaged")
