"""All that one validation is about, and what follows from it for every stage."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import nn

from zoo.checkpoints.checkpoint import listing
from zoo.models import qint8
from zoo.models.batch import Batch
from zoo.options import ONNX_EXECUTOR, ValidateOptions
from zoo.tasks.base import Samples, Task
from zoo.validate import fidelity
from zoo.validate.ledger import Item, items
from zoo.validate.objective import Objective
from zoo.validate.optimizers import OptimizerSpec
from zoo.validate.outputs import Selection
from zoo.validate.policy import limits
from zoo.validate.policy.records import Record
from zoo.validate.runtimes.base import RunFailed, Runtime, Setup, Tensors
from zoo.validate.runtimes.borrowing import float_types_of, widened
from zoo.validate.runtimes.eager import EagerRuntime
from zoo.validate.subject import Meaning, Subject
from zoo.validate.weights.comparison import Comparison, compare, weights_of
from zoo.validate.weights.held import decoded, extra_state_of

_MUCH_FURTHER_DB = 12
_CLOSEST_DB = 120  # float32 itself


@dataclass(frozen=True)
class Case:
    task: Task  # of the reference
    weights: Tensors  # the reference's own
    candidate: Subject
    batch: Batch
    options: ValidateOptions
    seed: int = 0
    record: Record = field(default_factory=Record)
    samples: Samples | None = None  # to measure a loss of quality on, if there are more than the batch
    counts_masked: bool = False
    is_second: bool = False  # Checks that bring their own batches have been done.

    @property
    def module(self) -> nn.Module:
        return self.task.module

    @cached_property
    def selection(self) -> Selection:
        return Selection(self.task, tuple(self.options.output), self.candidate.runtime.executor != ONNX_EXECUTOR)

    @property
    def handed_over(self) -> tuple[Item, ...]:
        compares = self.candidate.held is not None
        return (
            *items("weights", weights_of(self.module, self.weights) if compares else ()),
            *items("extra state", extra_state_of(self.module) if compares else ()),
            *items("inputs", self.batch.unread),
        )

    def why_not(self, stage: str) -> str | None:
        """Why no reference can say what a stage should give."""
        runtime = self.candidate.runtime
        if why := runtime.why_not(stage) or self.meaning.why_unknown:
            return why
        if self.candidate.held is not None and qint8.packed_weights(self.module):
            return "the model itself is quantized, so it has no float64 form"
        if runtime.arithmetic == "int8" and not self.float_copy:
            return "its integer operators have no float form here, so only the floors judge what it computes"
        return "its weights are decoded only nearly" if stage == "training" and self.meaning.slack else None

    def setup(self, stage: str) -> Setup:
        """The candidate's."""
        options = self.options
        setup = Setup(self.batch, self.candidate.start, freeze_norm=options.freeze_norm, seed=self.seed)
        if stage == "inference":
            return setup
        # The rate that makes one update easy to see would throw a trajectory off.
        optimizer = OptimizerSpec.parse(options.optimizer, sgd_rate=0.1 if options.steps == 1 else 0.01)
        objective = Objective(options.loss, self.seed, counts_masked=self.counts_masked, left_out=self._not_in_the_loss)
        return replace(
            setup, objective=objective, optimizer=None if self.candidate.runtime.why_no_update else optimizer
        )

    @cached_property
    def float_copy(self) -> Runtime | None:
        return self.candidate.runtime.float_copy()

    @cached_property
    def rounding(self) -> str | None:
        return rounding_of(self.candidate, self.module)

    @cached_property
    def comparison(self) -> Comparison | None:
        if self.candidate.held is None:
            return None
        packed = {name: decoded(name, held).values for name, held in qint8.packed_weights(self.module).items()}
        setup = Setup(self.batch, {name: widened(held) for name, held in self.weights.items()} | packed, seed=self.seed)
        return compare(self.candidate.held, self.module, setup, self._matters)

    @cached_property
    def meaning(self) -> Meaning:
        found = self.comparison
        if self.candidate.meaning or not found:
            return self.candidate.meaning or Meaning()
        moved = found.rearranged or found.approximate or not self.candidate.same_layers
        return Meaning(
            found.decoded,
            self._slack(found.decoded) if found.approximate and not found.unknown else 0.0,
            "the candidate's weights are not in the same layers as the reference's" if moved else None,
            f"nothing in the model says what {listing(found.unknown)} should be" if found.unknown else None,
        )

    @cached_property
    def meant_weights(self) -> Tensors:
        """What the reference runs on: its own weights, but where the candidate's are rounded, those."""
        return self.weights | self.meaning.decoded if self.meaning.decoded else self.weights

    @cached_property
    def original(self) -> Runtime:
        return EagerRuntime(self.module, dtype=torch.float32)

    def on(self, batch: Batch) -> "Case":
        """Another batch for a candidate that has been judged: only its outputs there are left to check."""
        return replace(
            self,
            batch=batch,
            candidate=replace(self.candidate, held=None, config=None, texts=None, gguf=None, copies=()),
            is_second=True,
        )

    def narrowed(self, output: str, record: Record) -> "Case":
        """For one output on other batches, with all that is known already."""
        narrow = copy.copy(self)
        vars(narrow).update(record=record, selection=replace(self.selection, chosen=(output,)))
        return narrow

    def close(self) -> None:
        for runtime in filter(None, (self.candidate.runtime, vars(self).get("float_copy"))):
            runtime.close()

    def _outputs(self, runtime: Runtime, weights: Tensors) -> Tensors:
        return runtime.run(Setup(self.batch, weights, seed=self.seed)).outputs

    @cached_property
    def _original_outputs(self) -> Tensors:
        return self._outputs(self.original, self.weights)

    @cached_property
    def _not_in_the_loss(self) -> frozenset[str]:
        """Both sides must have the same loss, so outputs that are not judged stay out of it."""
        candidate = self.candidate
        if not (self.options.output or (candidate.is_port and self.task.name)):
            return frozenset()
        try:
            outputs = candidate.runtime.outputs(self.setup("inference"))
        except RunFailed:
            return frozenset()  # Its trial reports that.
        paired = self.selection.paired(outputs, self._original_outputs, self.batch)
        left_out = paired.left_out.keys() - (() if paired.exact.keys() & self._original_outputs else paired.own_names)
        return frozenset({*left_out, *(paired.own_names.get(name, name) for name in left_out)})

    @cached_property
    def _candidate_db(self) -> float:
        try:
            return min(self._decibels(self.float_copy or self.candidate.runtime, self.candidate.start), _CLOSEST_DB)
        except RunFailed:
            return -math.inf  # Its trial reports that.

    def _decibels(self, runtime: Runtime, weights: Tensors) -> float:
        return self._between(self._outputs(runtime, weights), self._original_outputs)

    def _between(self, found: Tensors, exact: Tensors) -> float:
        """Over every output that both have, since any of them is judged."""
        shared = self.selection.paired(found, exact, self.batch)
        every = Selection(Task(self.task.model))
        return fidelity.measure(every, lambda _: shared.found, lambda _: shared.exact, [self.batch], False).snr_db

    def _matters(self, changed: Mapping[str, torch.Tensor]) -> bool:
        return self._decibels(self.original, {**self.weights, **changed}) < self._candidate_db - _MUCH_FURTHER_DB

    def _slack(self, rounded: Tensors) -> float:
        """A quantizer fits its corrections to the rounding of weights and of activations, so both count."""
        effect = self._decibels(self.original, self.weights | rounded)
        if self.float_copy and self.candidate.runtime.arithmetic == "int8":
            rounded_run, float_run = (
                self.selection.paired(self._outputs(one, self.candidate.start), self._original_outputs, self.batch)
                for one in (self.candidate.runtime, self.float_copy)
            )
            if float_run.found.keys() == float_run.exact.keys():
                effect = min(effect, self._between(rounded_run.found, float_run.found))
        times, (floor, ceiling) = limits.SLACK
        return min(max(times * 10 ** (-max(effect, 0) / 20), floor), ceiling)


def rounding_of(candidate: Subject, module: nn.Module) -> str | None:
    """One of `limits.ROUNDINGS`, if the candidate holds or computes with fewer bits than the model does."""
    own = {str(kind).removeprefix("torch.") for kind in float_types_of(module)}
    if candidate.runtime.why_no_update:
        return None  # It is the model as it is stored.
    narrower = [
        weight.encoding for weight in candidate.held or () if weight.is_lossy and weight.encoding.name not in own
    ]
    if any(encoding.quantized and encoding.bits < 7 for encoding in narrower):
        return "int4"
    if candidate.runtime.arithmetic == "int8" and candidate.held is not None:
        return "int8"
    if any(encoding.quantized or encoding.bits < 16 for encoding in narrower):
        return "int8"
    used = {encoding.name for encoding in narrower} | {str(candidate.runtime.stored_type).removeprefix("torch.")}
    return next((name for name in ("bfloat16", "float16") if name in used - own), None)
