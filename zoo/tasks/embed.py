"""A vector for each text, image or sound."""

from collections.abc import Collection
from functools import cached_property
from typing import ClassVar

import torch

from zoo.errors import Unavailable, warn
from zoo.models.batch import Batch
from zoo.models.sentence_steps import SentenceSteps, UnknownStep, lists_steps
from zoo.tasks.base import Scores, Task, Tensors, mean_of
from zoo.tasks.figures import COSINE, Figure
from zoo.tasks.media.text import takes_tokens

SENTENCE, TOKENS, POOLED = "sentence_embedding", "last_hidden_state", "pooler_output"
_MEAN = SentenceSteps(("mean",))


class Embed(Task):
    name = "embed"
    has_classes = False
    aliases: ClassVar[dict[str, str]] = {"token_embeddings": TOKENS}
    needs_every_output = False

    def is_the_models(self) -> bool:
        if not self.main_input or self.has_a_decoder or hasattr(self.module, "get_text_features"):
            return False
        is_bare = getattr(self.module, "base_model", None) is self.module and self.class_names[0].endswith("Model")
        return (is_bare and not self.can_generate) or (takes_tokens(self.module) and lists_steps(self.model.record))

    def misfit(self) -> str | None:
        has_head = self.main_input and not self.is_the_models()
        return "it is not an encoder by itself. Give the encoder as the model" if has_head else None

    @cached_property
    def steps(self) -> SentenceSteps | None:
        """The model's own. Without any, the mean of the tokens is the usual choice, but only if the user says so."""
        if not (self.main_input and takes_tokens(self.module)):
            return None
        try:
            return SentenceSteps.of(self.model.record) or (_MEAN if self.was_asked else None)
        except (UnknownStep, Unavailable) as error:
            if isinstance(error, Unavailable) and lists_steps(self.model.record):
                raise
            warn(f"{self.model.record.name} gets no {SENTENCE}, and is measured by the mean of its tokens: {error}")
            return None

    def own_weights(self) -> tuple[torch.Tensor, ...]:
        return self.steps.weights if self.steps else ()

    def counted(self, names: Collection[str]) -> list[str]:
        # A text model's pooler is left over from pretraining. An image model's output there is its embedding.
        wanted = (TOKENS, SENTENCE) if takes_tokens(self.module) else (TOKENS, POOLED)
        return [name for name in wanted if name in names] or list(names)[:1]

    def derived(self, outputs: Tensors, batch: Batch) -> Tensors:
        if self.steps is None or TOKENS not in outputs:
            return {}
        return {SENTENCE: self.steps(outputs[TOKENS], batch.inputs.get("attention_mask"))}

    def scores(self, found: Tensors, exact: Tensors, piece: Batch) -> Scores:
        name = next((name for name in (SENTENCE, POOLED, TOKENS) if name in exact), next(iter(exact)))

        def pooled(values: torch.Tensor) -> torch.Tensor:
            if values.ndim != 3:
                return values.double().reshape(len(values), -1)
            mask = piece.inputs.get("attention_mask")
            mask = mask if mask is not None and mask.shape == values.shape[:2] else None
            return ((name == TOKENS and self.steps) or _MEAN)(values.double(), mask)

        return {COSINE: torch.cosine_similarity(pooled(found[name]), pooled(exact[name]), eps=1e-30)}

    def figures(self, scores: Scores) -> list[Figure]:
        lowest = Figure("lowest cosine", float(scores[COSINE].min()), "cosine")
        return [mean_of(COSINE, scores[COSINE], "cosine"), lowest]
