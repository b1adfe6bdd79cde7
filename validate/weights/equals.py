"""Values can't say which of several equal tensors is which, as with fresh norms or cloned layers. Gradients can."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import inf
from typing import NamedTuple

import torch

from zoo.checkpoints.digest import fingerprint
from zoo.models.torch_state import from_torch
from zoo.validate.core import metrics
from zoo.validate.core.forms import Part, as_it_is
from zoo.validate.core.origins import Origin
from zoo.validate.core.runtime import RunFailed, Runtime, Setup, Tensors
from zoo.validate.measure.case import Case
from zoo.validate.weights.assignment import Match

_UNLIKE = 0.3  # Past this error a gradient says nothing, and the order of use decides.
_SAMPLED = 64
Slot = tuple[Match, int]  # and which of its parts


class Step(NamedTuple):
    results: Tensors  # gradients and buffers
    order: dict[str, int]  # in which it first uses each tensor


def steps_of(case: Case) -> tuple[Step, Step]:
    """The candidate's and the reference's."""
    theirs = _step(case.candidate.float_copy or case.candidate.runtime, case.candidate.weights, case)
    return theirs, _step(case.reference.original, case.reference.weights, case)


def told_apart(
    matches: Sequence[Match], origins: Mapping[str, Origin], steps: Callable[[], tuple[Step, Step]]
) -> list[Match]:
    """The matches, each with the one among equal origins whose gradient or statistics it shares."""
    classes: dict[Hashable, list[Origin]] = defaultdict(list)
    for origin in origins.values():
        classes[origin.values.shape, fingerprint(from_torch(origin.values))].append(origin)
    equals = {origin: members for members in classes.values() if len(members) > 1 for origin in members}
    slots: dict[tuple[Origin, int, int], list[Slot]] = defaultdict(list)  # that hold the same piece of equal origins
    for match in matches:
        for at, part in enumerate(match.form.parts):
            if part.origin in equals:
                slots[equals[part.origin][0], part.size, int(part.places.sum())].append((match, at))
    if not slots:
        return list(matches)
    (theirs, their_order), (ours, our_order) = steps()
    parts = {match: list(match.form.parts) for match in matches}
    for (first, *_), alike in slots.items():
        alike.sort(key=lambda slot: their_order.get(slot[0].weight.name, inf))
        members = sorted(equals[first], key=lambda origin: our_order.get(origin.name, inf))
        for slot, member in _assigned(alike, members, theirs, ours):
            match, at = alike[slot]
            parts[match][at] = replace(parts[match][at], origin=members[member])
    return [replace(match, form=replace(match.form, parts=tuple(parts[match]))) for match in matches]


def _step(runtime: Runtime, weights: Tensors, case: Case) -> Step:
    found: Tensors = {}
    with suppress(RunFailed):
        if not runtime.why_not("training"):
            run = runtime.run(replace(case.setup("training"), weights=weights, optimizer=None, freeze_norm=False))
            found = run.gradients | run.buffers
    return Step(found, {name: at for at, name in enumerate(runtime.order_of_use(Setup(case.batch, weights)))})


def _assigned(slots: list[Slot], members: list[Origin], theirs: Tensors, ours: Tensors) -> list[tuple[int, int]]:
    first = slots[0][0].form.parts[slots[0][1]]
    found = [
        _sample(one.form.parts[at], one.form.pieces(_held(theirs, one.weight.name, one.form.shape))[at])
        for one, at in slots
    ]
    wanted = torch.stack([_sample(first, first.arrange(_held(ours, one.name, one.values.shape))) for one in members])
    costs = torch.cdist(torch.stack(found), wanted) / wanted.norm(dim=1)
    costs += 1e-6 * (torch.arange(len(slots))[:, None] - torch.arange(len(members))).abs()
    near = (costs < _UNLIKE).nonzero()
    free_slots, free_members, pairs = dict.fromkeys(range(len(slots))), dict.fromkeys(range(len(members))), []
    for slot, member in near[costs[tuple(near.T)].argsort()].tolist():
        if slot in free_slots and member in free_members:
            del free_slots[slot], free_members[member]
            pairs.append((slot, member))
    return [*pairs, *zip(free_slots, free_members, strict=False)]


def _held(tensors: Tensors, name: str, shape: torch.Size) -> torch.Tensor:
    return tensors[name] if name in tensors and tensors[name].shape == shape else torch.zeros(shape)


def _sample(part: Part, piece: torch.Tensor) -> torch.Tensor:
    """In the origin's order, whatever the part's is."""
    return metrics.sample(piece if part.arrange is as_it_is else piece.flatten()[part.places.argsort()], _SAMPLED)
