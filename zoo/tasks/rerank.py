"""One score for a query and a passage together. What counts is the order of a query's passages."""

from collections.abc import Sequence
from typing import Any

from zoo.models.batch import Batch
from zoo.tasks.base import Samples, Scores, Tensors, mean_of
from zoo.tasks.classify import Classify
from zoo.tasks.figures import RANKING, Figure
from zoo.tasks.media.text import Text

_PASSAGES, _QUERIES = 8, 16
_APART = 0.1  # standard deviations. Closer scores are a tie.


class Rerank(Classify):
    name = "rerank"

    def is_the_models(self) -> bool:
        scores_a_text = any(name.endswith("ForSequenceClassification") for name in self.class_names)
        return scores_a_text and self.config.num_labels == 1

    def misfit(self) -> str | None:
        return None if self.is_the_models() else "it is no sequence classifier with one score"

    def test_samples(self, samples: Sequence[Any] | None, description: str, seed: int) -> Samples | None:
        """Each line is a query, and its passages are other lines with less and less of its words."""
        lines, description = (samples, description) if samples else self.shipped("test")
        if not (lines and isinstance(self.medium, Text)):
            return None
        pieces = []
        for at, query in enumerate(lines[:_QUERIES]):
            words = query.split()
            passages = [
                " ".join([*words[: len(words) * step // (_PASSAGES - 1)], lines[(at + 1 + step) % len(lines)]])
                for step in range(_PASSAGES)
            ]
            pieces.append(self.medium.pairs([query] * _PASSAGES, passages))
        return Samples(pieces, f"{_PASSAGES} passages for each of {description}")

    def scores(self, found: Tensors, exact: Tensors, piece: Batch) -> Scores:
        theirs, ours = (next(iter(side.values())).double().flatten() for side in (found, exact))
        gaps = ours[:, None] - ours
        is_ordered = gaps > _APART * ours.std()
        return {RANKING: (theirs[:, None] > theirs)[is_ordered]} if is_ordered.any() else {}

    def figures(self, scores: Scores) -> list[Figure]:
        return [mean_of(RANKING, scores[RANKING], "share")]

    def outweighs_decibels(self, figures: Sequence[Figure], scores: Scores) -> bool:
        return bool(figures)
