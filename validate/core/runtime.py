"""A runtime runs a subject on a batch, and returns an observation. Devices, executors and files are all runtimes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from zoo.errors import BadInput, InternalError
from zoo.models.batch import Batch
from zoo.tasks.decoding import Decoder, Generated, NoCache
from zoo.validate.core.decisions import Decision, Sample
from zoo.validate.core.findings import Gap
from zoo.validate.core.objective import Objective
from zoo.validate.core.optimizers import OptimizerSpec, OptimizerState
from zoo.validate.core.report import LayerResult
from zoo.validate.core.weight_map import WeightMap

Tensors = dict[str, torch.Tensor]
HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}  # the coarser first
Work = Callable[[Decoder], Generated]
Steps = list[list[Decision]]


@dataclass(frozen=True)
class Setup:
    """All that a run depends on. Runtimes keep no weights, so a run can be repeated, or continued from any state."""

    batch: Batch
    weights: Tensors  # under the reference's names
    objective: Objective | None = None  # without one, it is inference
    optimizer: OptimizerSpec | None = None
    optimizer_state: OptimizerState = field(default_factory=dict)
    steps_done: int = 0
    freeze_norm: bool = False
    seed: int = 0
    earlier: Batch | None = None  # for a call or a step that comes first, on the same object
    marks_dropout: bool = False  # It runs in training mode, and each dropout scales its values by its rate.

    @property
    def stage(self) -> str:
        return "training" if self.objective else "inference"

    def shards(self, count: int) -> list["Setup"]:
        if self.batch.size % count or not self.batch.size:
            raise BadInput(
                f"a batch of {self.batch.size} can't be shared evenly by {count} replicas: set --batch-size."
            )
        return [replace(self, batch=piece) for piece in self.batch.pieces(self.batch.size // count)]


@dataclass(frozen=True)
class Observation:
    """On the CPU."""

    outputs: Tensors
    others: Tensors = field(default_factory=dict)  # outputs that are numbers, text or objects, as tensors
    opaque: list[str] = field(default_factory=list)  # outputs that show no values
    loss: Tensors = field(default_factory=dict)
    gradients: Tensors = field(default_factory=dict)  # of parameters, and of inputs as "input:NAME"
    buffers: Tensors = field(default_factory=dict)
    updated: Tensors = field(default_factory=dict)  # the parameters after the step
    optimizer_state: OptimizerState = field(default_factory=dict)
    decisions: list[list[Decision]] = field(default_factory=list)  # for each replica
    flips: dict[str, float] = field(default_factory=dict)  # of a run that replayed decisions
    open_ties: list[str] = field(default_factory=list)
    unequal_replicas: list[str] = field(default_factory=list)
    kept: torch.Tensor | None = None  # the positions that a torch encoder inside the model was told are no padding
    changed_inputs: list[str] = field(default_factory=list)
    draws: list[tuple[str, float | None]] = field(default_factory=list)  # with marks: each random operator and its rate
    samples: dict[str, Sample] = field(default_factory=dict)  # of a watched run: of each module's output
    inner: Tensors = field(default_factory=dict)  # values inside a graph, from which the reference goes on

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        yield from (self.outputs | self.loss).items()
        for kind, tensors in (("gradient of", self.gradients), ("buffer", self.buffers), ("updated", self.updated)):
            yield from ((f"{kind} {name}", tensor) for name, tensor in tensors.items())
        for name, state in self.optimizer_state.items():
            yield from ((f"{key} of {name}", tensor) for key, tensor in state.items())


class Nodes(NamedTuple):
    """What running a graph a node at a time shows, beside each node's error."""

    arithmetics: Mapping[str, str]  # by node
    plain: Observation  # of the whole graph, with no inner value shown
    is_sensitive: bool  # It amplifies rounding, at places that depend on the batch.


@dataclass(frozen=True)
class Watch:
    """A second run, with hooks. The reference judges the calls, and takes them out of the list, as they are large."""

    observation: Observation
    calls: list[Any] = field(default_factory=list)
    judged: list[LayerResult] | None = None  # in place of calls, from the machine that made a saved run
    channels_last: bool = False  # a layer was seen working in that layout
    nodes: Nodes | None = None  # of a graph, whose nodes are then what is `judged`


class Probed(NamedTuple):
    probe: str
    label: str
    batch: Batch
    earlier: Batch | None
    run: Observation


class Profile(NamedTuple):
    seconds: dict[str, float]  # by kernel, not counting the kernels that it calls
    events: list[dict[str, Any]]  # of a Chrome trace


class Refused(BadInput):
    """The subject says that it does not take inputs of this size or kind."""


class RunFailed(BadInput):
    """The model raised an exception. It carries what was seen until then."""

    def __init__(self, how: str, calls: list[Any] | None = None, scope: str = "") -> None:
        super().__init__(how)
        self.how, self.calls, self.scope = how, calls or [], scope
        self.runs_without_zoo: Callable[[], bool] | None = None

    def unless_it_is_zoos(self) -> "RunFailed":
        """To ask before the model is blamed. It costs a copy of the model and a run."""
        asking, self.runs_without_zoo = self.runs_without_zoo, None
        if asking and asking():
            raise InternalError(
                f"the model runs by itself, but not as zoo runs it: it {self.how}\n"
                "This is a fault in zoo. Set ZOO_DEBUG=1 for the traceback."
            ) from self
        return self

    def __str__(self) -> str:
        return f"the model {self.how}"


