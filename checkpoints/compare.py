"""Compares two checkpoints tensor by tensor, in flat memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from zoo.checkpoints import notes
from zoo.checkpoints.arrays import blocks, dequantized
from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.digest import fingerprint
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput
from zoo.progress import progress


@dataclass
class Difference:
    name: str
    kind: str  # only_in_a, only_in_b, shape, dtype, quantization, values or entry
    detail: str
    max_abs_error: float | None = None


@dataclass
class Comparison:
    compared: int = 0
    differences: list[Difference] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.differences


def compare(a: Checkpoint, b: Checkpoint, rtol: float | None = None, atol: float | None = None) -> Comparison:
    """Bitwise, unless a tolerance is given: then |a - b| <= atol + rtol * |b|, whatever the types and scales."""
    if not all(0 <= tolerance < math.inf for tolerance in (rtol or 0, atol or 0)):
        raise BadInput("--rtol and --atol take a finite number that is not negative")
    tolerance = None if rtol is None and atol is None else (rtol or 0.0, atol or 0.0)
    result = Comparison()
    with progress("comparing", a.nbytes, in_bytes=True) as advance:
        for name, tensor in a.items():
            if name not in b:
                result.differences.append(Difference(name, "only_in_a", "only in A"))
                continue
            result.compared += 1
            if difference := _compare_tensors(name, tensor, b[name], tolerance):
                result.differences.append(difference)
            advance(tensor.nbytes)
    result.differences += [Difference(name, "only_in_b", "only in B") for name in b if name not in a]
    if tolerance is None:
        result.differences += _compare_other_entries(a, b)
    return result


def _compare_other_entries(a: Checkpoint, b: Checkpoint) -> Iterator[Difference]:
    for key in a.entries | b.entries:
        if key not in a and key not in b:
            first, second = (notes.describe(side.entries[key]) if key in side.entries else "absent" for side in (a, b))
            if repr(first) != repr(second):
                yield Difference(key, "entry", f"{first} against {second}")


def _compare_tensors(name: str, a: Tensor, b: Tensor, tolerance: tuple[float, float] | None) -> Difference | None:
    if a.shape != b.shape:
        return Difference(name, "shape", f"shape {a.shape} against {b.shape}")
    if a.dtype == b.dtype and fingerprint(a) == fingerprint(b):
        return None
    outside, largest = _count_outside(dequantized(a), dequantized(b), *(tolerance or (0.0, 0.0)))
    detail = f"{outside:,} of {a.size:,} values differ, by up to {largest:.3g}"
    if tolerance is not None:
        return Difference(name, "values", detail, largest) if outside else None
    if a.dtype != b.dtype:
        return Difference(name, "dtype", f"{a.dtype} against {b.dtype}; {detail}", largest)
    if a.quantization and fingerprint(a.codes()) == fingerprint(b.codes()):
        return Difference(name, "quantization", f"equal codes with other scales or zero points; {detail}", largest)
    return Difference(name, "values", detail if outside else "equal values in other bits, such as -0 or NaNs", largest)


def _count_outside(a: Tensor, b: Tensor, rtol: float, atol: float) -> tuple[int, float]:
    outside, largest = 0, 0.0
    for (_, left), (_, right) in zip(blocks(a), blocks(b), strict=True):
        wide = np.complex128 if "c" in (left.dtype.kind, right.dtype.kind) else np.float64
        with np.errstate(all="ignore"):
            x, y = left.astype(wide), right.astype(wide)
            error = np.abs(x - y)
            if left.dtype.kind in "iu" and right.dtype.kind in "iu":  # float64 can't tell large integers apart
                error = np.maximum(error, left != right)
            else:
                error[(x == y) | (np.isnan(x) & np.isnan(y))] = 0
            outside += int(np.count_nonzero((error != 0) & ~(np.isfinite(error) & (error <= atol + rtol * np.abs(y)))))
        largest = max(largest, float(np.nan_to_num(error, nan=np.inf, posinf=np.inf).max()))
    return outside, largest
