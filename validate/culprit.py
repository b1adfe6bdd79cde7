"""Names the place in which a failure starts."""

from collections.abc import Sequence

from zoo.validate.metrics import module_of
from zoo.validate.policy import limits
from zoo.validate.reference.twins import blocks_of
from zoo.validate.reports.report import FAILED, WHOLE_MODEL, Check, LayerResult
from zoo.validate.trial import Trial

_END_TO_END = {"outputs", "outputs by part", "loss", "gradients", "decisions"}


def of_trial(trial: Trial, rows: Sequence[Check]) -> str | None:
    failed = {row.name: row for row in rows if row.status == FAILED}
    if not trial.why_no_layers and (culprit := first_beyond(trial.layers.results, trial.limits)):
        return culprit
    if "watched run" in failed:
        return None  # What the layers show is another computation.
    if failed.keys() & _END_TO_END:
        return _between_layers(trial, {row.name: row.limit or 0.0 for row in rows})
    for name in ("buffers", "update", "optimizer state"):
        if name in failed:
            owners = [module_of(tensor.rpartition(" of ")[2]) for tensor in failed[name].failures]
            return (owners[0] or WHOLE_MODEL) if name == "buffers" or len(set(owners)) == 1 else None
    return None


def of_weights(rows: Sequence[Check]) -> str | None:
    wrong = (row.failures[0] for row in rows if row.key == "weights.tensors" and row.failures)
    return module_of(next(wrong, "")) or None


def first_beyond(layers: Sequence[LayerResult], allowed: limits.Limits) -> str | None:
    return _first_beyond(layers, allowed.layer, allowed.layer_gradient)


def _between_layers(trial: Trial, allowed: dict[str, float]) -> str | None:
    runtime, module = trial.runtime, trial.case.module
    of_values = max(trial.limits.layer, allowed.get("outputs", 0.0))
    if trial.why_no_layers or not trial.layers.results or not runtime.can_repeat:
        return runtime.first_differing_layer(module, trial.reference_setup, of_values)
    # Every layer is right, so the fault is in the code between them: find the innermost block that is wrong.
    watch = runtime.watch(trial.setup, blocks_of(module))
    blocks = trial.judge_calls(watch.calls if watch else [], with_buffers=False).results
    of_values = max(of_values, allowed.get("gradients", 0.0) / limits.MARGIN)
    return (
        _first_beyond(blocks, of_values, max(trial.limits.layer_gradient, allowed.get("gradients", 0))) or WHOLE_MODEL
    )


def _first_beyond(layers: Sequence[LayerResult], limit: float, gradient_limit: float) -> str | None:
    beyond = (
        layer
        for layer in layers
        if layer.error > max(limit, layer.limit or 0.0) or (layer.parameter_error or 0.0) > gradient_limit
    )
    return next((layer.name for layer in beyond), None)
