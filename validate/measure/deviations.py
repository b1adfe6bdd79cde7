"""The errors of a whole run against the reference's, by kind of tensor."""

import math
from typing import Any

import torch

from zoo.models.batch import without_padding
from zoo.models.matching import COUNTER
from zoo.validate.core import metrics
from zoo.validate.core.metrics import EPSILON, Errors, broken, module_of
from zoo.validate.core.optimizers import step_in_float64
from zoo.validate.core.outputs import Paired
from zoo.validate.core.runtime import Observation, Setup, Tensors, widened
from zoo.validate.policy.allowances import NEIGHBOURS_SCALE, OWN_SCALE, WEIGHT_EPSILONS

_MOST_UPDATED = 1 << 20


def end_to_end(
    run: Observation,
    reference: Observation,
    paired: Paired,
    start: Tensors,
    reference_start: Tensors,
    kept: torch.Tensor | None,
) -> dict[str, Errors]:
    found, exact = outputs_that_count(run, reference, paired, kept)
    outputs: Errors = {name: metrics.error_beside_masks(found.get(name), held) for name, held in exact.items()}
    # A loss near zero is a difference of large logits, and is only as exact as they are.
    sizes = (
        metrics.rms(held if (masked := metrics.masks_in(held)) is None else held.masked_fill(masked, 0))
        for held in reference.outputs.values()
        if held.is_floating_point()
    )
    loss_floor = max(sizes, default=0.0) if reference.loss else 0.0
    unset = {name: reference_start[name] for name in run.buffers if name in reference.gradients}  # parameters
    return {
        "outputs": outputs | {name: broken(why) for name, why in paired.why_missing.items() if name not in found},
        "loss": {name: metrics.error(run.loss.get(name), held, loss_floor) for name, held in reference.loss.items()},
        "gradients": gradients(run.gradients, reference.gradients, reference_start, {}),
        "buffers": _buffer_errors(run.buffers, unset | reference.buffers, start, reference_start),
    }


def outputs_that_count(
    run: Observation, reference: Observation, paired: Paired, kept: torch.Tensor | None
) -> tuple[Tensors, Tensors]:
    """Under the reference's names, and with zeros for padding. A value that is no tensor counts where both have it."""
    found = run.others | paired.found
    exact = paired.exact | {name: held for name, held in reference.others.items() if name in found}
    exact = {name: held for name, held in exact.items() if held.numel() or (name in found and found[name].numel())}
    return without_padding(found, kept), without_padding(exact, kept)


def updates(run: Observation, setup: Setup) -> tuple[Errors, Errors]:
    """The errors of the update and of the optimizer's state, against float64 on the candidate's own gradients."""
    of_updates: Errors = {}
    of_state: Errors = {}
    for name, after in run.updated.items():
        before = run.buffers.get(name, setup.weights[name])  # The forward pass may have set it.
        gradient, state = run.gradients.get(name), setup.optimizer_state.get(name)
        if gradient is None or setup.optimizer is None:
            of_updates[name] = (
                0.0 if metrics.same_bits(widened(after), widened(before)) else broken("it changed without a gradient")
            )
            continue
        for rows in _blocks_of(after):
            earlier = state and {key: held[rows] if held.shape == after.shape else held for key, held in state.items()}
            error, exact_state = _update_error(setup, widened(before[rows]), after[rows], gradient[rows], earlier)
            of_updates[name] = max(error, of_updates.get(name, 0.0))
            for key, value in exact_state.items():
                found = run.optimizer_state.get(name, {}).get(key)
                error = metrics.error(found[rows] if found is not None and found.shape == after.shape else found, value)
                of_state[f"{key} of {name}"] = max(error, of_state.get(f"{key} of {name}", 0.0))
    return of_updates, of_state


def _blocks_of(weight: torch.Tensor) -> list[Any]:
    """Rows, few enough for several float64 copies."""
    count = math.ceil(weight.numel() / _MOST_UPDATED)
    rows = math.ceil(len(weight) / count) if count > 1 else 0
    return [slice(start, start + rows) for start in range(0, len(weight), rows)] if rows else [...]


