"""How far one tensor is from another."""

import math
from collections.abc import Mapping

import torch

EPSILON = torch.finfo(torch.float32).eps
_BLOCK = 1 << 17  # A block's float64 copies stay in the cache.
_SMALLEST_SCALE = 1e-30  # float32 underflows not far below this


class Broken(float):
    """An infinite error that says what is wrong."""

    reason: str

    def __new__(cls, reason: str) -> "Broken":
        broken = super().__new__(cls, math.inf)
        broken.reason = reason
        return broken


def error(
    value: torch.Tensor | None,
    reference: torch.Tensor,
    floor: float = 0.0,
    allowance: torch.Tensor | None = None,
    peak_rounding: float = 0.0,
) -> float:
    """The larger of the relative L2 error and the worst element's error relative to the largest element.

    `floor` is the least size assumed for the reference's elements. Up to `allowance`, an element's error is rounding.
    `peak_rounding` is taken off the worst element's error alone, so a fault in many elements shows as it did.
    """
    if value is None:
        return Broken("it is missing")
    if value.shape != reference.shape:
        return Broken(f"its shape is {list(value.shape)}, not {list(reference.shape)}")
    if not (reference.is_floating_point() or reference.is_complex()):
        differing = int((value != reference).sum())
        return Broken(f"{differing} of its {reference.numel()} integers differ") if differing else 0.0
    if reference.is_complex() or value.is_complex():
        value, reference = (torch.view_as_real(side.to(torch.complex128).resolve_conj()) for side in (value, reference))
    if not reference.numel():
        return 0.0
    values, exact = value.detach().reshape(-1), reference.detach().reshape(-1).double()
    squares, peaks = [], []
    for start in range(0, len(exact), _BLOCK):
        part = slice(start, start + _BLOCK)
        difference = values[part].to(torch.float64, copy=True).sub_(exact[part]).abs_()
        if allowance is not None:
            difference.sub_(allowance.reshape(-1)[part]).clamp_(min=0)
        squares.append(difference.dot(difference))
        peaks.append(difference.max())
    distance, peak = math.sqrt(torch.stack(squares).sum()), float(torch.stack(peaks).max())
    if not math.isfinite(peak):
        return Broken("it holds NaN or infinity" + ("" if is_finite(exact) else ", and so does the reference"))
    floor = max(floor, _SMALLEST_SCALE)
    lowest, highest = torch.aminmax(exact)
    size = max(math.sqrt(exact.dot(exact)), floor * math.sqrt(len(exact)))
    return max(distance / size, peak / max(-float(lowest), float(highest), floor) - peak_rounding)


def rms(tensor: torch.Tensor | None) -> float:
    if tensor is None or not tensor.numel() or not (tensor.is_floating_point() or tensor.is_complex()):
        return 0.0
    size = float(torch.linalg.vector_norm(tensor.detach())) / math.sqrt(tensor.numel())
    return size if math.isfinite(size) else 0.0


def is_finite(tensor: torch.Tensor) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return bool(tensor.isfinite().all())
    return all(math.isfinite(end) for end in torch.aminmax(tensor.detach()))


def same_bits(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    """torch.equal would call NaNs different, and the two zeros the same."""
    if first is None or second is None or (first.shape, first.dtype) != (second.shape, second.dtype):
        return first is second
    return torch.equal(*(torch.cat([side.detach().reshape(-1)]).view(torch.uint8) for side in (first, second)))


def module_of(tensor_name: str) -> str:
    return tensor_name.rpartition(".")[0]


def largest_by_module(tensors: Mapping[str, torch.Tensor]) -> dict[str, float]:
    scales: dict[str, float] = {}
    for name, tensor in tensors.items():
        scales[module_of(name)] = max(scales.get(module_of(name), 0.0), rms(tensor))
    return scales
