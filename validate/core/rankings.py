"""Operators that choose by score: a top-k, a maximum along an axis, a sort, and non-maximum suppression."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

TOP_K, ORDER, KEPT_BOXES = "topk", "order", "boxes"
# The arguments after the input.
_ALONG_AN_AXIS = {
    "topk": ("k", "dim", "largest", "sorted"),
    **dict.fromkeys(("sort", "argsort"), ("dim",)),
    **dict.fromkeys(("max", "min", "argmax", "argmin", "amax", "amin"), ("dim", "keepdim")),
}
RANKINGS = {*_ALONG_AN_AXIS, "nms"}
OF_INFERENCE_TOO = RANKINGS - {"amax", "amin"}  # Their choices change the outputs, and not just a gradient.


@dataclass(frozen=True)
class Ranking:
    kind: str
    choices: torch.Tensor  # with the scores' number of axes
    scores: torch.Tensor
    result: Any
    axis: int = 0
    is_sorted: bool = True
    may_be_the_answer: bool = False  # as an argmax may, whose scores then get no other check

    def within(self, theirs: torch.Tensor, margin: float) -> torch.Tensor:
        """The other side's choices, in the rows where all lie this share of the largest score from a tie."""
        largest = self.scores.detach().nan_to_num(0, 0, 0).abs().max()
        return theirs.where(
            (self.distances(theirs).abs() <= margin * largest).all(self.axis, keepdim=True), self.choices
        )

    def distances(self, theirs: torch.Tensor) -> torch.Tensor:
        """Between the scores of each choice and of the other side's."""
        sides = (self._at(one).detach() for one in (self.choices, theirs))
        ours, others = sides if self.is_sorted else (side.sort(self.axis)[0] for side in sides)
        return (ours - others).where(ours != others, 0)

    def following(self, chosen: torch.Tensor) -> Any:
        if isinstance(self.result, tuple):
            return type(self.result)((self._at(chosen).view(self.result[0].shape), chosen.view(self.result[1].shape)))
        return (self._at(chosen) if self.result.is_floating_point() else chosen).view(self.result.shape)

    def _at(self, choices: torch.Tensor) -> torch.Tensor:
        return self.scores.gather(self.axis, choices.clamp(0, self.scores.shape[self.axis] - 1))


@dataclass(frozen=True, kw_only=True)
class _Suppression(Ranking):
    """Its choices are the boxes that it keeps, and then -1."""

    boxes: torch.Tensor
    most_overlap: float

    def distances(self, theirs: torch.Tensor) -> torch.Tensor:
        """How far the other side's boxes are from being a right answer: in their order, or in their overlaps."""
        from torchvision.ops import box_iou

        kept, scores, spread = self.following(theirs), self.scores.detach(), spread_of(self.scores, is_ranked=True)
        if not len(kept):
            return scores.new_full((1,), torch.inf)
        beyond = (box_iou(self.boxes[kept], self.boxes).detach().nan_to_num(0) - self.most_overlap) * spread
        needless = torch.maximum(-beyond, scores - scores[kept, None]).amin(0).index_fill(0, kept, 0)
        return torch.stack(
            [beyond[:, kept].triu(1).max(), needless.max(), (scores[kept] - scores[kept].cummin(0)[0]).max()]
        ).clamp(min=0)

    def following(self, chosen: torch.Tensor) -> torch.Tensor:
        return chosen[chosen >= 0]


def ranking_of(name: str, result: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Ranking | None:
    if not (scores := args[0]).ndim or not scores.numel() or scores.is_nested or "out" in kwargs:
        return None
    if name == "nms":
        if len(args) != 3:
            return None
        kept = torch.cat([result, result.new_full((len(scores) - len(result),), -1)])
        return _Suppression(KEPT_BOXES, kept, args[1], result, boxes=scores, most_overlap=args[2])
    given = dict(zip(_ALONG_AN_AXIS[name], args[1:], strict=False)) | dict(kwargs)
    axis = given.get("dim", given.get("axis", -1 if name in ("topk", "sort", "argsort") else None))
    if type(axis) is not int:  # It is over the whole, or between two tensors.
        return None
    choices = result[1] if isinstance(result, tuple) else result
    if choices.is_floating_point():
        choices = getattr(scores.detach(), f"arg{name[1:]}")(axis, keepdim=True)
    choices = choices if choices.ndim == scores.ndim else choices.unsqueeze(axis)
    kind = ORDER if "sort" in name else TOP_K
    return Ranking(kind, choices, scores, result, axis, given.get("sorted", True), may_be_the_answer=name != TOP_K)


def spread_of(values: torch.Tensor, is_ranked: bool = False) -> float:
    """Scores may all be the same but for rounding, so their size counts too."""
    values = values.detach()[values.isfinite()] if is_ranked else values.detach()
    spread = float(values.std()) if values.numel() > 1 else 1.0
    spread = max(spread, float(values.abs().max()) / 1000) if is_ranked and values.numel() else spread
    return spread if spread > 0 else 1.0
