"""A graph's nodes, each on the runtime's own operands, and the values inside its optimized run."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from zoo.validate.core import metrics
from zoo.validate.core.findings import Evidence, Finding, Gap
from zoo.validate.core.metrics import Errors
from zoo.validate.core.report import NODES
from zoo.validate.core.runtime import Observation
from zoo.validate.measure.trial import Trial

_INNER = "inner values"
_HINTS = {"int8": "on x86 without VNNI, 8-bit weights can overflow: quantize them with a reduced range"}


def check(trial: Trial) -> Iterator[Finding]:
    """Each kind of arithmetic has a row, since a float16 graph has float32 nodes too."""
    kinds = trial.nodes.arithmetics if trial.nodes else {}
    for kind, name in NODES.items():
        nodes = {f"{one.name}: {one.tensor}": one for one in trial.layers.results if kinds.get(one.name) == kind}
        if errors := {key: one.error for key, one in nodes.items()}:
            evidence = {
                Evidence.IN_ORDER: {key: one.in_order for key, one in nodes.items()},
                Evidence.DISTURBED: {key: one.disturbed for key, one in nodes.items()},
            }
            hint = _HINTS.get(kind) if trial.runtime.device_name == "cpu" else None
            yield replace(trial.measured(name, errors, evidence=evidence, hint=hint), arithmetic=kind)


def inner_values(trial: Trial) -> Iterator[Finding]:
    """The reference goes on from them, so each has to be right. And showing them must not hide a fault."""
    if not (trial.run.inner and (nodes := trial.nodes)):
        return
    errors = _errors(trial.run, trial.reference)
    if trial.case.reference is not trial.case.candidate.reference:  # Another graph may use a name for something else.
        errors = {
            name: error
            for name, error in errors.items()
            if trial.run.inner[name].shape == trial.reference.inner[name].shape
        }
    if errors:
        baseline = {Evidence.BASELINE: lambda: _errors(trial.baseline, trial.reference) if trial.baseline else {}}
        yield trial.measured(_INNER, errors, evidence=baseline)

    def from_the_run(other: Observation) -> Errors:
        return {name: metrics.error_beside_masks(other.outputs.get(name), held) for name, held in _compared(trial)}

    def honest() -> Errors:
        own = trial.case.candidate.standard
        setup, alone = replace(trial.setup, weights=own.weights), trial.following._replace(inner={})
        run = own.baseline(setup, alone, trial.runtime)
        return {name: min(error, 1.0) for name, error in from_the_run(run).items()} if run else {}

    errors = from_the_run(nodes.plain)
    tipped = [
        name for name, error in errors.items() if error == math.inf and metrics.is_finite(nodes.plain.outputs[name])
    ]
    yield Gap.of("outputs of the plain run", tipped, "a decision tips the other way unless its values are shown")
    if errors := {name: error for name, error in errors.items() if name not in tipped}:
        hint = "the graph computes something else when no inner value is an output"
        yield trial.measured("watched run", errors, evidence={Evidence.AMPLIFIED: honest}, hint=hint)


def _compared(trial: Trial) -> Iterator[tuple[str, torch.Tensor]]:
    """Without what is NaN in both runs, which the row of the outputs reports."""
    return ((name, held) for name, held in trial.run.outputs.items() if not held.isnan().any())


def _errors(run: Observation, reference: Observation) -> Errors:
    def error(found: torch.Tensor, exact: torch.Tensor) -> float:
        is_coded = not exact.is_floating_point() and exact.element_size() < 4
        return metrics.error_beside_masks(found, exact.double() if is_coded else exact)

    return {name: error(run.inner[name], held) for name, held in reference.inner.items() if name in run.inner}
