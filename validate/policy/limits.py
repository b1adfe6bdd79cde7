"""Every limit, as data. The table in docs/validation.md is made from this and from `allowances.py`."""

from typing import NamedTuple

from zoo.tasks import figures
from zoo.validate.core.report import NODES

# The column of each arithmetic. int8 is here for a candidate that has no float copy.
_COLUMNS = {"fp32": 0, "tf32": 1, "fp16": 1, "bf16": 2, "int8": 3}
Values = tuple[float, float, float, float]


class Limit(NamedTuple):
    checks: tuple[str, ...]
    least: Values
    most: Values | None = None  # to which a record, or an allowance with no bound of its own, may raise it
    recorded_as: str | None = None


class Bounds(NamedTuple):
    least: float
    most: float

    def clamped(self, limit: float) -> float:
        return min(max(limit, self.least), self.most)


def _always(value: float) -> Values:
    return value, value, value, value


_VALUES = (1e-5, 5e-3, 3e-2, 1e-5), (1e-3, 5e-2, 2e-1, 2.5e-1)
_GRADIENTS = (1e-4, 2e-2, 1e-1, 1e-1), (2e-2, 2e-1, 7e-1, 7e-1)
GENERATION = ("cached decoding", "left padding", "far positions")
OTHER_BATCHES = ("second call", "batch sizes", "other sizes", "varied inputs", "large inputs", "strided inputs")
OTHER_STEPS = ("second step", "strided step", "frozen step")
END_TO_END = ("outputs", "loss", "gradients", "buffers")  # those that a record holds
LIMITS = [
    Limit(("tensors", "tied copies", "extra state"), _always(1e-6)),
    Limit(("source", "settings", "context length", "labels", "generation config", "sentence steps"), _always(0.0)),
    Limit(("tokenizer", "chat template", "processor", "exact", "equal replicas"), _always(0.0)),
    Limit(("outputs", "expected"), *_VALUES, "outputs"),
    Limit(("loss",), *_VALUES, "loss"),
    Limit(("buffers",), *_VALUES, "buffers"),
    Limit((*GENERATION, *OTHER_BATCHES, "dropout"), *_VALUES),
    Limit(("watched run",), (2e-5, 1e-2, 6e-2, 6e-2), (2e-3, 1e-1, 4e-1, 4e-1)),  # Either run may be off.
    Limit(("outputs by part",), (1e-4, 5e-2, 3e-1, 1e-4), (1e-2, 5e-1, 5e-1, 5e-1)),  # the worst of many
    Limit(("gradients", "unwatched gradients"), *_GRADIENTS, "gradients"),
    Limit(OTHER_STEPS, *_GRADIENTS),
    Limit(("inner values",), (1e-5, 5e-3, 3e-2, 3e-2), (1e-3, 5e-2, 2e-1, 2.5e-1)),
    Limit(("layers", *NODES.values()), (2e-5, 4e-3, 3e-2, 3e-2)),
    Limit(("layer gradients",), (3e-4, 2e-2, 1e-1, 1e-1)),
    Limit(("decisions",), (1e-3, 0.25, 2.0, 2.0)),  # in standard deviations of their input
    Limit(("update", "optimizer state"), _always(1e-4)),
    Limit(("stable loss",), _always(100.0)),  # times the first step's
]


def row_of(check: str) -> Limit:
    return next(row for row in LIMITS if check in row.checks)


def of(check: str, arithmetic: str = "fp32") -> Bounds:
    row, column = row_of(check), _COLUMNS[arithmetic.removeprefix("stored-")]
    return Bounds(row.least[column], (row.most or row.least)[column])


class Floor(NamedTuple):
    """For a candidate that is lossy on purpose. That of KL is a ceiling."""

    option: str  # that moves it
    defaults: Values  # by ROUNDINGS

    def of(self, rounding: str) -> float:
        return self.defaults[ROUNDINGS.index(rounding)]


ROUNDINGS = ("int4", "int8", "bfloat16", "float16")  # int4 stands for anything below 7 bits
SNR = "signal to noise"
FLOORS = {
    SNR: Floor("min_snr", (20.0, 20.0, 25.0, 40.0)),
    figures.TOP1: Floor("min_agreement", (0.5, 0.9, 0.95, 0.99)),
    figures.RANKING: Floor("min_agreement", (0.8, 0.9, 0.95, 0.99)),
    figures.COSINE: Floor("min_cosine", (0.9, 0.98, 0.998, 0.9999)),
    figures.OWN_COSINE: Floor("min_cosine", (0.9, 0.9, 0.9, 0.9)),
    figures.KL: Floor("max_kl", (0.5, 0.1, 0.05, 0.002)),
    figures.BOXES: Floor("min_agreement", (0.5, 0.8, 0.8, 0.9)),
}