def _update_error(
    setup: Setup, before: torch.Tensor, after: torch.Tensor, gradient: torch.Tensor, state: Tensors | None
) -> tuple[float, Tensors]:
    """And the state that the optimizer should have."""
    assert setup.optimizer is not None
    exact, exact_state = step_in_float64(setup.optimizer, before, gradient, state, setup.steps_done)
    # The update is read from the weight, so the weight's own rounding is allowed for.
    allowance = torch.maximum(before.abs(), after.abs()).mul_(WEIGHT_EPSILONS * EPSILON)
    if setup.optimizer.arguments.get("weight_decay"):  # Gradient and decay may cancel, and Adam divides by the rest.
        nudged = gradient.to(exact.dtype) * (1 + 2 * EPSILON)
        allowance += (step_in_float64(setup.optimizer, before, nudged, state, setup.steps_done)[0] - exact).abs()
    return metrics.error(after.to(exact.dtype).sub(before), exact.sub_(before), allowance=allowance), exact_state


def differing_bits(run: Observation, other: Observation, paired: Paired | None = None) -> Errors:
    """For each tensor of `other`: 0 if `run` has the same bits, and otherwise an error above 0."""
    tensors = dict(run.tensors()) | (paired.found if paired else {})
    return {
        name: 0.0
        if metrics.same_bits(tensors.get(name), held)
        else metrics.error(tensors.get(name), held) or EPSILON**2
        for name, held in other.tensors()
        if not (paired and name in paired.left_out)
    }


def gradients(found: Tensors, reference: Tensors, weights: Tensors, allowances: Tensors) -> Errors:
    """Some gradients are truly zero, so each is measured against at least a part of its neighbours' scale."""
    scales = metrics.largest_by_module({name: held for name, held in reference.items() if name in weights})
    ordered = list(scales.values())
    floors = {
        name: max(OWN_SCALE * ordered[at], NEIGHBOURS_SCALE * max(ordered[max(at - 1, 0) : at + 2]))
        for at, name in enumerate(scales)
    }
    errors = {}
    for name, exact in reference.items():
        floor = floors[module_of(name)] if name in weights else 0.0
        given = found.get(name)
        if (
            name.startswith("input:")
            and given is not None
            and given.shape == exact.shape
            and not metrics.is_finite(exact)
        ):
            given, exact = given[exact.isfinite()], exact[exact.isfinite()]  # A target may have none there.
        errors[name] = metrics.error(given, exact, floor, allowances.get(name))
    for name, gradient in found.items():
        if name in weights and name not in reference and gradient.any():
            errors[name] = broken("the reference has no such gradient")
    return errors


def state_errors(run: Observation, reference: Observation, start: Tensors, reference_start: Tensors) -> Errors:
    """Of the buffers that both have, and that either changed in inference. A cache may have a size of its own."""

    def has_changed(side: Observation, before: Tensors, name: str) -> bool:
        return name in before and not metrics.same_bits(
            widened(before[name]).to(side.buffers[name].dtype), side.buffers[name]
        )

    return {
        f"{name} afterwards": metrics.error_beside_masks(run.buffers[name], exact)
        for name, exact in reference.buffers.items()
        if name in run.buffers and run.buffers[name].shape == exact.shape
        if has_changed(run, start, name) or has_changed(reference, reference_start, name)
    }


def _buffer_errors(buffers: Tensors, reference: Tensors, start: Tensors, reference_start: Tensors) -> Errors:
    scales, errors = metrics.largest_by_module(reference), {}
    for name, exact in reference.items():
        value, before = buffers.get(name), reference_start.get(name)
        unchanged = before is not None and before.shape == exact.shape and torch.equal(before.to(exact.dtype), exact)
        if (value is None and name.endswith(COUNTER)) or (
            unchanged and (value is None or not metrics.is_finite(exact))
        ):
            continue  # a constant, such as a mask, that the outputs already vouch for
        if name.endswith(COUNTER) and value is not None and before is not None:
            value, exact = value - start[name], exact - before
        errors[name] = metrics.error(value, exact, NEIGHBOURS_SCALE * scales[module_of(name)])
    return errors
