"""Measures logits that a candidate gave in some other way against one full pass of the reference."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from zoo.models.batch import Batch
from zoo.tasks.decoding import positions_in
from zoo.validate.core import metrics
from zoo.validate.core.decisions import ANY, Decision
from zoo.validate.core.findings import Measurement
from zoo.validate.core.rankings import TOP_K
from zoo.validate.core.runtime import Observation, Runtime, Setup, Tensors, Watch
from zoo.validate.measure.trial import Trial
from zoo.validate.probes import running

_MOST_POINTS = 100  # of a plot by position
_AT_ONCE = 8  # positions, each with a value for every token of the vocabulary


class Seen(NamedTuple):
    batch: Batch  # on which the reference should give the logits
    logits: torch.Tensor
    where: str
    routes: Sequence[Decision] = ()  # its routers' choices, as they would be in one pass
    is_one_pass: bool = False  # The candidate can give them again from that batch.


def measured(trial: Trial, name: str, observed: Sequence[Seen]) -> Measurement:
    others = {seen.where: _on(trial, seen) for seen in observed}
    errors = {where: metrics.worst(other.errors["outputs"]) for where, other in others.items()}
    for where, other in others.items():
        if (flip := metrics.worst(other.reference.flips)) > trial.bounds("decisions").least:
            errors[where] = metrics.broken(f"a router chose an expert that is {flip:.2g} deviations from a tie")

    positions = [(seen.where, *pair) for seen in observed for pair in _by_position(others[seen.where], seen)]
    return replace(running.measured(trial, name, errors, others), positions=positions)


def _by_position(trial: Trial, seen: Seen) -> list[tuple[int, float]]:
    exact, batch = next(iter(trial.reference.outputs.values())), seen.batch
    if seen.logits.shape != exact.shape or exact.ndim != 3:
        return []
    kept = torch.ones(exact.shape[:2], dtype=torch.long) if batch.kept is None else batch.kept.long()
    places = batch.inputs.get("position_ids", positions_in(kept))
    largest = exact.norm(math.inf, dim=-1)[kept != 0].max()  # Unlike abs, this makes no copy of all the logits.
    pairs = zip(seen.logits.split(_AT_ONCE, 1), exact.split(_AT_ONCE, 1), strict=True)
    errors = (torch.cat([(own - wanted).abs_().amax(-1) for own, wanted in pairs], 1) / largest).nan_to_num(math.inf)
    worst: dict[int, float] = {}
    for place, error in zip(places[kept != 0].tolist(), errors[kept != 0].tolist(), strict=True):
        worst[place] = max(error, worst.get(place, 0.0))
    ordered, every = sorted(worst.items()), math.ceil(len(worst) / _MOST_POINTS)
    return [max(ordered[at : at + every], key=lambda pair: pair[1]) for at in range(0, len(ordered), every)]


class _Given(Runtime):
    """Stands for the candidate, with logits that it has given already."""

    can_repeat = False

    def __init__(self, candidate: Runtime, observation: Observation, is_one_pass: bool) -> None:
        super().__init__()
        self.repeats_when_nudged = is_one_pass
        self.candidate, self.observation = candidate, observation
        self.device, self.precision, self.stored_type = candidate.device, candidate.precision, candidate.stored_type

    @property
    def arithmetic(self) -> str:
        return self.candidate.arithmetic

    def run(self, setup: Setup) -> Observation:
        return self.observation

    def nudged(self, setup: Setup, tensors: Tensors) -> Observation:
        return self.candidate.nudged(setup, tensors)

    def watch(self, setup: Setup, layers: Collection[str] = ()) -> Watch:
        return Watch(self.observation, judged=[])


def _unpadded(route: Decision, seen: Seen) -> Decision:
    if (kept := seen.batch.kept) is None or route.choices.numel() % kept.numel() or route.kind != TOP_K:
        return route
    by_token = route.choices.reshape(*kept.shape, -1).masked_fill(~kept[..., None], ANY)
    return replace(route, choices=by_token.view(route.choices.shape))


def _on(trial: Trial, seen: Seen) -> Trial:
    name, case = next(iter(trial.reference.outputs)), trial.case
    routes = [_unpadded(one, seen) for one in seen.routes]
    observed = Observation({name: seen.logits}, decisions=[routes] if routes else [])
    given = _Given(trial.runtime, observed, seen.is_one_pass)
    case = replace(case, plan=replace(case.plan, outputs=(name,)))
    return replace(trial, case=case, runtime=given, setup=replace(trial.setup, batch=seen.batch))
