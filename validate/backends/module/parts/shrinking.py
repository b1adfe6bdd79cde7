"""Finds the smallest block around a culprit that fails by itself, and cuts its inputs and weights down."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from zoo.validate.backends.module.eager import EagerRuntime
from zoo.validate.backends.module.pairing import held_by_module, parameters_by_module
from zoo.validate.backends.module.parts.excerpt import Block, Excerpt, calls_of, setup_for
from zoo.validate.core import metrics
from zoo.validate.core.metrics import module_of
from zoo.validate.core.runtime import Setup
from zoo.validate.policy import limits

_HONEST_SHARE, _SAME_INPUT = 0.25, 0.1
_MOST_TRIES, _MOST_GRAPHS = 200, 12
Cut = Callable[[torch.Tensor], torch.Tensor]


def limit_of(result: str, runtime: EagerRuntime) -> float:
    is_of_a_weight = result.startswith("gradient of") and not result.startswith("gradient of input:")
    return limits.of("layer gradients" if is_of_a_weight else "layers", runtime.arithmetic).least


def failing(excerpt: Excerpt, runtime: EagerRuntime) -> dict[str, float]:
    """The results that are beyond a layer's limit, and that the reference's own code gets right in float32."""
    errors = {name: error for name, error in excerpt.errors(runtime).items() if error > limit_of(name, runtime)}
    plain = EagerRuntime(excerpt.ours.module, precision=runtime.precision.replace("tf32", "fp32"), dtype=torch.float32)
    honest = Excerpt(excerpt.ours, excerpt.ours, excerpt.setup).errors(plain) if errors else {}
    return {name: error for name, error in errors.items() if honest.get(name, error) < _HONEST_SHARE * error}


def smallest(
    reference: EagerRuntime, setup: Setup, candidate: EagerRuntime, its_setup: Setup, scope: str
) -> tuple[str, Excerpt] | None:
    """`scope` is the candidate's name of the culprit."""
    eager, weights = candidate.eagerly() or candidate, candidate.weight_map.to_candidate(its_setup.weights)
    for own, name, is_sure in _blocks_around(scope, reference, candidate):
        sides = Block.of(candidate.module, own, weights), Block.of(reference.module, name, setup.weights)
        given = [] if is_sure else calls_of(reference, setup, [name]).get(name, [])
        for at, call in enumerate(calls_of(eager, its_setup, [own]).get(own, [])):
            pairs = zip(call.tensors.values(), given[at].tensors.values(), strict=False) if given[at:] else ()
            is_the_same = is_sure or (
                given[at:] and all(metrics.error_beside_masks(*pair) < _SAME_INPUT for pair in pairs)
            )
            excerpt = Excerpt(*sides, setup_for(call, its_setup), candidate.weight_map)
            if is_the_same and (errors := failing(excerpt, candidate)):
                return own, _cut_down(excerpt, candidate, max(errors.values()))
    return None


def _blocks_around(scope: str, reference: EagerRuntime, candidate: EagerRuntime) -> Iterator[tuple[str, str, bool]]:
    """From the inside out: the candidate's name, the reference's, and whether they are a pair beyond their weights."""
    paired = candidate.pairing.in_the_reference
    by_weights = {held: name for name, held in parameters_by_module(reference.module).items() if held}
    held = held_by_module(candidate.module, candidate.weight_map)
    while True:
        if (name := paired.get(scope, by_weights.get(held[scope]))) is not None:
            yield scope, name, scope in paired
        if not scope:
            return
        scope = module_of(scope)


def _cut_down(excerpt: Excerpt, runtime: EagerRuntime, error: float) -> Excerpt:
    """A cut that breaks a shape, or leaves another and much fainter difference, is not taken."""
    tries, was_cut = _MOST_GRAPHS if runtime.makes_graphs else _MOST_TRIES, True
    while was_cut:
        was_cut = False
        for smaller in _halves(excerpt):
            if (tries := tries - 1) < 0:
                return excerpt
            found = max(failing(smaller, runtime).values(), default=0.0)
            if was_cut := found >= min(error, 1.0) / 3 and (found < float("inf") or found == error):
                excerpt = smaller
                break
    return excerpt


def _halves(excerpt: Excerpt) -> Iterator[Excerpt]:
    """Along one axis of the inputs, and then along all axes of one size, the weights' too."""
    batch = excerpt.setup.batch
    axes = dict.fromkeys((axis, size) for held in batch.tensors.values() for axis, size in enumerate(held.shape))
    for (axis, size), second in ((one, half) for one in axes if one[1] > 1 for half in (False, True)):
        yield replace(excerpt, setup=replace(excerpt.setup, batch=batch.mapped(_halving(size, second, axis))))
    if excerpt.weight_map.rearranged.keys() & excerpt.theirs.names.values():
        return
    sizes = {size for held in excerpt.ours.weights.values() for size in held.shape[:2] if size > 1}
    for cut in (_halving(size, second, None) for size in sorted(sizes, reverse=True) for second in (False, True)):
        theirs, ours = (
            replace(side, weights={name: cut(held) for name, held in side.weights.items()})
            for side in (excerpt.theirs, excerpt.ours)
        )
        yield replace(excerpt, theirs=theirs, ours=ours, setup=replace(excerpt.setup, batch=batch.mapped(cut)))


def _halving(size: int, second: bool, only: int | None) -> Cut:
    def cut(tensor: torch.Tensor) -> torch.Tensor:
        for axis in (axis for axis, own in enumerate(tensor.shape) if own == size and only in (None, axis)):
            tensor = tensor.narrow(axis, second * (size // 2), size - size // 2)
        return tensor.clone()

    return cut
