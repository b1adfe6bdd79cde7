"""The quality of a model that gives a distribution over tokens at each position."""

import math

import torch

from zoo.tasks.base import Scores, mean_of, top1_scores
from zoo.tasks.figures import KL, TOP1, Figure

GREEDY = "greedy text"
_SURPRISES = ("perplexity", "the original's perplexity")
_ROWS = 64  # at a time: a row has a value for each token of the vocabulary


def token_scores(
    found: torch.Tensor, exact: torch.Tensor, kept: torch.Tensor, next_tokens: torch.Tensor | None
) -> Scores:
    """Of logits by sample and position, at the positions that are `kept`."""
    parts = []
    for rows in kept.nonzero().split(_ROWS):
        where = tuple(rows.T)
        ours, theirs = exact[where].double().log_softmax(-1), found[where].double().log_softmax(-1)
        chances = ours.exp()
        part = {KL: (chances * (ours - theirs)).where(chances != 0, 0).sum(-1).clamp(min=0)}
        part |= top1_scores(theirs, ours)
        if next_tokens is not None:
            sides = zip(_SURPRISES, (theirs, ours), strict=True)
            part |= {name: -side.gather(1, next_tokens[where][:, None])[:, 0] for name, side in sides}
        parts.append(part)
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]} if parts else {}


def greedy_scores(found: torch.Tensor, exact: torch.Tensor, kept: torch.Tensor) -> Scores:
    """For each text that the original wrote: the share of it that the candidate writes too, before it first differs."""
    still_equal = ((found.argmax(-1) == exact.argmax(-1)) | ~kept).cumprod(1) * kept
    return {GREEDY: still_equal.sum(1) / kept.sum(1).clamp(min=1)}


def token_figures(scores: Scores) -> list[Figure]:
    figures = []
    if KL in scores:
        far = Figure("KL, 99th percentile", float(scores[KL].quantile(0.99)), "nats")
        figures += [mean_of(KL, scores[KL], "nats"), far, mean_of(TOP1, scores[TOP1], "share")]
    if GREEDY in scores:
        figures.append(mean_of(GREEDY, scores[GREEDY], "share"))
    for surprise in (mean_of(name, scores[name], "nats") for name in _SURPRISES if name in scores):
        perplexity = math.exp(min(surprise.value, 700))
        figures.append(Figure(surprise.name, perplexity, "perplexity", perplexity * (surprise.standard_error or 0)))
    return figures
