"""What a validation is asked to do. Plain data, without torch."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from zoo.errors import BadInput

STAGES = ("inference", "training")
PRECISIONS = ("fp32", "tf32", "bf16", "fp16")
ALGORITHMS = ("reproducible", "fastest")
EXECUTORS = ("eager", "channels-last", "export", "compile", "recompute", "data-parallel", "onnxruntime")


def one_of(flag: str, value: str, allowed: Sequence[str]) -> str:
    spelled = value.strip().lower().replace("_", "-")
    if spelled not in allowed:
        raise BadInput(f"{flag} takes {', '.join(allowed[:-1])} or {allowed[-1]}, not {value!r}.")
    return spelled


def some_of(flag: str, values: str | Sequence[str], allowed: Sequence[str]) -> tuple[str, ...]:
    given = [value for value in (values.split(",") if isinstance(values, str) else values) if value.strip()]
    return tuple(dict.fromkeys(one_of(flag, value, allowed) for value in given or [""]))


def parse_devices(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip().lower() for name in text.split(",")))
    for name in names:
        if not re.fullmatch(r"auto|cpu|(gpu|cuda)(:\d{1,3})?", name):
            raise BadInput(f"--device takes auto, cpu, gpu or cuda:N, not {name!r}.")
    return names


def one_device(text: str) -> str:
    if len(names := parse_devices(text)) > 1:
        raise BadInput(f"--device takes one device here, not {text!r}. `zoo sweep` takes lists.")
    return names[0]


@dataclass
class ValidateOptions:
    device: str = "auto"
    checks: str | Sequence[str] = STAGES
    precision: str = "fp32"
    algorithms: str = "reproducible"
    executor: str = "eager"
    exact: bool = False
    optimizer: str = "sgd"
    steps: int = 1
    freeze_norm: bool = False
    record: bool = False
    tolerances: str | None = None
    save_run: str | None = None
    run: str | None = None
    expect: str | None = None
    min_snr: float | None = None
    min_agreement: float | None = None

    def __post_init__(self) -> None:
        self.device = one_device(str(self.device))
        asked = some_of("--checks", self.checks, STAGES)
        self.checks = tuple(stage for stage in STAGES if stage in asked)
        self.precision = one_of("--precision", self.precision, PRECISIONS)
        self.algorithms = one_of("--algorithms", self.algorithms, ALGORITHMS)
        self.executor = one_of("--executor", self.executor, EXECUTORS)
        if self.steps < 1:
            raise BadInput(f"--steps must be at least 1, not {self.steps}.")
        if "training" not in self.checks and (self.steps > 1 or self.optimizer != "sgd"):
            raise BadInput("--steps and --optimizer are about training, which --checks leaves out.")
        if self.expect and "inference" not in self.checks:
            raise BadInput("--expect is about inference, which --checks leaves out.")
        if self.steps > 1 and (self.save_run or self.run or self.record):
            raise BadInput("a saved run and a record each describe one step: leave --steps out.")
        if self.run and (self.save_run or self.record or self.exact):
            raise BadInput("--run judges what another machine computed: --save-run, --record and --exact belong there.")
        if self.min_snr is not None and not math.isfinite(self.min_snr):
            raise BadInput("--min-snr takes a number of decibels.")
        if self.min_agreement is not None and not 0 <= self.min_agreement <= 1:
            raise BadInput("--min-agreement takes a share from 0 to 1.")
