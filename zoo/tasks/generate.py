"""A language model that continues a text."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

import torch

from zoo.errors import BadInput, blaming, warn
from zoo.models.batch import Batch
from zoo.models.hard_texts import shipped_text
from zoo.tasks.base import Samples, Scores, Task, Tensors
from zoo.tasks.decoding import NoCache, greedy
from zoo.tasks.figures import Figure
from zoo.tasks.media.text import Text, joined, takes_tokens
from zoo.tasks.tokens import greedy_scores, token_figures, token_scores

TEST_TOKENS = 2048
WINDOW = 256
_PROMPT, _CONTINUED, _PROMPTS = 16, 16, 8
_CONTINUATIONS = "continuations"


class Generate(Task):
    name = "generate"
    has_classes = False

    def is_the_models(self) -> bool:
        return self.can_generate and takes_tokens(self.module) and not self.has_a_decoder

    def misfit(self) -> str | None:
        fits = self.is_the_models() if self.main_input else takes_tokens(self.module)
        return None if fits else "it is no language model with a decoder alone"

    @property
    def generates(self) -> bool:
        return True

    @cached_property
    def text(self) -> Text:
        return cast(Text, self.medium)

    def counted(self, names: Collection[str]) -> list[str]:
        return list(names)[:1]

    def tokens(self, count: int, seed: int) -> torch.Tensor:
        """A row of shipped text, which repeats if it must. Random ones where there is no tokenizer."""
        generator = torch.Generator().manual_seed(seed)
        if self.text.tokenizer is None:
            return torch.randint(self.text.vocabulary, (count,), generator=generator)
        every = self._encoded(shipped_text())
        return every[(torch.randint(len(every), (), generator=generator) + torch.arange(count)) % len(every)]

    def test_size(self, batches: int, available: int) -> int:
        """Lines are joined into windows of text, and a line may be one word."""
        return min(available, 4 * TEST_TOKENS) if self.main_input else super().test_size(batches, available)

    def test_samples(self, samples: Sequence[Any] | None, description: str, seed: int) -> Samples | None:
        if not self.main_input:
            return None  # Nothing says how long a text it takes.
        if self.text.tokenizer is None and samples is not None:
            raise BadInput(f"{self.model.record.name} has no tokenizer: give its token ids with --inputs FILE")
        length = self.input_shape[0] if self.input_shape else self.text.longest(WINDOW + 1)
        count = math.ceil(TEST_TOKENS / max(length - 1, 1))
        if self.text.tokenizer is None:
            every, kind, source = self.tokens(count * length, seed), "noise", "noise"
        elif samples is None:
            every, kind, source = self._encoded(shipped_text()), "text", "shipped text"
        else:
            every, kind, source = self._encoded(joined(samples)), "data", description
        length = min(length, len(every))
        count = min(count, len(every) // length)
        windows = torch.stack([every[int(at) :][:length] for at in torch.linspace(0, len(every) - length, count)])
        if (predicted := count * (length - 1)) < 0.9 * TEST_TOKENS:
            warn(f"quality is measured on only {predicted} tokens. With {TEST_TOKENS:,} it would be more exact")
        pieces = [self.text.of_tensor(rows, kind) for rows in windows.split(max(2 * WINDOW // length, 1))]
        return Samples([*pieces, *self._continued(windows)], f"{predicted:,} tokens of {source}")

    def scores(self, found: Tensors, exact: Tensors, piece: Batch) -> Scores:
        (name, wanted), tokens = next(iter(exact.items())), next(iter(piece.tensors.values()))
        if wanted.ndim != 3 or wanted.shape[:2] != tokens.shape:
            return {}
        kept = torch.ones_like(tokens, dtype=torch.bool) if piece.kept is None else piece.kept
        if piece.kind == _CONTINUATIONS:
            kept[:, : _PROMPT - 1] = False
            return greedy_scores(found[name], wanted, kept)
        has_next = kept & torch.cat([kept[:, 1:], torch.zeros_like(kept[:, :1])], 1)
        return token_scores(found[name], wanted, has_next, tokens.roll(-1, 1).long())

    def figures(self, scores: Scores) -> list[Figure]:
        return token_figures(scores)

    def _encoded(self, text: str) -> torch.Tensor:
        return torch.tensor(self.text.tokenizer(text, verbose=False)["input_ids"])

    def _continued(self, windows: torch.Tensor) -> list[Batch]:
        """Prompts with the model's own greedy text after them."""
        if self.text.tokenizer is None or self.input_shape or windows.shape[1] < _PROMPT + _CONTINUED:
            return []
        prompts = windows[:_PROMPTS, :_PROMPT]
        with blaming(f"{self.model.record.name} can't generate"), torch.no_grad():
            try:
                written = self.generating(
                    None, partial(greedy, prompts=prompts, mask=torch.ones_like(prompts), steps=_CONTINUED - 1)
                )
            except NoCache:
                return []
        return [replace(self.text.of_tensor(written.tokens, ""), kind=_CONTINUATIONS)]
