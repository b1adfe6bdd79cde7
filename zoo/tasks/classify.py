"""A score for each class: of an image, a text, a sound, or each token."""

from collections.abc import Collection, Iterator, Sequence

from zoo.models.batch import Batch
from zoo.tasks.base import Scores, Task, Tensors, where_it_counts
from zoo.tasks.figures import TOP1, Figure
from zoo.tasks.media.text import Text, shipped_sentences

_HEADS = ("Classification", "ForMaskedLM", "ForQuestionAnswering")
_CLASSES = "classes"


class Classify(Task):
    name = "classify"

    def is_the_models(self) -> bool:
        record = self.model.record
        is_of_imagenet = record.library in ("timm", "torchvision") and record.preprocessing is not None
        return is_of_imagenet or any(head in name for name in self.class_names for head in _HEADS)

    def misfit(self) -> str | None:
        return "its class has no head for that" if self.main_input and not self.is_the_models() else None

    def other_batches(self, first: Batch) -> Iterator[tuple[str, Batch]]:
        """Rerankers, entailment and question answering read two texts, whose second has its own token type."""
        yield from super().other_batches(first)
        if isinstance(self.medium, Text) and self.medium.tokenizer is not None and first.kind != "inputs":
            lines = shipped_sentences()
            yield "pairs of sentences", self.medium.pairs(lines[:2], lines[2:4])

    def counted(self, names: Collection[str]) -> list[str]:
        return [name for name in names if name in ("logits", "start_logits", "end_logits")] or list(names)[:1]

    def scores(self, found: Tensors, exact: Tensors, piece: Batch) -> Scores:
        if scores := super().scores(found, exact, piece):
            name, wanted = next(iter(exact.items()))
            scores[_CLASSES] = where_it_counts(wanted.double().argmax(-1), name, wanted, piece)
        return scores

    def figures(self, scores: Scores) -> list[Figure]:
        return super().figures({name: values for name, values in scores.items() if name == TOP1})

    def outweighs_decibels(self, figures: Sequence[Figure], scores: Scores) -> bool:
        """Agreement says little when the model always picks one class."""
        return bool(figures) and len(scores[_CLASSES].unique()) > 1
