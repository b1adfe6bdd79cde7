"""Each layer against its float64 twin."""

from collections.abc import Iterable, Iterator
from functools import partial

from zoo.validate.core import metrics
from zoo.validate.core.findings import Evidence, Finding, Gap, items
from zoo.validate.core.metrics import Errors
from zoo.validate.core.report import WHOLE_MODEL
from zoo.validate.measure.trial import Trial


def check(trial: Trial) -> Iterator[Finding]:
    if trial.runtime.judges_its_nodes:
        return
    stage, found = trial.stage, trial.layers
    unjudged = sorted({name or WHOLE_MODEL for name in found.unjudged})
    yield Gap.of("layers", unjudged, "the candidate's take other arguments, or give other results")
    held = set(metrics.modules_above(trial.setup.weights))
    lacking = (
        [] if trial.why_no_layers else trial.runtime.lacks([one for one in trial.layers_with_weights if one in held])
    )
    yield Gap.of("layers", lacking, "the candidate has their weights in other layers", applies=False)
    if lacking and not found.results:
        yield Gap.of_check(stage, "layers", "the candidate has none of the model's layers", applies=False)
        return
    if trial.why_no_layers or not found.results:
        why = trial.why_no_layers or "none of the reference's layers was seen running"
        has_none = trial.runtime.why_no_layers or trial.case.meaning.rounding_error  # as a quantizer moved its weights
        yield Gap.of_check(stage, "layers", why, not has_none and bool(trial.case.reference.layers))
        yield Gap.of("layers", () if trial.why_no_layers else trial.layers_with_weights, why)
        return
    values = _worst((f"{layer.name}: {layer.tensor}", layer.error) for layer in found.results)
    lost = _worst((f"{layer.name}: {layer.tensor}", layer.in_order) for layer in found.results)
    gradients = _worst((layer.parameter, layer.parameter_error or 0.0) for layer in found.results if layer.parameter)
    moved = _worst((f"{layer.name}: {layer.tensor}", layer.disturbed) for layer in found.results)
    evidence = {
        Evidence.IN_ORDER: lost,
        Evidence.DISTURBED: moved,
        Evidence.CONSTANTS: partial(_half_steps, trial, values),
    }
    yield trial.measured(
        "layers", values, covers=items("layers", (one.name for one in found.results)), evidence=evidence
    )
    if gradients:
        steps = partial(_half_steps, trial, gradients)
        moved = _worst((layer.parameter, layer.parameter_disturbed) for layer in found.results if layer.parameter)
        yield trial.measured(
            "layer gradients", gradients, evidence={Evidence.DISTURBED: moved, Evidence.CONSTANTS: steps}
        )
    yield Gap.of("layers", trial.layers_with_weights, "they were not seen running on this batch")


def _worst(pairs: Iterable[tuple[str, float]]) -> Errors:
    errors: Errors = {}
    for name, error in pairs:
        errors[name] = max(error, errors.get(name, 0.0))
    return errors


def _half_steps(trial: Trial, errors: Errors) -> Errors:
    """Of a layer's own rounded constants, where the candidate uses any."""
    if not any(metrics.worst(trial.errors_of(run, trial.as_a_reference(trial.run))["outputs"]) for run in trial.nudged):
        return {}
    moved, stored = trial.case.meaning.nudges[0], trial.case.candidate.stored or ()
    steps = _worst(
        (metrics.module_of(weight.name) or WHOLE_MODEL, metrics.error(moved[weight.name], weight.values))
        for weight in stored
        if weight.name in moved
    )
    owners = {name: name.partition(": ")[0] if ": " in name else metrics.module_of(name) for name in errors}
    return {name: steps.get(owner or WHOLE_MODEL, 0.0) for name, owner in owners.items()}
