"""A runtime runs a subject on a batch, and returns an observation. Devices, executors and files are all runtimes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from zoo.errors import BadInput
from zoo.models.batch import Batch
from zoo.tasks.decoding import Decoder, Generated, NoCache
from zoo.validate.objective import Objective
from zoo.validate.optimizers import OptimizerSpec, OptimizerState
from zoo.validate.profiling import Profile, profile_torch
from zoo.validate.reference.decisions import Decision
from zoo.validate.reports.report import LayerResult
from zoo.validate.runtimes.capture import Call

Tensors = dict[str, torch.Tensor]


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

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        yield from (self.outputs | self.loss).items()
        for kind, tensors in (("gradient of", self.gradients), ("buffer", self.buffers), ("updated", self.updated)):
            yield from ((f"{kind} {name}", tensor) for name, tensor in tensors.items())
        for name, state in self.optimizer_state.items():
            yield from ((f"{key} of {name}", tensor) for key, tensor in state.items())


@dataclass(frozen=True)
class Watch:
    """A second run, with hooks. Whoever judges the calls takes them out of the list, as they are large."""

    observation: Observation
    calls: list[Call] = field(default_factory=list)
    judged: list[LayerResult] | None = None  # in place of calls, from the machine that made a saved run
    channels_last: bool = False  # a layer was seen working in that layout


class RunFailed(BadInput):
    """The model raised an exception. It carries what was seen until then."""

    def __init__(self, how: str, calls: list[Call] | None = None, scope: str = "") -> None:
        super().__init__(how)
        self.how, self.calls, self.scope = how, calls or [], scope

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
    may_refuse_sizes = False  # It is a graph that need not take any other than the batch's.
    longest_text: int | None = None  # in tokens, where it says that it is the model only up to there
    is_yardstick = False  # It is plain torch on the CPU, so on the reference's code it shows what rounding costs.
    stored_type: torch.dtype | None = None  # of the weights, if it computes in a narrow type without autocast
    is_float_copy = False  # It stands for a candidate that was also run in its own arithmetic.
    why_no_layers: str | None = "this runtime shows no layers"
    why_no_update: str | None = None
    why_no_generation: str | None = "this runtime is given only the one batch"

    def __init__(self) -> None:
        self.notes: list[str] = []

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

    def float_copy(self) -> "Runtime | None":
        """Where it rounds its activations: the same code or graph, without that."""
        return None

    def without_library_kernels(self) -> Iterator[tuple[str, "Runtime"]]:
        """On a GPU: kernels that may lose more than their type does, each with this runtime without them."""
        return iter(())

    def takes(self, batch: Batch) -> bool:
        """False if it is known to have no use for an input, or to need other sizes."""
        return True

    def why_not(self, stage: str) -> str | None:
        """Why a stage can't be run, if it can't."""
        return "this runtime has no backward pass" if stage == "training" else None

    def generate(self, setup: Setup, source: Batch | None, work: Callable[[Decoder], Generated]) -> Generated:
        """Lends a decoder with an empty cache to `work`. `source` is for the encoder, if there is one."""
        raise NoCache("the candidate has no cache. `zoo convert --kv-cache` writes a graph with one")

    def probe(self, setup: Setup, inputs: Mapping[str, torch.Tensor]) -> Tensors:
        """What each of these layers returns for an input of its own."""
        return {}

    def first_differing_layer(self, module: nn.Module, setup: Setup, limit: float) -> str | None:
        """For a runtime that shows no layers, and may still find where its results leave the module's."""
        return None

    def repeating(self, setup: Setup) -> AbstractContextManager[Callable[[], object]]:
        """A function that does the work once, for timing."""
        return nullcontext(lambda: self.run(setup))

    def profile(self, setup: Setup) -> Profile:
        with self.repeating(setup) as work:
            return profile_torch(work, self.device)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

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
