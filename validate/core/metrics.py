"""How far one tensor is from another."""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache

import torch

EPSILON = torch.finfo(torch.float32).eps
Errors = dict[str, float]  # by tensor
BLOCK = 1 << 17  # A block's float64 copies stay in the cache.
_SMALLEST_SCALE = 1e-30  # float32 underflows not far below this

_LEAST_MASK, _MASK_GAP = 1e3, 100
_LEAST_PART = 4  # Fewer values may all be small by chance.


class Explained(float):
    """An error with a word on its cause."""

    reason: str

    def __new__(cls, size: float, reason: str) -> "Explained":
        explained = super().__new__(cls, size)
        explained.reason = reason
        return explained


def broken(reason: str) -> Explained:
    return Explained(math.inf, reason)


def fault(reason: str | None) -> float:
    """For what is either right or wrong."""
    return 0.0 if reason is None else broken(reason)


def error(
    value: torch.Tensor | None, reference: torch.Tensor, floor: float = 0.0, allowance: torch.Tensor | None = None
) -> float:
    """The larger of the relative L2 error and the worst element's error relative to the largest element.

    `floor` is the least size assumed for the reference's elements. Up to `allowance`, an element's error is rounding.
    """
    if value is None:
        return broken("it is missing")
    if value.shape != reference.shape:
        return broken(f"its shape is {list(value.shape)}, not {list(reference.shape)}")
    if not (reference.is_floating_point() or reference.is_complex()):
        differing = int((value != reference).sum())
        return broken(f"{differing} of its {reference.numel()} integers differ") if differing else 0.0
    if allowance is not None:
        allowance = allowance.expand(reference.shape).reshape(-1)
    if reference.is_complex() or value.is_complex():
        allowance = None if allowance is None else allowance.abs().repeat_interleave(2)
        value, reference = (torch.view_as_real(side.to(torch.complex128).resolve_conj()) for side in (value, reference))
    if not reference.numel():
        return 0.0
    values, wanted = value.detach().reshape(-1), reference.detach().reshape(-1)
    squares, peaks = [], []
    for start in range(0, len(wanted), BLOCK):
        part = slice(start, start + BLOCK)
        exact = wanted[part].double()
        difference = values[part].to(torch.float64, copy=True).sub_(exact).abs_()
        if allowance is not None:
            difference.sub_(allowance[part]).clamp_(min=0)
        squares.append(torch.stack([difference.dot(difference), exact.dot(exact)]))
        peaks.append(difference.amax())
    (distance, size), peak = torch.stack(squares).sum(0).sqrt().tolist(), float(torch.stack(peaks).max())
    if not math.isfinite(peak):
        return broken("it holds NaN or infinity" + ("" if is_finite(wanted) else ", and so does the reference"))
    floor = max(floor, _SMALLEST_SCALE)
    lowest, highest = torch.aminmax(wanted)
    size = max(size, floor * math.sqrt(len(wanted)))
    return float(max(distance / size, peak / max(-float(lowest), float(highest), floor)))


def error_beside_masks(
    value: torch.Tensor | None, reference: torch.Tensor, allowance: torch.Tensor | None = None
) -> float:
    """As `error`, with equal infinities equal, and with masks and the rest each on their own scale.

    `allowance` is one value for all elements.
    """
    if value is None or value.shape != reference.shape or (masked := masks_in(reference)) is None:
        return error(value, reference, allowance=allowance)
    theirs, ours = value[masked], reference[masked].double()
    same = theirs.double() == ours
    if value.is_floating_point():  # Code that asks for its type's lowest value gets another one in float64.
        largest = torch.finfo(value.dtype).max
        same |= (theirs.abs() >= largest) & (ours.abs() >= largest) & (theirs.sign() == ours.sign())
    if ours[~same].isinf().any():
        return broken("it is not infinite where the reference is")
    rest = error(value[~masked], reference[~masked], allowance=allowance)
    return max(rest, error(theirs[~same], ours[~same]))


