"""The choices inside a model that rounding can flip: which side of a kink, and which elements win a pool or a ranking.

One flip reroutes a gradient, so the reference replays the candidate's choices, and the flips are judged apart.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from zoo.validate.core.rankings import RANKINGS, TOP_K, Ranking, ranking_of, spread_of
from zoo.validate.core.ties import Ties

_FIXED_KINKS = {
    **dict.fromkeys(("relu", "leaky_relu", "prelu", "rrelu", "elu", "selu", "abs"), (0,)),
    "relu6": (0, 6),
    "hardswish": (-3, 3),
    "hardsigmoid": (-3, 3),
}
# The arguments after the input, with their defaults.
_GIVEN_KINKS: dict[str, dict[str, float | None]] = {
    "hardtanh": {"min_val": -1, "max_val": 1},
    **{name: {"min": None, "max": None} for name in ("clamp", "clip")},
    "clamp_min": {"min": None},
    "clamp_max": {"max": None},
    "threshold": {"threshold": None},
    **{name: {"other": None} for name in ("gt", "ge", "lt", "le")},
}
POOLS = {f"{kind}max_pool{rank}d": rank for kind in ("", "adaptive_") for rank in (1, 2, 3)}
_SAME_DECISION = 0.1  # With a larger share of choices differing, it is another decision and not a flip.
_NEAR_TIE = 1e-5
_NEARBY = 12
Sample = tuple[torch.Size, torch.Tensor]  # a shape, and a few of the values
ANY = -1  # among a router's choices, for a token that does not count
SLOPE = "slope"  # the kind of decision that says how much steeper the candidate is where an input is on a kink


@dataclass
class Decision:
    scope: str  # the module that made it
    kind: str
    choices: torch.Tensor  # the sign of input minus kink, or the index of each winner


def operator_name(function: Any) -> str:
    """The same for F.relu, Tensor.relu_ and aten.relu.default."""
    name = function if isinstance(function, str) else getattr(function, "__name__", "")
    return name.partition(".")[0].strip("_").removesuffix("_with_indices")


def kinks(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[float]:
    found: Iterable[Any] = _FIXED_KINKS.get(name, ())
    if name in _GIVEN_KINKS:
        defaults = _GIVEN_KINKS[name]
        given = {**defaults, **dict(zip(defaults, args[1:], strict=False)), **kwargs}
        found = (given[key] for key in defaults)
    return [float(kink) for kink in found if isinstance(kink, int | float) and math.isfinite(kink)]


def sides(values: torch.Tensor, kink: float) -> torch.Tensor:
    values = values.detach()
    # Inductor in torch 2.11 can't view a bool as another type.
    return (values > kink).to(torch.int8).sub_((values < kink).to(torch.int8))


def winners(name: str, values: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    indices: torch.Tensor = getattr(functional, name + "_with_indices")(values.detach(), *args, **kwargs)[1]
    return indices


class Recorder:
    def __init__(self) -> None:
        self.scope = ""
        self.made: list[Decision] = []
        self.ties: Ties | None = None
        self.samples: dict[str, Sample] = {}  # of what each module returned when it was first called
        self.takes_samples = True

    def decide(self, name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        for kink in kinks(name, args, kwargs):
            self.add(f"kink {kink:g}", sides(args[0], kink))
        if name in POOLS:
            self.add(name, winners(name, *args, **kwargs))
        result = function(*args, **kwargs)
        if name in RANKINGS and (ranking := ranking_of(name, result, args, kwargs)):
            self.add(ranking.kind, ranking.choices.clone())
        return result

    def add(self, kind: str, choices: torch.Tensor) -> None:
        self.made.append(Decision(self.scope, kind, choices.cpu()))


class Replayer(Recorder):
    """`made` holds the decisions that had no recorded counterpart. With `only_ties`, far flips are not followed."""

    def __init__(self, recorded: Iterable[Decision], flip_limit: float, only_ties: bool = False) -> None:
        super().__init__()
        self.flip_limit, self.only_ties = flip_limit, only_ties
        self.takes_samples = False  # unless asked: they would keep the heap from reusing the gaps between them
        self.flips: dict[str, float] = {}  # by module: the distance of its farthest flip from a tie
        self.open_ties: list[str] = []  # modules with near ties that could not be replayed
        self.kinks_met: set[float] = set()
        self.pooled = False
        self.recorded: dict[tuple[str, torch.Size], list[Decision]] = {}
        self.by_scope: dict[tuple[str, torch.Size, str], list[Decision]] = {}
        self.places: dict[int, int] = {}  # of those that are not taken yet, among their kind
        self.cursors: dict[tuple[str, torch.Size], int] = {}
        for decision in recorded:
            alike = self.recorded.setdefault(key := (decision.kind, decision.choices.shape), [])
            self.places[id(decision)] = len(alike)
            alike.append(decision)
            self.by_scope.setdefault((*key, decision.scope), []).append(decision)

    def decide(self, name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if name in RANKINGS:
            ranking = ranking_of(name, result := function(*args, **kwargs), args, kwargs)
            return self._follow_ranks(ranking) if ranking else result
        for kink in (found := kinks(name, args, kwargs)):
            self._follow_sides(args[0].data, kink)
        if name not in POOLS:
            steeper = self._slopes_on_kinks(args[0], found) if found else None
            result = function(*args, **kwargs)
            return result if steeper is None or not result.is_floating_point() else result + steeper
        self.pooled = True
        own, flat = winners(name, *args, **kwargs), args[0].flatten(-POOLS[name])

        def values_of(indices: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
            return source.gather(-1, indices.flatten(-POOLS[name]).clamp(0, flat.shape[-1] - 1)).view(own.shape)

        best = values_of(own, flat.detach())
        chosen = self._counterpart(name, own, args[0], lambda theirs: best - values_of(theirs, flat.detach()))
        if chosen is None:
            self.open_ties.append(self.scope)
            return function(*args, **kwargs)
        with_indices = kwargs.get("return_indices") or "with_indices" in getattr(function, "__name__", "")
        return (values_of(chosen, flat), chosen) if with_indices else values_of(chosen, flat)

    def _follow_ranks(self, ranking: Ranking) -> Any:
        chosen = self._counterpart(ranking.kind, ranking.choices, ranking.scores, ranking.distances, is_ranked=True)
        if chosen is not None and chosen is not ranking.choices and ranking.may_be_the_answer and self.ties:
            chosen = ranking.within(chosen, self.ties.margin)
        return ranking.result if chosen is None or chosen is ranking.choices else ranking.following(chosen)

    def _slopes_on_kinks(self, values: torch.Tensor, found: list[float]) -> torch.Tensor | None:
        """Zeros, whose gradient adds the candidate's slope: on a tie, relu has 0, maximum 0.5 and clamp 1."""
        waiting = self.recorded.get((SLOPE, values.shape), [])
        for at, decision in enumerate(waiting):
            there = values.detach()[decision.choices != 0]
            if decision.scope == self.scope and torch.isin(there, there.new_tensor(found)).all():
                return waiting.pop(at).choices.to(values.dtype) * (values - values.detach())
        return None

    def _follow_sides(self, values: torch.Tensor, kink: float) -> None:
        """Moves the flipped inputs just across the kink, so that any operator then chooses as the candidate did."""
        self.kinks_met.add(kink)
        own = sides(values, kink)
        flipped: list[torch.Tensor] = []

        def distances(theirs: torch.Tensor) -> torch.Tensor:
            flipped[:] = [own != theirs]
            return values[flipped[0]] - kink

        chosen = self._counterpart(f"kink {kink:g}", own, values, distances)
        if chosen is None:
            if ((own != 0) & ((values - kink).abs() < _NEAR_TIE * spread_of(values))).any():
                self.open_ties.append(self.scope)
        elif chosen is not own:
            step = max(abs(kink) * torch.finfo(values.dtype).eps * 2, 1e-30)
            values[flipped[0]] = kink + chosen[flipped[0]].to(values.dtype) * step

    def _counterpart(
        self,
        kind: str,
        own: torch.Tensor,
        values: torch.Tensor,
        distances: Callable[[torch.Tensor], torch.Tensor],
        is_ranked: bool = False,
    ) -> torch.Tensor | None:
        """The candidate's choices. A port may decide in a parent or child module, but then only ties may differ."""
        waiting = self.recorded.get((kind, own.shape), [])
        # Both sides decide in about the same order, so the search stays near the last one that was taken.
        start = self.cursors.get((kind, own.shape), 0)
        self.cursors[kind, own.shape] = start + 1
        near = [*waiting[start : start + _NEARBY], *reversed(waiting[max(start - _NEARBY, 0) : start])]
        here = self.by_scope.get((kind, own.shape, self.scope), [])
        for decision in here + [other for other in near if _nested(other.scope, self.scope)]:
            if id(decision) not in self.places:
                continue
            choices = decision.choices.where(decision.choices != ANY, own) if kind == TOP_K else decision.choices
            same = torch.equal(choices, own)
            apart = own.new_zeros(0) if same else distances(choices).abs()
            distance = float(apart.max()) / spread_of(values, is_ranked) if apart.numel() else 0.0
            is_flip = decision.scope == self.scope and int(apart.count_nonzero()) <= _SAME_DECISION * own.numel()
            if distance <= self.flip_limit or is_flip:
                self.cursors[kind, own.shape] = self.places.pop(id(decision)) + 1
                self.flips[self.scope] = max(
                    self.flips.get(self.scope, 0.0), math.inf if distance != distance else distance
                )
                follows = distance <= self.flip_limit or not self.only_ties
                return choices if follows and not same else own
        self.add(kind, own)
        return None


def _nested(first: str, second: str) -> bool:
    outer, inner = sorted((first, second), key=len)
    return outer != inner and (not outer or inner.startswith(outer + "."))
