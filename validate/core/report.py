"""A verdict as plain data. The terminal, JSON, HTML and JUnit only render it."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from zoo.redaction import Redactor
from zoo.tasks.figures import Figure, shown

PASSED, FAILED, INCONCLUSIVE = "passed", "failed", "inconclusive"
NOT_OBSERVED, NOT_APPLICABLE = GAPS = "not observed", "not applicable"
FLOAT_COPY = "float32 "  # before the names of a float copy's rows
WHOLE_MODEL = "(model)"
_OUTERMOST = "the outermost module"
NODES = {"fp32": "nodes", **{kind: f"{kind} nodes" for kind in ("tf32", "fp16", "bf16", "int8")}}  # rows, by arithmetic


@dataclass
class Check:
    stage: str  # weights, inference or training
    name: str
    status: str
    tensor: str | None = None  # the worst one
    error: float | None = None  # relative, unless there is a unit; infinite for a NaN or a missing tensor
    limit: float | None = None
    limit_source: str | None = None  # fixed, derived, recorded, floor, ceiling, or the name of an allowance
    unit: str = ""  # with "dB", "share" and "cosine", more is better, and the limit is a floor
    compared: int = 0
    failures: list[str] = field(default_factory=list)  # every tensor beyond the limit
    reason: str | None = None
    step: int | None = None
    cpu_error: float | None = None  # of a GPU run: the same run on the CPU against float64
    direct_difference: float | None = None  # of a GPU run: against that CPU run
    allowances: list[str] = field(default_factory=list)  # that it needed
    allowed: bool = False  # It passes only by --allow.

    @property
    def fails(self) -> bool:
        return self.status in (FAILED, INCONCLUSIVE)

    @property
    def key(self) -> str:
        return f"{self.stage}.{self.name}"


@dataclass(frozen=True)
class Unchecked:
    what: str
    why: str
    kind: str = NOT_OBSERVED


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
    in_order: float = 0.0  # what its long products lose in one accumulator, where that was measured
    disturbed: float = 0.0  # and what one rounding of each operand does
    parameter_disturbed: float = 0.0
    accumulated: float | None = None  # the error of its output in the whole run, with all that came before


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
    probes: list[str] = field(default_factory=list)  # those that ran
    why_on_the_cpu: str | None = None  # where --device auto chose it
    source: str | None = None  # the file:line of the first operator that is wrong
    source_line: str | None = None  # the code there
    operator: str | None = None
    attention: str | None = None  # the implementation that the candidate ran, where its library has several

    @property
    def failed_checks(self) -> list[Check]:
        return [check for check in self.checks if check.fails]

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
            return self._what_passed
        if not self.failed_checks:
            return "FAILED: nothing was compared"
        first = self.failed_checks[0]
        text = f"{first.status.upper()}: {first.stage} {first.name}" + (f" at step {first.step}" if first.step else "")
        if first.error is None or not math.isfinite(first.error):
            text += f": {first.tensor + ': ' if first.tensor else ''}{first.reason or 'not finite'}."
        else:
            value, limit = show(first.error, first.unit), show(first.limit, first.unit)
            measured = f"has {value}, {'below' if first.unit in FLOORED else 'above'} {limit}"
            text += f": {first.tensor} {measured if first.unit else f'is off by {value}, beyond the limit of {limit}'}."
            text += f" {first.reason[0].upper()}{first.reason[1:]}." if first.reason else ""
        if self.culprit:
            text += f" It starts in {_OUTERMOST if self.culprit == WHOLE_MODEL else self.culprit}."
        if self.repeatable is not None:
            text += f" A second run gives {'the same' if self.repeatable else 'other'} values."
        return text

    @property
    def _what_passed(self) -> str:
        stages = [check.stage for check in self.checks if check.compared and not check.allowed]
        seen = [words for stage, words in _STAGES.items() if stage in stages]
        text = f"passed: {_joined(seen)} {'match' if seen[1:] or 'weights' in stages else 'matches'} the model"
        compared = {f"{check.stage} {check.name}" for check in self.checks if check.compared}
        named = [(gap.kind, gap.what.partition(":")[0]) for gap in self.unchecked]
        gaps = {kind: ["some " * (what in compared) + what for of, what in named if of == kind] for kind in GAPS}
        more = {
            "Allowed to differ": [check.name for check in self.checks if check.allowed],
            "Not seen in this run": gaps[NOT_OBSERVED],
            "Nothing to see in this kind of candidate": gaps[NOT_APPLICABLE],
        }
        sentences = [f"{label}: {_joined(names)}" for label, names in more.items() if names]
        return ". ".join([text if seen else "passed: only by --allow", *sentences]) + "."

    def to_dict(self) -> dict[str, Any]:
        """For publishing, so without credentials and this machine's folders."""
        return dict(Redactor()({"passed": self.passed, "summary": self.summary, **asdict(self)}))


FLOORED = ("dB", "share", "cosine")
_STAGES = {"weights": "the weights", "inference": "inference", "training": "the training step"}


def _joined(names: list[str]) -> str:
    *first, last = dict.fromkeys(names or [""])
    return f"{', '.join(first)} and {last}" if first else last


def show(value: float | None, unit: str = "") -> str:
    if value is None:
        return ""
    if unit:
        return shown(value, unit)
    return f"{value:.1e}" if value else "0"


def with_todays_status(row: dict[str, Any]) -> dict[str, Any]:
    """A stored row may say "not run", which does not tell whether it could have been."""
    return row | {"status": NOT_OBSERVED} if row["status"] == "not run" else row
