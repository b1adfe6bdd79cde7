"""A subject as the standard. It needs a runtime in float64; the rest is what more it can show."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from zoo.models.matching import pair_names
from zoo.validate.core.decisions import Decision
from zoo.validate.core.metrics import module_of
from zoo.validate.core.origins import Survey
from zoo.validate.core.report import LayerResult
from zoo.validate.core.runtime import Observation, Runtime, Setup, Tensors
from zoo.validate.core.ties import Ties


class Following(NamedTuple):
    """How the candidate ran, for the reference to do likewise."""

    decisions: Sequence[list[Decision]] = ()  # for each replica
    flip: float = 0.0  # how far from a tie one is followed
    replicas: int = 1
    ties: Ties | None = None
    channels_last: bool = False
    inner: Tensors = {}  # noqa: RUF012
    arithmetic: str = "fp32"


@dataclass(frozen=True)
class Layers:
    results: list[LayerResult] = field(default_factory=list)
    decided: list[Decision] = field(default_factory=list)  # by twins, where the candidate showed no decision
    unjudged: list[str] = field(default_factory=list)


class Search(NamedTuple):
    tolerance: float  # within which two values are the same
    rounding: float  # that honest arithmetic may reach
    is_backward: bool
    within: str = ""  # the module that is known to be wrong
    is_a_layer: bool = False


class WrongOperator(NamedTuple):
    name: str
    source: str  # file:line
    code: str  # of that line
    scope: str  # its module, by the reference's name if it has one
    own_scope: str
    weights: list[str]  # the candidate's that lead to it, the nearest first


class Reference:
    """`exact` runs in float64, and `original` in float32 on the CPU. `weights` are what they are handed."""

    is_library_code = False  # Some of a library's architectures can't generate at all, which is no fault.
    why_not_exact: str | None = None

    def __init__(self, exact: Runtime, original: Runtime, weights: Tensors) -> None:
        self.exact, self.original, self.weights = exact, original, weights
        self.saved: Collection[str] = weights  # those that a file would hold
        self.aliases: Mapping[str, str] = {name: name for name in weights}  # Tied tensors have several names.
        self.packed: Tensors = {}  # weights that it holds quantized, and is not handed
        self.float_types = {str(held.dtype).removeprefix("torch.") for held in weights.values()}
        self.extra_state: Mapping[str, object] = {}
        self.layers: Mapping[str, set[int]] = {}  # each with the ids of its parameters
        self.blocks: list[str] = []  # the modules between the layers and the whole

    def counterparts(self, names: Iterable[str]) -> dict[str, str]:
        """Its own name for each of a candidate's tensors, where the two are equal but for wrappers."""
        return {own: self.aliases[name] for name, own in pair_names(names, self.aliases).items()}

    def owner_of(self, weight: str) -> str:
        """The layer or node that uses it."""
        return module_of(weight)

    def replay(self, setup: Setup, following: Following) -> Observation:
        return self.exact.run(setup)

    def baseline(self, setup: Setup, following: Following, like: Runtime) -> Observation | None:
        """Its own code on the CPU in the candidate's arithmetic, which shows what that alone costs."""
        return self.original.run(setup) if like.arithmetic == "fp32" else None

    def in_order(self, setup: Setup, following: Following) -> Observation | None:
        """With its long products summed in one float32 accumulator. None if it has none."""
        return None

    def disturbed(self, setup: Setup, following: Following) -> Iterable[Observation]:
        """A few runs, each with every operand moved by one of float32's roundings."""
        return ()

    def rounding_of_sums(self, setup: Setup, following: Following, names: Iterable[str]) -> Tensors:
        """What float32 may lose in each element of these parameters' gradients."""
        return {}

    def beside(self, setup: Setup, candidate: Runtime, algorithms: str) -> Observation:
        """Its own plain run on the candidate's device."""
        return self.original.run(setup)

    def judge_calls(self, calls: list[Any], setup: Setup, arithmetic: str, with_buffers: bool = True) -> Layers:
        """Each call that a candidate's watched run kept, against its own layer of that name."""
        return Layers()

    def on_faint_inputs(self, calls: list[Any], setup: Setup, port: Runtime, its_setup: Setup) -> dict[str, float]:
        """The errors of a port's layers that have an epsilon, on inputs that are about as small."""
        return {}

    def first_wrong_operator(
        self, candidate: Runtime, its_setup: Setup, setup: Setup, following: Following, search: Search
    ) -> WrongOperator | None:
        return None

    def first_failing_block(
        self, candidate: Runtime, its_setup: Setup, setup: Setup, limit: float, is_backward: bool
    ) -> str | None:
        """For an executor that shows no layers, and can run a part of the model by itself."""
        return None

    def survey(self, setup: Setup) -> Survey:
        return Survey(used=set(self.weights))

    def influence(self, setup: Setup, names: Collection[str], outputs: Collection[str]) -> Tensors:
        """For those of these weights that the outputs depend on: whether this batch reaches each element."""
        return {name: self.weights[name].new_ones(self.weights[name].shape).bool() for name in names}
