"""What a lossy model lost, in its users' terms. Plain data, without torch."""

import math
from dataclasses import dataclass

TOP1, COSINE, KL, BOXES = "top-1 agreement", "cosine", "KL", "matched boxes"
RANKING, OWN_COSINE = "ordered pairs", "centred cosine"
MARGIN = "margin"  # the score behind TOP1: how far from a tie each prediction differs
_FORMATS = {"dB": "{:.1f}", "share": "{:.1%}", "cosine": "{:.4f}", "nats": "{:.2g}", "perplexity": "{:.4g}"}


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str
    standard_error: float | None = None
    limit: float | None = None  # a floor, or for nats a ceiling. Only the figures that decide have one.

    @property
    def passed(self) -> bool:
        return self.limit is None or (self.value <= self.limit if self.unit == "nats" else self.value >= self.limit)

    def __str__(self) -> str:
        text = f"{self.name}: {shown(self.value, self.unit)}"
        if self.standard_error is not None:
            text += f" ± {_FORMATS[self.unit if self.unit == 'share' else 'nats'].format(self.standard_error)}"
        if self.limit is not None:
            text += f" ({'ceiling' if self.unit == 'nats' else 'floor'} {shown(self.limit, self.unit)})"
        return text


def shown(value: float, unit: str) -> str:
    return _FORMATS[unit].format(value) + f" {unit}" * (unit in ("dB", "nats"))


def decibels(signal: float, noise: float) -> float:
    """Of two sums of squares."""
    if not (math.isfinite(signal) and math.isfinite(noise)) or (noise and not signal):
        return -math.inf
    return 10 * math.log10(signal / noise) if noise else math.inf
