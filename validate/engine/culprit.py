"""Names the place in which a failure starts: a layer or a block, and in a module also the operator and its line."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from zoo.validate.core.metrics import module_of
from zoo.validate.core.reference import Reference, Search, WrongOperator
from zoo.validate.core.report import WHOLE_MODEL, Check, LayerResult
from zoo.validate.measure.trial import Trial
from zoo.validate.policy import limits
from zoo.validate.policy.allowances import DERIVED

_FORWARDS = ("outputs", "outputs by part", "loss", "decisions", "inner values")
_END_TO_END = {*_FORWARDS, "gradients"}


@dataclass(frozen=True)
class Culprit:
    name: str
    operator: WrongOperator | None = None
    trial: Trial | None = field(default=None, compare=False)  # that shows it


def of_trial(trial: Trial, rows: Sequence[Check]) -> Culprit | None:
    failed = {row.name: row for row in rows if row.fails}
    if not trial.why_no_layers and (layer := first_beyond(trial.layers.results)):
        return in_a_layer(trial, layer)
    if "watched run" in failed:
        return None  # What the layers show is another computation.
    if failed.keys() & _END_TO_END:
        return _between_layers(trial, rows)
    for name in ("buffers", "update", "optimizer state"):
        if name in failed:
            owners = [module_of(tensor.rpartition(" of ")[2]) for tensor in failed[name].failures]
            owner = (owners[0] or WHOLE_MODEL) if name == "buffers" or len(set(owners)) == 1 else None
            return Culprit(owner) if owner else None
    return None


def of_weights(rows: Sequence[Check], reference: Reference) -> Culprit | None:
    wrong = (
        row.failures[0]
        for row in rows
        if row.key in ("weights.tensors", "weights.source") and row.fails and row.failures
    )
    lacking = (row.failures[0] for row in rows if row.key == "weights.fine-tune" and row.fails and row.failures)
    owner = reference.owner_of(name) if (name := next(wrong, "")) else next(lacking, "")
    return Culprit(owner) if owner else None


def first_beyond(layers: Sequence[LayerResult], limit: float = 0.0, gradient_limit: float = 0.0) -> LayerResult | None:
    """Beyond its own limits, and these."""
    for layer in layers:
        if layer.error > max(limit, layer.limit or 0.0):
            return layer
        if (layer.parameter_error or 0.0) > max(gradient_limit, layer.parameter_limit or 0.0):
            return layer
    return None


def in_a_layer(trial: Trial, layer: LayerResult) -> Culprit:
    of_values = layer.error > (layer.limit or 0.0)
    error, limit = (layer.error, layer.limit) if of_values else (layer.parameter_error, layer.parameter_limit)
    is_backward = not of_values or layer.tensor.startswith("gradient")
    search = Search(*_tolerances(error, limit), is_backward, layer.name.replace(WHOLE_MODEL, ""), is_a_layer=True)
    return Culprit(layer.name, _operator(trial, search), trial)


def _between_layers(trial: Trial, rows: Sequence[Check]) -> Culprit | None:
    runtime, reference, named = trial.runtime, trial.case.reference, {row.name: row for row in rows}
    allowed = {name: row.limit or 0.0 for name, row in named.items()}
    of_values = max(trial.bounds("layers").least, allowed.get("outputs", 0.0))
    of_gradients = allowed.get("gradients", 0.0)
    is_backward = not any(name in named and named[name].fails for name in _FORWARDS)
    if not runtime.can_repeat:
        return None
    if runtime.why_no_layers or runtime.judges_its_nodes:
        name = runtime.first_differing_layer(reference.exact, trial.reference_setup, of_values)
        limit = of_gradients if is_backward else of_values
        name = name or reference.first_failing_block(runtime, trial.setup, trial.reference_setup, limit, is_backward)
        if name or runtime.judges_its_nodes:
            return Culprit(name, None, trial) if name else None
    block = None
    if (
        not trial.why_no_layers and trial.layers.results
    ):  # Every layer is right: find the innermost block that is wrong.
        watch = runtime.watch(trial.setup, reference.blocks)
        blocks = trial.judge_calls(watch.calls if watch else [], with_buffers=False).results
        least = max(of_values, of_gradients / DERIVED.times), max(trial.bounds("layer gradients").least, of_gradients)
        block = first_beyond(blocks, *least)
    row = named.get("gradients" if is_backward else "outputs")
    tolerances = _tolerances(row.error, row.limit) if row else _tolerances(None, of_values)
    operator = _operator(trial, Search(*tolerances, is_backward, block.name if block else ""))
    name = block.name if block else None if trial.why_no_layers else WHOLE_MODEL
    if operator and (not block or runtime.lacks([operator.scope])):
        name = operator.scope or WHOLE_MODEL
    return Culprit(name, operator, trial) if name else None


def _operator(trial: Trial, search: Search) -> WrongOperator | None:
    setups = trial.setup, trial.reference_setup
    return trial.case.reference.first_wrong_operator(trial.runtime, *setups, trial.following, search)


def _tolerances(error: float | None, limit: float | None) -> tuple[float, float]:
    """The first is halfway, on a log scale, between honest rounding and the fault."""
    limit = limit or limits.of("outputs").least
    rounding = limit / DERIVED.times
    return min(math.sqrt(max(error or 0.0, limit) * rounding), DERIVED.times * limit, 0.1), rounding
