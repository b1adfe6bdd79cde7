"""What is allowed. docs/validation.md says where these values come from."""

from dataclasses import dataclass
from typing import NamedTuple

from zoo.options import Floors
from zoo.tasks import figures

MARGIN = 10  # a limit is this many times the yardstick's error, or the worst recorded one
UPDATE = 1e-4  # of an optimizer's update and state, on equal gradients
WEIGHTS = 1e-6  # of a candidate's tensors, beyond the rounding of their encoding
COMPUTED_WEIGHTS = 2e-5  # of those that it computed, such as a convolution with its norm folded in
SLACK = 3, (5e-3, 1e-1)  # where weights are decoded only nearly: this many times their rounding's effect, within these
LIBRARY = 3, 1e-2  # a limit accepted for a library's algorithm: this many times the worst error, and a layer's ceiling
LONG_SUMS = 3, 1e-2  # this many times what they lose in one accumulator, up to this in a layer
FAR = 3, 5e-2  # at far positions: this many times the yardstick's error, up to this
EXPLOSION = 100  # a loss this many times the first one has exploded
END_TO_END = ("outputs", "loss", "gradients", "buffers")

ROUNDINGS = ("int4", "int8", "bfloat16", "float16")  # int4 stands for anything below 7 bits
MIN_SNR_DB = dict(zip(ROUNDINGS, (20.0, 20.0, 25.0, 40.0), strict=True))
LEAST_SNR_DB = 0.0  # where a task's own figure decides


class Bound(NamedTuple):
    option: str  # that moves it
    defaults: tuple[float, ...]  # by ROUNDINGS


FIGURES = {
    figures.TOP1: Bound("min_agreement", (0.5, 0.5, 0.5, 0.5)),
    figures.COSINE: Bound("min_cosine", (0.9, 0.98, 0.998, 0.9999)),
    figures.KL: Bound("max_kl", (0.5, 0.1, 0.05, 0.002)),
    figures.BOXES: Bound("min_agreement", (0.5, 0.8, 0.8, 0.9)),
}


def of_figure(name: str, rounding: str, asked: Floors) -> float | None:
    """For a lossy candidate: the user's limit, or that of its kind. None for a figure that does not decide."""
    if name not in FIGURES:
        return None
    given: float | None = getattr(asked, FIGURES[name].option)
    return FIGURES[name].defaults[ROUNDINGS.index(rounding)] if given is None else given


@dataclass(frozen=True)
class Limits:
    layer: float  # one layer's outputs, input gradients and buffers
    layer_gradient: float  # one layer's parameter gradients
    flip: float  # how far from a tie a decision may differ, in standard deviations of its input
    values: tuple[float, float]  # the floor and ceiling, end to end, of outputs, loss and buffers
    gradients: tuple[float, float]

    @property
    def parts(self) -> tuple[float, float]:
        """The worst of many small parts is further off than the whole."""
        return MARGIN * self.values[0], min(MARGIN * self.values[1], 0.5)

    def bounds(self, kind: str) -> tuple[float, float]:
        return self.gradients if kind == "gradients" else self.values

    def bounded(self, kind: str, limit: float) -> float:
        floor, ceiling = self.bounds(kind)
        return min(max(limit, floor), ceiling)


_ELEVEN_BITS = Limits(4e-3, 2e-2, 0.25, (5e-3, 5e-2), (2e-2, 2e-1))
BY_PRECISION = {
    "fp32": Limits(2e-5, 3e-4, 1e-3, (1e-5, 1e-3), (1e-4, 2e-2)),
    "tf32": _ELEVEN_BITS,
    "fp16": _ELEVEN_BITS,
    "bf16": Limits(3e-2, 1e-1, 2.0, (3e-2, 2e-1), (1e-1, 7e-1)),
}
BY_PRECISION |= {f"stored-{name}": BY_PRECISION[name] for name in ("bf16", "fp16")}