def masks_in(values: torch.Tensor) -> torch.Tensor | None:
    """Where there are infinities, or fill values that dwarf all the others."""
    if not values.is_floating_point() or not values.numel():
        return None
    lowest, highest = torch.aminmax(values.detach())
    if not max(-float(lowest), float(highest)) >= _LEAST_MASK:
        return None
    sizes, masked = values.detach().abs(), values.detach().isinf()
    while (top := float(sizes.masked_fill_(masked, 0).max())) >= _LEAST_MASK:
        high = sizes > top / 4
        rest = float(sizes.masked_fill(high, 0).max())
        if rest * _MASK_GAP > top or not rest:
            break
        masked |= high
    return masked if masked.any() else None


def part_errors(value: torch.Tensor, reference: torch.Tensor, smallest: float) -> dict[int, torch.Tensor]:
    """By axis, the relative L2 error of each sample, token and channel. A part with too few values has none.

    `smallest` is the least value that the arithmetic holds in full precision, and so the least scale.
    """
    masked, axes = masks_in(reference), sorted({0, 1, reference.ndim - 1})
    sums = {axis: torch.zeros(3, reference.shape[axis], dtype=torch.float64) for axis in axes}
    rows = max(BLOCK * 8 // max(reference[:1].numel(), 1), 1)
    for part in (slice(start, start + rows) for start in range(0, len(reference), rows)):
        exact = reference[part].double()
        terms = torch.stack([(value[part] - exact).square_(), exact.square(), exact != 0])
        terms = terms if masked is None else terms.masked_fill_(masked[part], 0)
        for axis in axes:
            summed = terms.sum([other + 1 for other in range(reference.ndim) if other != axis])
            sums[axis][:, part if axis == 0 else slice(None)] += summed
    return {
        axis: (noise / energy.maximum(count * smallest**2))
        .sqrt_()
        .where((count >= _LEAST_PART) & (energy > _SMALLEST_SCALE**2), 0.0)
        for axis, (noise, energy, count) in sums.items()
    }


def sample(values: torch.Tensor, count: int) -> torch.Tensor:
    """In float64, and from the same places of any tensor that is as large."""
    size, values = values.numel(), values.detach()
    return (values.take(_places(size, count).to(values.device)) if size > count else values.flatten()).cpu().double()


@lru_cache(256)
def _places(size: int, count: int) -> torch.Tensor:
    return torch.randint(size, (count,), generator=torch.Generator().manual_seed(0))


def worst(errors: Mapping[str, float]) -> float:
    return float(max(errors.values(), default=0.0))


def rms(tensor: torch.Tensor | None) -> float:
    if tensor is None or not tensor.numel() or not (tensor.is_floating_point() or tensor.is_complex()):
        return 0.0
    values = tensor.detach()
    size = float(torch.linalg.vector_norm(values.float() if values.element_size() < 4 else values)) / math.sqrt(
        tensor.numel()
    )
    return size if math.isfinite(size) else 0.0


def is_finite(tensor: torch.Tensor) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return bool(tensor.isfinite().all())
    return all(math.isfinite(end) for end in torch.aminmax(tensor.detach()))


def same_bits(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    """torch.equal would call NaNs different, and the two zeros the same."""
    if first is None or second is None or (first.shape, first.dtype) != (second.shape, second.dtype):
        return first is second
    flat = (side.detach().reshape(-1) for side in (first, second))
    return torch.equal(*((side if side.stride() == (1,) else torch.cat([side])).view(torch.uint8) for side in flat))


def module_of(tensor_name: str) -> str:
    return tensor_name.rpartition(".")[0]


def modules_above(names: Iterable[str]) -> list[str]:
    """All that hold one of these tensors or layers, apart from the outermost."""
    above = (name.rsplit(".", depth)[0] for name in names for depth in range(1, name.count(".") + 1))
    return list(dict.fromkeys(above))


def largest_by_module(tensors: Mapping[str, torch.Tensor]) -> dict[str, float]:
    scales: dict[str, float] = {}
    for name, tensor in tensors.items():
        scales[module_of(name)] = max(scales.get(module_of(name), 0.0), rms(tensor))
    return scales