class Runtime(ABC):
    """A new one needs `run`. The rest says what more it can show."""

    executor = "eager"
    device = torch.device("cpu")
    precision = "fp32"  # as it was asked for
    replicas = 1
    channels_last = False
    can_repeat = True
    repeats_when_nudged = False  # even if it can't otherwise
    takes_probes = takes_other_shapes = takes_any_batch_size = True
    sees_layouts = shows_dropout = False
    has_one_mode = False  # It does not switch between training and inference.
    attention: str | None = None  # the implementation, where a library has several
    could_run_any_stage = False  # A stage that it lacks was only left out.
    longest_text: int | None = None  # in tokens, where it says that it is the model only up to there
    is_baseline = False  # It is plain torch on the CPU, so on the reference's code it shows what rounding costs.
    stored_type: torch.dtype | None = None  # of the weights, if it computes in a narrow type without autocast
    is_float_copy = False  # It stands for a candidate that was also run in its own arithmetic.
    why_no_layers: str | None = "this runtime shows no layers"
    judges_its_nodes = False  # against its own graph, whatever the reference is
    is_as_stored = False  # It is the model itself in the narrow type of its files, so nothing was lost.
    why_no_generation: str | None = "this runtime is given only the one batch"

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.gaps: list[Gap] = []

    @abstractmethod
    def run(self, setup: Setup) -> Observation:
        """As a user would run it: in its own types, and with nothing watching."""

    def outputs(self, setup: Setup) -> Tensors:
        """Of any run on this batch, for their names and shapes."""
        return self.run(setup).outputs

    def watch(self, setup: Setup, layers: Collection[str] = ()) -> Watch | None:
        """With its decisions, and the calls of these layers. It comes before `run`."""
        return None

    @property
    def arithmetic(self) -> str:
        """The coarsest that it uses: a key of the limits, or int8."""
        return self.precision

    @property
    def device_name(self) -> str:
        return str(self.device)

    def float_copy(self) -> "Runtime | None":
        """Where it rounds its activations: the same code or graph, without that."""
        return None

    def eagerly(self) -> "Runtime | None":
        """Where an executor hides the layers: the same code without it."""
        return None

    def without_library_kernels(self) -> Iterator[tuple[str, "Runtime"]]:
        """On a GPU: kernels that may lose more than their type does, each with this runtime without them."""
        return iter(())

    @property
    def weight_map(self) -> WeightMap:
        return WeightMap()

    def adopt(self, weight_map: WeightMap) -> None:
        """For a subject that has its own names: from here on it takes and gives tensors under the reference's."""
        raise NotImplementedError

    def lacks(self, layers: Collection[str]) -> list[str]:
        """Those of the reference's that it has no counterpart of."""
        return []

    def takes(self, batch: Batch) -> bool:
        """False if it is known to have no use for an input, or to need other sizes."""
        return True

    def why_not(self, stage: str) -> str | None:
        """Why a stage can't be run, if it can't."""
        return "this runtime has no backward pass" if stage == "training" else None

    def size_bounds(self, setup: Setup) -> set[tuple[int, int]]:
        """Each size that its code compares with a number, and that number."""
        return set()

    def order_of_use(self, setup: Setup) -> list[str]:
        """Its own names of the tensors that a run uses."""
        return []

    def saved_probes(self, name: str, setup: Setup) -> list[tuple[str, Setup]]:
        """For one that can't run again: the variations that it has run."""
        return []

    def nudged(self, setup: Setup, tensors: Tensors) -> Observation:
        """A run with other values for some of its tensors, which go by its own names."""
        weights = self.weight_map.to_reference(self.weight_map.to_candidate(setup.weights) | tensors)
        return self.run(replace(setup, weights=weights))

    def generate(self, setup: Setup, source: Batch | None, work: Work, decided: Steps | None = None) -> Generated:
        """Lends a decoder with an empty cache to `work`. `source` is for the encoder, if there is one.

        A runtime that can see its routers adds each call's choices to `decided`.
        """
        raise NoCache("the candidate has no cache. `zoo convert --kv-cache` writes a graph with one")

    def probe(self, setup: Setup, inputs: Mapping[str, torch.Tensor]) -> Tensors:
        """What each of these layers returns for an input of its own."""
        return {}

    def first_differing_layer(self, reference: "Runtime", setup: Setup, limit: float) -> str | None:
        """Where no layer shows a fault, it may still find the place at which its results leave the reference's."""
        return None

    def repeating(self, setup: Setup) -> AbstractContextManager[Callable[[], object]]:
        """A function that does the work once, for timing."""
        return nullcontext(lambda: self.run(setup))

    def profile(self, setup: Setup) -> Profile | None:
        """None where torch's profiler sees its work."""
        return None

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def gap(self, found: Gap) -> None:
        if found.items and found not in self.gaps:
            self.gaps.append(found)

    def close(self) -> None:  # noqa: B027
        pass


def merged(runs: list[Observation]) -> Observation:
    """The replicas' runs as one: gradients are averaged, and the first replica's buffers count."""
    first = runs[0]
    if len(runs) == 1:
        return first

    def joined(parts: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat([torch.atleast_1d(part) for part in parts])

    gradients = {}
    for name in dict.fromkeys(name for run in runs for name in run.gradients):
        parts = [run.gradients[name] for run in runs if name in run.gradients]
        gradients[name] = joined(parts) if name.startswith("input:") else torch.stack(parts).sum(0) / len(runs)
    return replace(
        first,
        outputs={name: joined([run.outputs[name] for run in runs]) for name in first.outputs},
        others={},
        opaque=[*first.opaque, *first.others],  # Each replica has its own, and nothing says how they join.
        loss={name: torch.stack([run.loss[name] for run in runs]).mean() for name in first.loss},
        gradients=gradients,
        decisions=[made for run in runs for made in run.decisions],
        flips={scope: max(run.flips.get(scope, 0.0) for run in runs) for one in runs for scope in one.flips},
        open_ties=[scope for run in runs for scope in run.open_ties],
    )


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor
