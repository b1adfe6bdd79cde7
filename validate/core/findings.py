"""What checks find. A finding states facts, and the policy gives it its status. Plain data, without torch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from zoo.tasks.figures import Figure
from zoo.validate.core.report import Check


class Evidence(Enum):
    """What may explain an error. The policy says how much of it, and in which checks."""

    BASELINE = auto()  # the error of the reference's own code in the candidate's arithmetic
    IN_ORDER = auto()  # what long products lose in one accumulator
    DISTURBED = auto()  # how far one rounding of each operand moves the reference itself
    CONSTANTS = auto()  # how far half a step in the candidate's rounded constants moves it
    ROUNDING = auto()  # what rounding costs a model whose quantizer corrected its weights
    UNSEEN_TIES = auto()  # the run made decisions that the reference could not follow
    DRIFT = auto()  # the baseline error of the outputs, which the inputs of decisions share
    AMPLIFIED = auto()  # how far one rounding in each node moves a graph's outputs, when no inner value is followed
    # Of weights:
    COMPUTED = auto()
    COMPENSATED = auto()
    FITTED = auto()
    RESCALED = auto()
    CORRECTED = auto()
    MADE_UP_FOR = auto()
    FOLDED = auto()


Size = float | Mapping[str, float]  # one for all tensors, or one for each


class Item(NamedTuple):
    kind: str  # such as "weights" or "inference outputs"
    name: str


def items(kind: str, names: Iterable[str]) -> tuple[Item, ...]:
    return tuple(Item(kind, name) for name in names)


@dataclass(frozen=True)
class Measurement:
    stage: str
    name: str  # of the check
    errors: Mapping[str, float]  # by tensor
    covers: tuple[Item, ...] = ()
    evidence: Mapping[Evidence, Size | Callable[[], Size]] = field(default_factory=dict)  # A call may cost a run.
    arithmetic: str = "fp32"
    has_a_closer_check: bool = False  # Its layers are judged too, or a copy of it in float32.
    hint: str | None = None  # what a failure means
    on_the_cpu: tuple[float, float] | None = None  # of a GPU run: the CPU's error, and the distance between the two
    positions: Sequence[tuple[str, int, float]] = ()  # a tensor, a position in its text, and the error there
    trials: Mapping[str, Any] = field(default_factory=dict)  # of a probe: the one that each error is from


@dataclass(frozen=True)
class Loss:
    """What a candidate that is lossy on purpose has lost."""

    rounding: str
    tensor: str  # the one with the lowest ratio
    snr_db: float
    figures: Sequence[Figure] = ()
    figures_decide: bool = False  # The task's figures say enough without decibels.
    margins: Sequence[float] = ()  # for each prediction: how far from a tie the candidate chose otherwise, or 0


@dataclass(frozen=True)
class Floored:
    """One figure of a candidate that may have been rounded to 8 bits."""

    figure: Figure
    of_what: str
    hint: str
    beside: Sequence[Figure] = ()


@dataclass(frozen=True)
class FineTune:
    """The share of it that the candidate has."""

    weights: Figure | None
    layers: Mapping[str, Figure]
    predictions: Figure | None
    has_to_show: bool = True  # False for a file that zoo has just made from the fine-tune


@dataclass(frozen=True)
class Divergence:
    """A server's KL on some texts."""

    figure: Figure
    honest: float  # that of the reference in 8 bits, on the same tokens
    tokens: int
    positions: Sequence[tuple[int, float]]
    hint: str = ""
    usual: float | None = None  # of a group of texts: the server's own on short chats


@dataclass(frozen=True)
class Fault:
    """The candidate can't be loaded or run, or lacks something."""

    stage: str
    name: str
    reason: str


@dataclass(frozen=True)
class Gap:
    """Something that was not compared."""

    items: tuple[Item, ...]
    why: str
    applies: bool = True  # False where this kind of candidate never has it
    check: tuple[str, str] | None = None  # the stage and name of a whole check

    @classmethod
    def of(cls, kind: str, names: Iterable[str], why: str, applies: bool = True) -> "Gap":
        return cls(items(kind, names), why, applies)

    @classmethod
    def whole(cls, kind: str, why: str, applies: bool = True) -> "Gap":
        return cls.of(kind, [""], why, applies)

    @classmethod
    def of_check(cls, stage: str, name: str, why: str, applies: bool = True) -> "Gap":
        return cls(items(f"{stage} {name}", [""]), why, applies, (stage, name))


@dataclass(frozen=True)
class Note:
    text: str


# A Check is a row from the machine that saved a run.
Finding = Measurement | Loss | Floored | FineTune | Divergence | Fault | Gap | Note | Check
