"""One stage of one runtime, and all that checks may ask about it. Each run is made once, when it is first needed."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from zoo.validate.core import metrics
from zoo.validate.core.decisions import Decision
from zoo.validate.core.findings import Evidence, Item, Measurement, Size, items
from zoo.validate.core.metrics import Errors
from zoo.validate.core.outputs import Paired
from zoo.validate.core.reference import Following, Layers
from zoo.validate.core.report import WHOLE_MODEL
from zoo.validate.core.runtime import Nodes, Observation, Runtime, Setup, Tensors, Watch
from zoo.validate.core.ties import Ties
from zoo.validate.devices.accelerators import is_gpu
from zoo.validate.measure import deviations
from zoo.validate.measure.case import Case
from zoo.validate.policy import limits
from zoo.validate.policy.allowances import TIED_OUTPUTS

_SENSITIVE_SHARE = 0.02  # of a ceiling
_BEYOND_THE_BASELINE = 10
FAINT = "output for a faint or loud input"
Distance = Callable[[Observation, Observation], Size]  # of a run from one that stands for the reference
Evidences = dict[Evidence, Size | Callable[[], Size]]


@dataclass(frozen=True)
class Trial:
    case: Case
    runtime: Runtime
    setup: Setup  # the runtime's
    weights: Tensors  # the reference's
    is_float_copy: bool = False  # of a candidate that is also run in its own arithmetic
    is_watched: bool = True

    @property
    def stage(self) -> str:
        return self.setup.stage

    @property
    def is_coarse(self) -> bool:
        return self.runtime.arithmetic != "fp32"

    def bounds(self, check: str) -> limits.Bounds:
        """For what is measured more closely only where it matters."""
        return limits.of(check, self.runtime.arithmetic)

    def measured(self, check: str, errors: Mapping[str, float], **more: Any) -> Measurement:
        has_a_copy = self.case.candidate.float_copy is not None and not self.is_float_copy
        is_closer = has_a_copy or bool(self.layers.results and not self.why_no_layers)
        arithmetic = self.runtime.arithmetic
        return Measurement(self.stage, check, errors, arithmetic=arithmetic, has_a_closer_check=is_closer, **more)

    # The candidate's runs

    @cached_property
    def watch(self) -> Watch | None:
        layers = () if self.runtime.why_no_layers or self.setup.marks_dropout else self.case.reference.layers
        return self.runtime.watch(self.setup, layers) if self.is_watched else None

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
        _, plan = self.layers, self.case.plan
        run = self.runtime.run(self.setup)
        is_needed = plan.steps > 1 or plan.is_saved or plan.exact or self.runtime.replicas > 1
        return run if is_needed else replace(run, updated={}, optimizer_state={}), deviations.updates(run, self.setup)

    @cached_property
    def watching_changes_it(self) -> bool:
        watched = self.watch.observation.outputs if self.watch else {}
        return not all(metrics.same_bits(self.run.outputs.get(name), held) for name, held in watched.items())

    @cached_property
    def kept(self) -> torch.Tensor | None:
        """The positions that count."""
        given = self.setup.batch.kept
        return self.watch.observation.kept if given is None and self.watch and self.watching_changes_it else given

    @cached_property
    def nudged(self) -> list[Observation]:
        setup = replace(self.setup, optimizer=None)
        return [self.runtime.nudged(setup, tensors) for tensors in self.case.meaning.nudges]

    # Its layers

    @property
    def why_no_layers(self) -> str | None:
        return self.runtime.why_no_layers or (
            None if self.runtime.judges_its_nodes else self.case.meaning.why_no_layers
        )

    @cached_property
    def layers(self) -> Layers:
        if not self.watch or self.watch.judged is not None:
            return Layers((self.watch and self.watch.judged) or [])
        faint = {}
        if self.case.candidate.is_port and not self.runtime.stored_type:  # Its float copy shows an epsilon better.
            faint = self.case.reference.on_faint_inputs(
                self.watch.calls, self.reference_setup, self.runtime, self.setup
            )
        judged, least = self.judge_calls(self.watch.calls), self.bounds("layers").least
        for layer in judged.results:
            if (error := faint.get(layer.name.replace(WHOLE_MODEL, ""), 0.0)) > least >= layer.error:
                layer.tensor, layer.error, layer.in_order, layer.disturbed = FAINT, error, 0.0, 0.0
        return judged

    def judge_calls(self, calls: list[Any], with_buffers: bool = True) -> Layers:
        return self.case.reference.judge_calls(calls, self.reference_setup, self.runtime.arithmetic, with_buffers)

    @property
    def nodes(self) -> Nodes | None:
        return self.watch.nodes if self.watch else None

    @property
    def layers_with_weights(self) -> list[str]:
        """Apart from those that only hold what a layer that was judged has too."""
        judged = {layer.name for layer in self.layers.results}
        owned = {name or WHOLE_MODEL: ids for name, ids in self.case.reference.layers.items()}
        seen = {weight for name in judged & owned.keys() for weight in owned[name]}
        return [name for name, weights in owned.items() if weights and (name in judged or weights - seen)]

    # The reference's runs

    @cached_property
    def reference_setup(self) -> Setup:
        return replace(self.setup, weights=self.weights)

    @cached_property
    def decisions(self) -> list[list[Decision]]:
        made = self.watch.observation.decisions if self.watch else []
        return [made[0] + self.layers.decided, *made[1:]] if made else []

    @cached_property
    def following(self) -> Following:
        """In a lower precision the input of a decision has drifted, so a flip there says nothing by its distance."""
        flip = math.inf if self.is_coarse else self.bounds("decisions").least
        channels_last = self.runtime.channels_last or bool(self.watch and self.watch.channels_last)
        channels_last |= any(held.ndim > 3 and not held.is_contiguous() for held in self.setup.batch.tensors.values())
        decided = [held for held in self.run.outputs.values() if not (held.is_floating_point() or held.is_complex())]
        margin = TIED_OUTPUTS[self.runtime.arithmetic]
        ties = Ties(decided, margin) if decided and self.runtime.replicas == 1 else None
        return Following(
            self.decisions, flip, self.runtime.replicas, ties, channels_last, self.run.inner, self.runtime.arithmetic
        )

    @cached_property
    def reference(self) -> Observation:
        return self.case.reference.replay(self.reference_setup, self.following)

    @property
    def is_its_own_baseline(self) -> bool:
        candidate = self.case.candidate
        return self.runtime.is_baseline and candidate.stored is None and not candidate.is_port

    @cached_property
    def baseline(self) -> Observation | None:
        if self.is_its_own_baseline and self.watch:
            return self.watch.observation
        return self.case.reference.baseline(self.reference_setup, self.following, self.runtime)

    @cached_property
    def in_order(self) -> Observation | None:
        return self.case.reference.in_order(self.reference_setup, self.following)

    @cached_property
    def disturbed(self) -> list[Observation]:
        """Three more runs are worth it only where the model's own code in float32 is far off too."""
        shares = (metrics.worst(errors) / self.bounds(kind).most for kind, errors in self.baseline_errors.items())
        is_worth_it = max(shares, default=0.0) > _SENSITIVE_SHARE
        return list(self.case.reference.disturbed(self.reference_setup, self.following)) if is_worth_it else []

    # The distances between them

    @cached_property
    def errors(self) -> dict[str, Errors]:
        return self.errors_of(self.run, self.reference)

    @cached_property
    def baseline_errors(self) -> dict[str, Errors]:
        return self.errors_of(self.baseline, self.reference, self.weights) if self.baseline else {}

    def paired(self, run: Observation, reference: Observation) -> Paired:
        return self.case.selection.paired(run.outputs, reference.outputs, self.setup.batch, run.others)

    def as_a_reference(self, run: Observation) -> Observation:
        return replace(run, outputs=self.paired(run, self.reference).found)

    def errors_of(self, run: Observation, reference: Observation, start: Tensors | None = None) -> dict[str, Errors]:
        """By kind of tensor."""
        start = self.setup.weights if start is None else start
        errors = deviations.end_to_end(run, reference, self.paired(run, reference), start, self.weights, self.kept)
        if any(self.bounds("gradients").least < errors["gradients"].get(name, 0) < math.inf for name in self._sums):
            errors["gradients"] = deviations.gradients(run.gradients, reference.gradients, self.weights, self._lost)
        return errors

    def evidence(self, kind: str) -> Evidences:
        """For one kind of tensor. Each output has its own. The others are computed from each other, and share it."""

        def size(errors: Errors) -> Size:
            return errors if kind == "outputs" else metrics.worst(errors)

        found = self.evidence_by(lambda run, reference: size(self.errors_of(run, reference, self.weights)[kind]))

        def baseline() -> Size:
            return size(self.baseline_errors.get(kind, {}))

        def disturbed() -> Size:
            """A disturbance may also tip a decision, so float32 itself must lose about as much somewhere."""
            most = _BEYOND_THE_BASELINE * metrics.worst(self.baseline_errors.get(kind, {}))
            runs = [self.errors_of(run, self.reference, self.weights)[kind] for run in self.disturbed]
            return {name: min(max(run.get(name, 0.0) for run in runs), most) for name in (runs or [{}])[0]}

        found[Evidence.BASELINE] = baseline() if self.is_its_own_baseline or is_gpu(self.runtime.device) else baseline
        found[Evidence.DISTURBED] = disturbed
        found[Evidence.ROUNDING] = self.case.meaning.rounding_error
        return found

    def evidence_by(self, distance: Distance) -> Evidences:
        def of_constants() -> Size:
            sizes = [distance(run, self.as_a_reference(self.run)) for run in self.nudged]
            return max(sizes, key=lambda size: metrics.worst(size) if isinstance(size, Mapping) else size, default=0.0)

        return {
            Evidence.BASELINE: lambda: distance(self.baseline, self.reference) if self.baseline else 0.0,
            Evidence.IN_ORDER: lambda: distance(self.in_order, self.reference) if self.in_order else 0.0,
            Evidence.CONSTANTS: of_constants,
            Evidence.DISTURBED: lambda: _largest(distance(run, self.reference) for run in self.disturbed),
        }

    @property
    def produced(self) -> tuple[Item, ...]:
        found, exact = self.run, self.reference
        outputs = [name for name, held in (found.others | exact.others | exact.outputs).items() if held.numel()]
        outputs += [*found.opaque, *exact.opaque, *sorted(self.paired(found, exact).left_out)]
        return (
            *items(f"{self.stage} outputs", outputs),
            *items("training gradients", exact.gradients),
            *items("layers", () if self.why_no_layers else self.layers_with_weights),
        )

    @cached_property
    def _sums(self) -> list[str]:
        return [
            name for name in self.reference.gradients if name in self.weights and self.weights[name].squeeze().ndim < 2
        ]

    @cached_property
    def _lost(self) -> Tensors:
        return self.case.reference.rounding_of_sums(self.reference_setup, self.following, self._sums)


def _largest(sizes: Iterable[Size]) -> Size:
    found = list(sizes)
    by_tensor = [size for size in found if isinstance(size, Mapping)]
    if not by_tensor:
        return max((size for size in found if not isinstance(size, Mapping)), default=0.0)
    return {name: max(size.get(name, 0.0) for size in by_tensor) for name in by_tensor[0]}
