"""The parts of a joined tensor pair well in any order. Only the outputs show which order its code takes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, permutations

import torch

from zoo.validate.core.forms import Form, Part
from zoo.validate.core.metrics import Errors, broken, module_of
from zoo.validate.core.runtime import Tensors
from zoo.validate.measure.case import Case
from zoo.validate.weights.effects import Effects

_MUCH_CLOSER_DB, _SUSPECTS, _MOST_PARTS = 20, 2, 4


def misplaced(case: Case, suspects: Sequence[str]) -> Errors:
    """`suspects` are the candidate's tensors that lead to the first wrong operator, the nearest first."""
    names, effects = case.candidate.runtime.weight_map, Effects(case)
    joined = {own: form for own, form in names.rearranged.items() if form.parts[1:]}
    own = names.to_candidate(case.candidate.weights)
    for group in _groups(joined, suspects):
        count = len(joined[group[0]].parts)
        swaps = ([*range(at), at + 1, at, *range(at + 2, count)] for at in range(count - 1))
        for order in islice(permutations(range(count)), 1, None) if count <= _MOST_PARTS else islice(swaps, 32):
            moved = {name: _reordered(joined[name], order, case.candidate.weights) for name in group}
            if (
                effects.of_the_candidate_with(names.to_reference(own | moved))
                > effects.of_the_candidate + _MUCH_CLOSER_DB
            ):
                return {name: error for one in group for name, error in _errors(one, joined[one], order)}
    return {}


def _groups(joined: dict[str, Form], suspects: Sequence[str]) -> Iterator[list[str]]:
    """A layer's tensors, each of them alone, and the same in every layer of that name."""
    for layer in list(dict.fromkeys(module_of(name) for name in suspects if name in joined))[:_SUSPECTS]:
        own = [name for name in joined if module_of(name) == layer]
        own = [name for name in own if len(joined[name].parts) == len(joined[own[0]].parts)]
        for group in dict.fromkeys([tuple(own), *((name,) for name in own)]):
            yield list(group)
            ends = {tuple(name.split(".")[-2:]) for name in group}
            everywhere = [name for name in joined if tuple(name.split(".")[-2:]) in ends]
            everywhere = [name for name in everywhere if len(joined[name].parts) == len(joined[own[0]].parts)]
            yield from [everywhere] * (len(everywhere) > len(group))


def _reordered(form: Form, order: Sequence[int], weights: Tensors) -> torch.Tensor:
    """Parts of one size change places. Others can only where they lie one after the other."""
    parts = _as_they_lie(form)
    moved = [parts[at] for at in order]
    if form.order is not None and [part.size for part in moved] != [part.size for part in parts]:
        form, parts = replace(form, order=torch.arange(len(form.order))), list(form.parts)
    in_place_of = dict(zip(map(id, parts), moved, strict=True))
    form = replace(form, parts=tuple(in_place_of[id(part)] for part in form.parts))
    return form.filled(lambda origin: weights[origin.name])


def _as_they_lie(form: Form) -> list[Part]:
    starts = [int(piece.min()) for piece in form.pieces(torch.arange(form.shape.numel()).view(form.shape))]
    return [form.parts[at] for at in sorted(range(len(starts)), key=starts.__getitem__)]


def _errors(own: str, form: Form, order: Sequence[int]) -> Iterator[tuple[str, float]]:
    names = [part.origin.name for part in _as_they_lie(form)]
    for place, at in enumerate(order):
        if at != place:
            yield names[at], broken(f"it is part {at + 1} of {own}, and the code takes it from part {place + 1}")
