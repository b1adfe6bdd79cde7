"""A verdict as plain data. The terminal, JSON, HTML and JUnit only render it."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from zoo.redaction import Redactor
from zoo.tasks.figures import Figure, shown

PASSED, FAILED, NOT_RUN = "passed", "failed", "not run"
WHOLE_MODEL = "(model)"


@dataclass
class Check:
    stage: str  # weights, inference or training
    name: str
    status: str
    tensor: str | None = None  # the worst one
    error: float | None = None  # relative, unless there is a unit; infinite for a NaN or a missing tensor
    limit: float | None = None
    limit_source: str | None = None  # fixed, derived, recorded or floor
    unit: str = ""  # with "dB", "share" and "cosine", more is better, and the limit is a floor
    compared: int = 0
    failures: list[str] = field(default_factory=list)  # every tensor beyond the limit
    reason: str | None = None
    step: int | None = None
    cpu_error: float | None = None  # of a GPU run: the same run on the CPU against float64
    direct_difference: float | None = None  # of a GPU run: against that CPU run

    @classmethod
    def of(
        cls,
        stage: str,
        name: str,
        errors: Mapping[str, float],
        limit: float | Mapping[str, float],
        source: str = "fixed",
    ) -> "Check":
        """Where each tensor has a limit of its own, the worst is the one that takes the largest share of it."""
        if not errors:
            return cls.not_run(stage, name, "there is nothing of this kind to compare")
        limits = limit if isinstance(limit, Mapping) else dict.fromkeys(errors, limit)
        worst = max(errors, key=lambda tensor: errors[tensor] / (limits[tensor] or 1.0))
        failures = [tensor for tensor, error in errors.items() if not error <= limits[tensor]]
        check = cls(stage, name, FAILED if failures else PASSED, worst, float(errors[worst]), limits[worst], source)
        check.compared, check.failures, check.reason = len(errors), failures, getattr(errors[worst], "reason", None)
        return check

    @classmethod
    def at_least(cls, stage: str, name: str, tensor: str, value: float, floor: float, unit: str) -> "Check":
        return cls(stage, name, PASSED if value >= floor else FAILED, tensor, value, floor, "floor", unit, 1)

    @classmethod
    def of_figure(cls, figure: Figure, tensor: str) -> "Check":
        status, source = PASSED if figure.passed else FAILED, "floor" if figure.unit in FLOORED else "ceiling"
        return cls("inference", figure.name, status, tensor, figure.value, figure.limit, source, figure.unit, 1)

    @classmethod
    def not_run(cls, stage: str, name: str, reason: str) -> "Check":
        return cls(stage, name, NOT_RUN, reason=reason)

    @classmethod
    def failure(cls, stage: str, name: str, reason: str) -> "Check":
        return cls(stage, name, FAILED, reason=reason)

    @property
    def key(self) -> str:
        return f"{self.stage}.{self.name}"


@dataclass(frozen=True)
class Unchecked:
    what: str
    why: str


@dataclass
class LayerResult:
    """One call of a layer, against its float64 twin."""

    stage: str
    name: str
    tensor: str  # the worst of its outputs, input gradients and buffers
    error: float
    parameter: str | None = None  # the one with the worst gradient
    parameter_error: float | None = None
    flip: float | None = None  # how far from a tie it decided otherwise than its twin, if it makes decisions
    limit: float | None = None  # those of the arithmetic that it used
    parameter_limit: float | None = None


@dataclass(frozen=True)
class PositionResult:
    """The error of a language model's worst logit at one position, relative to the largest logit."""

    check: str
    position: int
    error: float
    limit: float


@dataclass
class StepResult:
    step: int
    loss: float
    reference_loss: float  # of a float64 run that follows its own trajectory
    drift: float  # the distance between the two runs' weights, as a share of the way that they have moved


@dataclass
class Report:
    model: str
    weights: str = ""
    candidate: str | None = None
    device: str = "cpu"
    precision: str = "fp32"
    executor: str = "eager"
    algorithms: str = "reproducible"
    batch: str = ""
    optimizer: str | None = None
    tolerances: str = "derived"  # or "recorded"
    tolerances_detail: str = ""  # which record was used, or why none was
    checks: list[Check] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)
    culprit: str | None = None  # the layer in which a failure starts
    repeatable: bool | None = None  # after a failure: whether a second run gave the same values
    layers: list[LayerResult] = field(default_factory=list)
    steps: list[StepResult] = field(default_factory=list)
    mapping: dict[str, str] = field(default_factory=dict)  # of a ported checkpoint: its layers to the model's
    notes: list[str] = field(default_factory=list)
    environment: dict[str, Any] = field(default_factory=dict)
    written: list[str] = field(default_factory=list)
    task: str | None = None
    quality: list[Figure] = field(default_factory=list)  # of a lossy candidate, in the task's terms
    positions: list[PositionResult] = field(default_factory=list)
    why_on_the_cpu: str | None = None  # where --device auto chose it

    @property
    def failed_checks(self) -> list[Check]:
        return [check for check in self.checks if check.status == FAILED]

    @property
    def passed(self) -> bool:
        """A run that compared none of the model's results has not passed."""
        ran = any(check.compared and check.stage != "weights" for check in self.checks)
        return ran and not self.failed_checks

    def __bool__(self) -> bool:
        return self.passed

    @property
    def summary(self) -> str:
        text = self._verdict
        return f"{text.removesuffix('.')}. It ran on the CPU: {self.why_on_the_cpu}." if self.why_on_the_cpu else text

    @property
    def _verdict(self) -> str:
        if self.passed:
            count, skipped = (sum(check.status == status for check in self.checks) for status in (PASSED, NOT_RUN))
            text = f"passed: {count} check{'s' * (count != 1)}" + (f", and {skipped} not run" if skipped else "")
            return text + (f"; {len(self.unchecked)} unchecked" if self.unchecked else "")
        if not self.failed_checks:
            return "FAILED: nothing was compared"
        first = self.failed_checks[0]
        text = f"FAILED: {first.stage} {first.name}" + (f" at step {first.step}" if first.step else "")
        if first.error is None or not math.isfinite(first.error):
            text += f": {first.tensor + ': ' if first.tensor else ''}{first.reason or 'not finite'}."
        else:
            value, limit = show(first.error, first.unit), show(first.limit, first.unit)
            measured = f"has {value}, {'below' if first.unit in FLOORED else 'above'} {limit}"
            text += f": {first.tensor} {measured if first.unit else f'is off by {value}, beyond the limit of {limit}'}."
            text += f" {first.reason[0].upper()}{first.reason[1:]}." if first.reason else ""
        if self.culprit:
            text += f" It starts in {self.culprit}."
        if self.repeatable is not None:
            text += f" A second run gives {'the same' if self.repeatable else 'other'} values."
        return text

    def to_dict(self) -> dict[str, Any]:
        """For publishing, so without credentials and this machine's folders."""
        return dict(Redactor()({"passed": self.passed, "summary": self.summary, **asdict(self)}))


FLOORED = ("dB", "share", "cosine")


def show(value: float | None, unit: str = "") -> str:
    if value is None:
        return ""
    if unit:
        return shown(value, unit)
    return f"{value:.1e}" if value else "0"
