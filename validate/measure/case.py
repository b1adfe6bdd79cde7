"""All that one validation is about, and what follows from it for every stage."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from zoo.models.batch import Batch
from zoo.options import ONNX_EXECUTOR, STAGES
from zoo.tasks.base import Samples, Task
from zoo.validate.core import metrics
from zoo.validate.core.findings import Gap
from zoo.validate.core.objective import Objective
from zoo.validate.core.optimizers import OptimizerSpec
from zoo.validate.core.outputs import Paired, Selection
from zoo.validate.core.reference import Reference
from zoo.validate.core.runtime import RunFailed, Runtime, Setup, Tensors
from zoo.validate.core.subject import Meaning, Subject
from zoo.validate.policy import limits


@dataclass(frozen=True)
class Plan:
    """What is to be observed."""

    stages: tuple[str, ...] = STAGES
    steps: int = 1
    optimizer: str = "sgd"
    freeze_norm: bool = False
    loss: Callable[..., torch.Tensor] | None = None
    outputs: tuple[str, ...] = ()  # Only these are judged.
    exact: str | None = None  # the algorithms of an eager run whose bits the candidate must have
    expected: Mapping[str, torch.Tensor] | None = None  # outputs, by the model's names or as FIRST_OUTPUT
    is_saved: bool = False
    probes: tuple[str, ...] | None = None  # Only these are run.
    rounding: str | None = None  # that the candidate is known to have, whatever its types show


@dataclass(frozen=True)
class Base:
    """What the model was fine-tuned from."""

    weights: Tensors  # those that differ
    has_to_show: bool = True


@dataclass(frozen=True)
class Case:
    task: Task
    reference: Reference
    candidate: Subject
    batch: Batch
    plan: Plan = field(default_factory=Plan)
    seed: int = 0
    samples: Samples | None = None  # to measure a loss of quality on, if there are more than the batch
    meaning: Meaning = field(default_factory=Meaning)  # known once the weights are compared
    base: Base | None = None

    @cached_property
    def selection(self) -> Selection:
        return Selection(self.task, self.plan.outputs, self.candidate.runtime.executor != ONNX_EXECUTOR)

    @cached_property
    def rounding(self) -> str | None:
        return self.plan.rounding or rounding_of(self.candidate, self.reference)

    @cached_property
    def meant_weights(self) -> Tensors:
        """What the reference runs on: its own weights, but where the candidate's are rounded, those."""
        return self.reference.weights | self.meaning.decoded if self.meaning.decoded else self.reference.weights

    def gap_in(self, stage: str) -> Gap | None:
        """Why no reference can say what a stage should give."""
        check = "step" if stage == "training" else "outputs"
        if why := self.candidate.runtime.why_not(stage):
            return Gap.of_check(stage, check, why, applies=self.candidate.runtime.could_run_any_stage)
        if self.reference.exact.why_not(stage):
            return Gap.of_check(stage, check, "the reference has no backward pass", applies=False)
        if self.candidate.stored is not None and self.reference.why_not_exact:
            return Gap.of_check(stage, check, self.reference.why_not_exact)
        if stage == "training" and self.meaning.rounding_error and self.candidate.meaning is None:
            return Gap.of_check(stage, check, "a quantizer rescaled or corrected its weights")
        if stage == "training" and self.candidate.runtime.has_one_mode and self._modes_differ:
            return Gap.of_check(stage, check, "it has one mode, and the model computes otherwise in training", False)
        return None

    @cached_property
    def _modes_differ(self) -> bool:
        setup = Setup(
            self.batch, self.reference.weights, Objective(), freeze_norm=self.plan.freeze_norm, seed=self.seed
        )
        try:
            found = self.reference.original.run(replace(setup, batch=replace(self.batch, labels=None))).outputs
        except RunFailed:
            return True
        wanted, least = self.original_outputs, limits.of("outputs").least
        return found.keys() != wanted.keys() or any(metrics.error(found[name], wanted[name]) > least for name in found)

    def setup(self, stage: str) -> Setup:
        """The candidate's."""
        plan, candidate = self.plan, self.candidate
        setup = Setup(self.batch, candidate.weights, freeze_norm=plan.freeze_norm, seed=self.seed)
        if stage == "inference":
            return setup
        objective = candidate.objective(plan.loss, self.seed, left_out=self._not_in_the_loss)
        return replace(setup, objective=objective, optimizer=None if candidate.runtime.is_as_stored else self.optimizer)

    @property
    def optimizer(self) -> OptimizerSpec:
        """The rate that makes one update easy to see would throw a trajectory off."""
        return OptimizerSpec.parse(self.plan.optimizer, sgd_rate=0.1 if self.plan.steps == 1 else 0.01)

    def on(self, batch: Batch) -> "Case":
        """Another batch for a candidate that has been judged: only its outputs there are left to check."""
        candidate = replace(self.candidate, stored=None, checks=(), made_from={})
        plan = replace(self.plan, probes=(), rounding=None)
        return replace(self, batch=batch, candidate=candidate, plan=plan, base=None)

    def paired(self, runtime: Runtime, weights: Tensors) -> Paired:
        """Its outputs in inference, with those of the original."""
        outputs = runtime.outputs(Setup(self.batch, weights, seed=self.seed))
        return self.selection.paired(outputs, self.original_outputs, self.batch)

    @cached_property
    def original_outputs(self) -> Tensors:
        return self.reference.original.outputs(Setup(self.batch, self.reference.weights, seed=self.seed))

    @cached_property
    def _not_in_the_loss(self) -> frozenset[str]:
        """Both sides must have the same loss, so outputs that are not judged stay out of it."""
        candidate = self.candidate
        if not (self.plan.outputs or (candidate.is_port and self.task.name)):
            return frozenset()
        try:
            paired = self.paired(candidate.runtime, candidate.weights)
        except RunFailed:
            return frozenset()  # Its trial reports that.
        left_out = paired.left_out.difference(() if paired.exact.keys() & self.original_outputs else paired.own_names)
        return frozenset({*left_out, *(paired.own_names.get(name, name) for name in left_out)})


def rounding_of(candidate: Subject, reference: Reference) -> str | None:
    """One of the policy's roundings, if the candidate stores or computes with fewer bits than the model does."""
    if candidate.runtime.is_as_stored:
        return None
    own, stored = reference.float_types, candidate.stored or ()
    narrower = [weight.encoding for weight in stored if weight.is_lossy and weight.encoding.name not in own]
    if any(encoding.quantized and encoding.bits < 7 for encoding in narrower):
        return "int4"
    if candidate.runtime.arithmetic == "int8" and candidate.stored is not None:
        return "int8"
    if any(encoding.quantized or encoding.bits < 16 for encoding in narrower):
        return "int8"
    used = {encoding.name for encoding in narrower} | {str(candidate.runtime.stored_type).removeprefix("torch.")}
    return next((name for name in ("bfloat16", "float16") if name in used - own), None)
