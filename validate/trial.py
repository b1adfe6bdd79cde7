"""One stage of one runtime, and all that checks may ask about it. Each run is made once, when it is first needed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from zoo.progress import progress
from zoo.validate import deviations, metrics
from zoo.validate.case import Case
from zoo.validate.ledger import Item, items
from zoo.validate.metrics import Errors
from zoo.validate.outputs import Paired
from zoo.validate.policy import limits
from zoo.validate.reference.decisions import Decision
from zoo.validate.reference.float64 import in_float64, yardsticks
from zoo.validate.reference.in_order import SummingInOrder
from zoo.validate.reference.probes import FAINT, faint_input_errors
from zoo.validate.reference.sums import noting_sums
from zoo.validate.reference.twins import Twins, layers_of
from zoo.validate.reports.report import WHOLE_MODEL, LayerResult
from zoo.validate.runtimes.base import Observation, RunFailed, Runtime, Setup, Tensors, Watch
from zoo.validate.runtimes.capture import Call
from zoo.validate.runtimes.eager import EagerRuntime


@dataclass(frozen=True)
class Layers:
    results: list[LayerResult] = field(default_factory=list)
    decided: list[Decision] = field(default_factory=list)  # by twins, where the candidate showed no decision
    unjudged: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Trial:
    case: Case
    runtime: Runtime
    setup: Setup  # the runtime's
    weights: Tensors  # the reference's
    is_float_copy: bool = False  # of a candidate that is also run in its own arithmetic

    @property
    def stage(self) -> str:
        return self.setup.stage

    @property
    def limits(self) -> limits.Limits:
        return limits.BY_PRECISION[self.runtime.arithmetic]

    @property
    def is_coarse(self) -> bool:
        return self.runtime.arithmetic != "fp32"

    @property
    def recorded(self) -> Mapping[str, float]:
        return self.case.record.limits if self.is_float_copy or not self.case.float_copy else {}

    @property
    def is_own_yardstick(self) -> bool:
        candidate = self.case.candidate
        return self.runtime.is_yardstick and candidate.held is None and not candidate.is_port

    @property
    def why_no_layers(self) -> str | None:
        return self.runtime.why_no_layers or self.case.meaning.why_no_layers

    @property
    def produced(self) -> tuple[Item, ...]:
        found, exact = self.run, self.reference
        outputs = [name for name, held in (found.others | exact.others | exact.outputs).items() if held.numel()]
        outputs += [*found.opaque, *exact.opaque, *self.paired(found, exact).left_out]
        return (
            *items(f"{self.stage} outputs", outputs),
            *items("training gradients", self.reference.gradients),
            *items("layers", () if self.why_no_layers else self.layers_with_weights),
        )

    @property
    def layers_with_weights(self) -> list[str]:
        """Apart from those that only hold what a layer that was judged has too."""
        module, judged = self.case.module, {layer.name for layer in self.layers.results}
        held = {
            name or WHOLE_MODEL: set(map(id, module.get_submodule(name).parameters())) for name in layers_of(module)
        }
        seen = {weight for name in judged & held.keys() for weight in held[name]}
        return [name for name, weights in held.items() if weights and (name in judged or weights - seen)]

    @cached_property
    def reference_setup(self) -> Setup:
        return replace(self.setup, weights=self.weights)

    @cached_property
    def float64(self) -> EagerRuntime:
        return in_float64(self.case.module)

    @cached_property
    def watch(self) -> Watch | None:
        return self.runtime.watch(self.setup, () if self.runtime.why_no_layers else layers_of(self.case.module))

    @property
    def run(self) -> Observation:
        """The plain one. The watched one comes first, and shows what chance has to be taken out of it."""
        return self._run_and_update_errors[0]

    @property
    def update_errors(self) -> tuple[Errors, Errors]:
        return self._run_and_update_errors[1]

    @cached_property
    def _run_and_update_errors(self) -> tuple[Observation, tuple[Errors, Errors]]:
        """The weights after the step are as large as the model, so they go once they are judged."""
        _, options = self.layers, self.case.options
        run = self.runtime.run(self.setup)
        is_needed = options.steps > 1 or options.save_run or options.exact or self.runtime.replicas > 1
        return run if is_needed else replace(run, updated={}, optimizer_state={}), deviations.updates(run, self.setup)

    @cached_property
    def layers(self) -> Layers:
        if not self.watch or self.watch.judged is not None:
            return Layers((self.watch and self.watch.judged) or [])
        probed = {}
        if self.case.candidate.is_port and not self.runtime.stored_type:  # Its float copy shows an epsilon better.
            probed = faint_input_errors(self.float64, self.runtime, self.watch.calls, self.reference_setup, self.setup)
        judged = self.judge_calls(self.watch.calls)
        for layer in judged.results:
            error = probed.get(layer.name.replace(WHOLE_MODEL, ""), 0.0)
            if error > self.limits.layer and layer.error <= (layer.limit or 0.0):
                layer.tensor, layer.error, layer.limit = FAINT, error, self.limits.layer
        return judged

    def judge_calls(self, calls: list[Call], with_buffers: bool = True) -> Layers:
        """Each call's copies are dropped as soon as it is judged."""
        if not calls:
            return Layers()
        results = []
        with (
            self.float64.prepared(self.reference_setup, sparing=True),
            progress(f"{self.stage}: judging layers", len(calls)) as advance,
        ):
            twins = Twins(self.float64, self.stage, self.limits, self.setup.batch.kept)
            while calls:
                advance(1)
                if result := twins.judge(calls.pop(0), with_buffers):
                    results.append(result)
        return Layers(results, twins.decided, twins.unjudged)

    @cached_property
    def decisions(self) -> list[list[Decision]]:
        made = self.watch.observation.decisions if self.watch else []
        return [made[0] + self.layers.decided, *made[1:]] if made else []

    @cached_property
    def reference(self) -> Observation:
        return self.replayed(self.float64)

    def replayed(self, runtime: EagerRuntime) -> Observation:
        """In a lower precision the input of a decision has drifted, so a flip there says nothing by its distance."""
        flip = math.inf if self.is_coarse else self.limits.flip
        return runtime.replay(self.reference_setup, self.decisions, flip, self.runtime.replicas)

    @cached_property
    def watching_changes_it(self) -> bool:
        watched = self.watch.observation.outputs if self.watch else {}
        return not all(metrics.same_bits(self.run.outputs.get(name), held) for name, held in watched.items())

    @cached_property
    def kept(self) -> torch.Tensor | None:
        """The positions that count."""
        given = self.setup.batch.kept
        return self.watch.observation.kept if given is None and self.watch and self.watching_changes_it else given

    @property
    def channels_last(self) -> bool:
        return self.runtime.channels_last or bool(self.watch and self.watch.channels_last)

    @cached_property
    def yardstick(self) -> Observation | None:
        """What this arithmetic alone costs: the reference's own code on the CPU, under the candidate's decisions."""
        if self.is_own_yardstick and self.watch:
            return self.watch.observation
        for runtime in yardsticks(self.case.module, self.runtime, self.runtime.arithmetic, self.channels_last):
            try:
                return self.replayed(runtime)
            except RunFailed:
                continue
        return None

    @cached_property
    def errors(self) -> dict[str, Errors]:
        return self.errors_of(self.run, self.reference)

    @cached_property
    def yardstick_errors(self) -> dict[str, Errors]:
        return self.errors_of(self.yardstick, self.reference, self.weights) if self.yardstick else {}

    @cached_property
    def lost_in_long_sums(self) -> dict[str, float]:
        """By kind of tensor."""
        with sdpa_kernel(SDPBackend.MATH), SummingInOrder() as summing:
            rough = self.replayed(self.float64)
        errors = self.errors_of(rough, self.reference, self.weights) if summing.met_one else {}
        return {kind: lost for kind, found in errors.items() if math.isfinite(lost := metrics.worst(found))}

    @cached_property
    def direct_errors(self) -> dict[str, Errors]:
        return self.errors_of(self.run, self.yardstick) if self.yardstick else {}

    def paired(self, run: Observation, reference: Observation) -> Paired:
        return self.case.selection.paired(run.outputs, reference.outputs, self.setup.batch, run.others)

    def errors_of(self, run: Observation, reference: Observation, start: Tensors | None = None) -> dict[str, Errors]:
        """By kind of tensor."""
        start = self.setup.weights if start is None else start
        errors = deviations.end_to_end(run, reference, self.paired(run, reference), start, self.weights, self.kept)
        if any(self.limits.gradients[0] < errors["gradients"].get(name, 0) < math.inf for name in self._sums):
            errors["gradients"] = deviations.gradients(
                run.gradients, reference.gradients, self.weights, self._allowances
            )
        return errors

    @cached_property
    def _sums(self) -> list[str]:
        parameters = dict(self.case.module.named_parameters())
        return [
            name for name in self.reference.gradients if name in parameters and parameters[name].squeeze().ndim <= 1
        ]

    @cached_property
    def _allowances(self) -> Tensors:
        with noting_sums(self.case.module, self._sums, self.channels_last) as found:
            self.replayed(self.float64)
        return found
