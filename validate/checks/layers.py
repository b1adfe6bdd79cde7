"""Each layer against its float64 twin."""

from collections.abc import Iterator

from zoo.checkpoints.checkpoint import listing
from zoo.validate.ledger import Finding, items
from zoo.validate.metrics import Errors
from zoo.validate.reports.report import WHOLE_MODEL
from zoo.validate.trial import Trial


def check(trial: Trial) -> Iterator[Finding]:
    stage, found = trial.stage, trial.layers
    if unjudged := sorted({name or WHOLE_MODEL for name in found.unjudged}):
        yield Finding(note=f"judged only end to end, for other arguments or results: {listing(unjudged)}")
        yield Finding.unchecked("layers", unjudged, "the candidate's take other arguments, or give other results")
    if trial.why_no_layers or not found.results:
        why = trial.why_no_layers or "none of the reference's layers was seen running"
        yield Finding.not_run(stage, "layers", why)
        yield Finding.unchecked("layers", () if trial.why_no_layers else trial.layers_with_weights, why)
        return
    values: Errors = {}
    allowed: dict[str, float] = {}
    gradients: Errors = {}
    for layer in found.results:
        key = f"{layer.name}: {layer.tensor}"
        limit = layer.limit or trial.limits.layer
        if key not in values or layer.error / limit > values[key] / allowed[key]:
            values[key], allowed[key] = layer.error, limit
        if layer.parameter is not None and layer.parameter_error is not None:
            gradients[layer.parameter] = max(layer.parameter_error, gradients.get(layer.parameter, 0.0))
    judged = items("layers", (layer.name for layer in found.results))
    yield Finding.measured(stage, "layers", values, allowed, judged)
    if gradients:
        yield Finding.measured(stage, "layer gradients", gradients, trial.limits.layer_gradient)
    yield Finding.unchecked("layers", trial.layers_with_weights, "they were not seen running on this batch")
