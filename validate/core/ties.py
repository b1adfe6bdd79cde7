"""Outputs that are decisions, such as an argmax or rounded pixels. The reference takes the candidate's at near ties."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

_PICKS = ("argmax", "argmin", "max", "min")
_ORDERS = ("argsort", "sort", "topk")
_ROUNDINGS = ("round", "floor", "ceil", "trunc")
_CASTS = ("to", "type", "byte", "char", "short", "int", "long")
_COMPARISONS = ("gt", "ge", "lt", "le")
DECIDING = {*_PICKS, *_ORDERS, *_ROUNDINGS, *_CASTS, *_COMPARISONS}


@dataclass(frozen=True)
class Ties:
    outputs: Sequence[torch.Tensor]  # the candidate's integers and booleans
    margin: float  # as a share of the largest score

    def followed(self, name: str, function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
        result, scores = function(*args, **kwargs), args[0].detach()
        own = result[1] if isinstance(result, tuple) else result
        is_a_decision = isinstance(own, torch.Tensor) and (name in _ROUNDINGS or not own.is_floating_point())
        for given in (one for one in self.outputs if is_a_decision and one.numel() == own.numel() > 0):
            near = self.margin * float(scores.where(scores.isfinite(), 0).abs().max())
            theirs = given.reshape(own.shape).to(own.dtype)
            chosen = theirs.where(_distances(name, scores, own, theirs, args, kwargs) <= near, own)
            if not torch.equal(chosen, own):
                return type(result)((result[0], chosen)) if isinstance(result, tuple) else _in_place_of(own, chosen)
        return result


def _in_place_of(own: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    own.detach().copy_(chosen)
    return own


def _distances(
    name: str, scores: torch.Tensor, own: torch.Tensor, theirs: torch.Tensor, args: Any, kwargs: Mapping[str, Any]
) -> torch.Tensor:
    if name in _COMPARISONS:
        return (scores - (args[1] if args[1:] else kwargs["other"])).abs()
    if name not in (*_PICKS, *_ORDERS):
        edge = (scores - 0.5 * (name == "round")).round() + 0.5 * (name == "round")
        is_beside = ((theirs.double() - edge).abs() <= 1) & ((theirs.double() - own.double()).abs() == 1)
        return (scores - edge).abs().where(is_beside, torch.inf)
    given = args[1 + (name == "topk") :]
    axis = given[0] if given else kwargs.get("dim", kwargs.get("axis", None if name in _PICKS else -1))
    scores, axis = (scores.flatten(), 0) if axis is None else (scores, axis)
    shape = [*scores.shape]
    shape[axis] = -1
    is_valid = (theirs >= 0) & (theirs < scores.shape[axis])
    ours, others = (scores.gather(axis, side.where(is_valid, 0).reshape(shape)) for side in (own, theirs))
    return (ours - others).abs().reshape(own.shape).where(is_valid, torch.inf)
