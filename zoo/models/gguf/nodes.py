"""The nodes of llama.cpp's graph, as its evaluation callback hands them over."""

import ctypes
import math
import sys
from typing import Any

import numpy as np

FLOAT32, _INT32 = 0, 26  # ggml's numbers for the types
_SWAPPED = 1  # among a gated operator's parameters: the gate is the second half of each row
_erf = np.vectorize(math.erf, otypes=[np.float32])


class Node(ctypes.Structure):
    """ggml_tensor. No function of ggml gives a node's operands or strides."""

    @classmethod
    def at(cls, address: int, ggml: Any) -> "Node":
        if ggml.ggml_get_name(address) != address + cls.name.offset:
            sys.exit("error: this build of ggml lays its tensors out in a way that zoo does not know")
        return cls.from_address(address)

    @property
    def values(self) -> np.ndarray:
        """Not a copy."""
        shape, strides = tuple(self.ne)[::-1], tuple(self.nb)[::-1]
        span = 4 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        memory: Any = (ctypes.c_char * max(span, 0)).from_address(self.data)
        return np.ndarray(shape, {FLOAT32: np.float32, _INT32: np.int32}[self.type], memory, 0, strides)


Node._fields_ = [
    ("type", ctypes.c_int),
    ("buffer", ctypes.c_void_p),
    ("ne", ctypes.c_int64 * 4),
    ("nb", ctypes.c_size_t * 4),
    ("op", ctypes.c_int),
    ("op_params", ctypes.c_int32 * 16),
    ("flags", ctypes.c_int32),
    ("src", ctypes.POINTER(Node) * 10),
    ("view_src", ctypes.c_void_p),
    ("view_offs", ctypes.c_size_t),
    ("data", ctypes.c_void_p),
    ("name", ctypes.c_char * 64),
]


class Gelu:
    """llama.cpp looks GELU up in a table of float16. Made before the node is computed, which may be in place."""

    def __init__(self, node: Node, is_gated: bool) -> None:
        self.given, self.factor = node.src[0].contents.values.copy(), np.ones((), np.float32)
        if is_gated and node.src[1]:
            self.factor = node.src[1].contents.values.copy()
        elif is_gated:
            self.given, self.factor = np.split(self.given, 2, -1)[:: -1 if node.op_params[_SWAPPED] else 1]

    def make_exact(self, found: np.ndarray, by_erf: bool) -> None:
        """Only the values that such a table explains."""
        with np.errstate(all="ignore"):
            looked_up = _by_tanh(self.given.astype(np.float16).astype(np.float32)) * self.factor
            is_explained = np.abs(found - looked_up) <= 1e-3 * np.abs(looked_up) + 1e-6 * np.abs(self.factor)
            exact = self.given * (1 + _erf(self.given / math.sqrt(2))) / 2 if by_erf else _by_tanh(self.given)
            np.copyto(found, exact * self.factor, where=is_explained)


def _by_tanh(values: np.ndarray) -> np.ndarray:
    return values * (1 + np.tanh(math.sqrt(2 / math.pi) * values * (1 + 0.044715 * values * values))) / 2
