"""A graph's values, which are arrays, sequences or maps: their types, and how far one is from another."""

import zlib
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
import torch

from zoo.validate.core import metrics

NARROW = {np.dtype(np.float16): "fp16", np.dtype(ml_dtypes.bfloat16): "bf16"}
_FLOATS = (*NARROW, np.dtype(np.float32), np.dtype(np.float64))


def is_float(value: Any) -> bool:
    """float8 and below are codes here."""
    return isinstance(value, np.ndarray) and value.dtype in _FLOATS


def floats_as(kind: Any, value: Any) -> Any:
    if isinstance(value, list):
        return [floats_as(kind, item) for item in value]
    value = np.asarray(value) if isinstance(value, np.generic) else value
    with np.errstate(over="ignore"):
        return value.astype(kind, copy=False) if is_float(value) else value


def named_arrays(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    """Maps become rows of their values, and text becomes checksums."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        yield name, np.array([[row[key] for key in sorted(row)] for row in value])
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from named_arrays(f"{name}.{at}", item)
    elif isinstance(value, np.ndarray) and value.dtype.kind in "OSU":
        yield name, np.array([zlib.crc32(str(text).encode()) for text in value.flat], np.int64).reshape(value.shape)
    elif value is not None:
        yield name, np.asarray(value)


def _is_numpys(array: np.ndarray) -> bool:
    """False for bfloat16, float8 and int4. `isbuiltin` would be false for a type that names its byte order too."""
    return array.dtype.type.__module__ == "numpy"


def as_tensor(array: np.ndarray) -> torch.Tensor:
    if not _is_numpys(array):
        array = array.astype(np.float32)
    is_usable = array.flags.writeable and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if is_usable else array.copy())


def error(found: Any, exact: Any, of_codes: bool = False) -> float:
    """Equal infinities and NaNs agree. Integers must be equal, unless they are a quantizer's codes."""
    theirs, ours = dict(named_arrays("", found)), dict(named_arrays("", exact))
    if theirs.keys() != ours.keys():
        return metrics.broken(f"it has {len(theirs)} tensors, not {len(ours)}")
    return max((_error(theirs[key], held, of_codes) for key, held in ours.items()), default=0.0)


def _error(found: np.ndarray, exact: np.ndarray, of_codes: bool) -> float:
    if found is exact or (not (is_float(exact) or of_codes) and np.array_equal(found, exact)):
        return 0.0
    if not is_float(exact):
        kind = np.float64 if of_codes or not _is_numpys(exact) else np.int64
        found, exact = found.astype(kind), exact.astype(kind)
    value, wanted = as_tensor(found), as_tensor(exact)
    if value.shape == wanted.shape and not metrics.is_finite(wanted):
        agree = (value.isnan() & wanted.isnan()) | (wanted.isinf() & (value == wanted))
        value, wanted = value.masked_fill(agree, 0), wanted.masked_fill(agree, 0)
    return metrics.error_beside_masks(value, wanted)
