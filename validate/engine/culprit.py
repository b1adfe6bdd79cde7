"""Names the place in which a failure starts."""

from collections.abc import Sequence

from zoo.validate.core.metrics import module_of
from zoo.validate.core.report import WHOLE_MODEL, Check, LayerResult
from zoo.validate.measure.trial import Trial
from zoo.validate.policy.allowances import DERIVED

_END_TO_END = {"outputs", "outputs by part", "loss", "gradients", "decisions"}


def of_trial(trial: Trial, rows: Sequence[Check]) -> str | None:
    failed = {row.name: row for row in rows if row.fails}
    if not trial.why_no_layers and (culprit := first_beyond(trial.layers.results)):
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
    wrong = (row.failures[0] for row in rows if row.key == "weights.tensors" and row.fails and row.failures)
    return module_of(next(wrong, "")) or None


def first_beyond(layers: Sequence[LayerResult], limit: float = 0.0, gradient_limit: float = 0.0) -> str | None:
    """Beyond its own limits, and these."""
    for layer in layers:
        if layer.error > max(limit, layer.limit or 0.0):
            return layer.name
        if (layer.parameter_error or 0.0) > max(gradient_limit, layer.parameter_limit or 0.0):
            return layer.name
    return None


def _between_layers(trial: Trial, allowed: dict[str, float]) -> str | None:
    runtime, reference = trial.runtime, trial.case.reference
    of_values, of_gradients = (
        max(trial.bounds("layers").least, allowed.get("outputs", 0.0)),
        allowed.get("gradients", 0),
    )
    if trial.why_no_layers or not trial.layers.results or not runtime.can_repeat:
        return runtime.first_differing_layer(reference.exact, trial.reference_setup, of_values)
    # Every layer is right, so the fault is in the code between them: find the innermost block that is wrong.
    watch = runtime.watch(trial.setup, reference.blocks)
    blocks = trial.judge_calls(watch.calls if watch else [], with_buffers=False).results
    limits = max(of_values, of_gradients / DERIVED.times), max(trial.bounds("layer gradients").least, of_gradients)
    return first_beyond(blocks, *limits) or WHOLE_MODEL
