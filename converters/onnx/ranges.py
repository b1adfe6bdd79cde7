"""The arithmetic of static int8: the ranges of activations."""

from dataclasses import dataclass

import torch

from zoo.errors import BadInput

LARGEST_CODE = 255
_BINS = 1024
_CLIPPING_WEIGHT = 4  # Later layers average rounding errors away, but pass on what was cut off a strong feature.
_USUAL_SPREAD = 0.3  # of the logarithm of a sample's largest value
_SAMPLES_OF_TRUST = 2  # what that guess counts for
_FAINTEST_SAMPLE = 1 / 8
_SPREADS_OF_ROOM = 1.2  # What a model was trained on excites it more than the shipped samples do.


@dataclass(frozen=True)
class Range:
    """Of uint8 codes: value = (code - zero_point) * scale."""

    scale: float
    zero_point: int

    @classmethod
    def spanning(cls, lowest: float, highest: float) -> "Range":
        scale = float(torch.tensor(max((highest - lowest) / LARGEST_CODE, 1e-12), dtype=torch.float32))
        return cls(scale, round(-lowest / scale))

    def rounded(self, values: torch.Tensor) -> torch.Tensor:
        return (values / self.scale).round_().clamp_(-self.zero_point, LARGEST_CODE - self.zero_point).mul_(self.scale)


def range_of(name: str, values: torch.Tensor, is_typical: bool, counted: torch.Tensor | None = None) -> Range:
    """The range with the least error. Only a feature map's may cut off values that were seen.

    Typical values come from the user's own samples. `counted` marks those whose rounding matters.
    """
    lowest, highest = map(float, torch.aminmax(values))
    if not -torch.inf < lowest <= highest < torch.inf:
        raise BadInput(f"{name} holds NaN or infinity on the calibration samples, so it has no range")
    lowest, highest = min(lowest, 0.0), max(highest, 0.0) if lowest or highest else 1.0
    if values.ndim not in (2, 4) or not values.any():  # A transformer's extremes show in any sentence.
        return Range.spanning(lowest, highest)
    levels, counts = _expected(values, lowest, highest, is_typical)
    shares = 2 ** (torch.arange(-48 if values.ndim == 4 else 0, 25, dtype=torch.float64) / 16)
    below, above = -lowest * shares[:, None], highest * shares[:, None]
    clipping = ((-levels - below).relu().square() @ counts)[:, None] + (levels - above).relu().square() @ counts
    rounding = (
        (values if counted is None else counted).count_nonzero() * ((below + above.T) / LARGEST_CODE).square() / 12
    )
    low, high = divmod(int((_CLIPPING_WEIGHT * clipping + rounding).argmin()), len(shares))
    return Range.spanning(-float(below[low]), float(above[high]))


def range_before_relu(name: str, values: torch.Tensor, other: torch.Tensor, is_typical: bool) -> Range:
    """For one term of `relu(values + other)`. Where the sum is negative, the term need only keep it so."""
    passes = ~(values + other <= 0)  # NaN too, to be refused
    return range_of(name, torch.where(passes, values, (-other).clamp(max=0)), is_typical, passes)


def _expected(
    values: torch.Tensor, lowest: float, highest: float, is_typical: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """A histogram for samples still to come: those seen, at gains that spread more if they are few or unalike."""
    flat = values.flatten(1)
    largest = flat.amax(1).maximum(-flat.amin(1)).double()
    sizes, count = largest.clamp(min=float(largest.max()) * _FAINTEST_SAMPLE).log(), len(largest)
    squares = (sizes - sizes.mean()).square().sum() + _SAMPLES_OF_TRUST * _USUAL_SPREAD**2
    spread = (squares / (count - 1 + _SAMPLES_OF_TRUST)).sqrt()
    deviations = torch.arange(-3, 4, dtype=torch.float64)
    gains = (spread * (deviations * count**-0.2 + (0 if is_typical else _SPREADS_OF_ROOM))).exp()  # Silverman's rule
    # A float32 count stops at 2**24.
    seen = sum(part.histc(_BINS, lowest, highest).double() for part in values.flatten().split(2**24))
    centres = torch.linspace(lowest, highest, 2 * _BINS + 1, dtype=torch.float64)[1::2]
    levels, counts = gains[:, None] * centres, (-(deviations**2) / 2).softmax(0)[:, None] * seen
    return levels.flatten(), counts.flatten()
