"""Compares two checkpoints tensor by tensor, in flat memory."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from zoo.checkpoints import notes
from zoo.checkpoints.arrays import blocks, dequantized
from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.digest import fingerprint
from zoo.checkpoints.encodings.table import Undecodable, gathered, is_config, recognise
from zoo.checkpoints.huggingface.configs import ADAPTER, QUANTIZATION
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
    skipped: dict[str, list[str]] = field(default_factory=dict)  # what each side holds and was not compared

    @property
    def passed(self) -> bool:
        return not self.differences


def compare(a: Checkpoint, b: Checkpoint, rtol: float | None = None, atol: float | None = None) -> Comparison:
    """Bitwise, unless a tolerance is given: then |a - b| <= atol + rtol * |b|, whatever the types and encodings."""
    if not all(0 <= tolerance < math.inf for tolerance in (rtol or 0, atol or 0)):
        raise BadInput("--rtol and --atol take a finite number that is not negative")
    tolerance = None if rtol is None and atol is None else (rtol or 0.0, atol or 0.0)
    result = Comparison(skipped={"a": a.skipped, "b": b.skipped})
    if tolerance is not None:
        a, b = gathered(a), gathered(b)
        result.skipped = {"a": a.skipped, "b": b.skipped}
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
        if result.passed:
            result.differences += _compare_configs(a, b)
    result.differences += _compare_adapters(a, b)
    return result


def _compare_configs(a: Checkpoint, b: Checkpoint) -> Iterator[Difference]:
    """Equal codes are other values under another config, though most of what a config says changes nothing."""
    first, second = ({key: text for key, text in side.metadata.items() if is_config(key)} for side in (a, b))
    if first == second:
        return
    try:
        ours, theirs = recognise(a).weights, recognise(b).weights
    except Undecodable:
        if first and second:
            yield Difference(QUANTIZATION, "quantization", "equal codes under other configs")
        return
    for name in (name for name in ours if name in theirs):
        if difference := _compare_tensors(name, ours[name], theirs[name], (0.0, 0.0)):
            yield replace(
                difference, kind="quantization", detail=f"equal codes under other configs; {difference.detail}"
            )


def _compare_adapters(a: Checkpoint, b: Checkpoint) -> Iterator[Difference]:
    if ADAPTER in a.metadata and ADAPTER in b.metadata:
        first, second = (dict(json.loads(side.metadata[ADAPTER])) for side in (a, b))
        for key in ("lora_alpha", "alpha_pattern", "use_rslora", "fan_in_fan_out"):
            if (first.get(key) or None) != (second.get(key) or None):
                yield Difference(f"{ADAPTER}.{key}", "entry", f"{first.get(key)} against {second.get(key)}")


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
    first, second = (side.coding.encoding.name if side.coding else side.dtype for side in (a, b))
    if first != second:
        return Difference(name, "dtype", f"{first} against {second}; {detail}", largest)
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
