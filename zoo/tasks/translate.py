"""An encoder reads a text, and a decoder writes another."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from zoo.errors import BadInput, blaming
from zoo.models.batch import Batch
from zoo.tasks.base import Scores, Task, Tensors
from zoo.tasks.decoding import greedy
from zoo.tasks.figures import Figure
from zoo.tasks.media.text import takes_tokens
from zoo.tasks.tokens import greedy_scores, token_figures, token_scores

DECODED = "decoder_input_ids"
_WRITTEN = 20


class Translate(Task):
    name = "translate"
    has_classes = False

    def is_the_models(self) -> bool:
        return self.generates and takes_tokens(self.module)

    def misfit(self) -> str | None:
        return None if self.is_the_models() else "it has no text encoder with a decoder that writes"

    @property
    def generates(self) -> bool:
        return self.can_generate and self.has_a_decoder

    @property
    def first_token(self) -> int:
        starts = (self._setting(f"{name}_token_id") for name in ("decoder_start", "bos", "pad"))
        return next((int(start) for start in starts if start is not None), 0)

    def batch_of(self, samples: Sequence[Any], kind: str) -> Batch:
        """The decoder is given what the model itself writes."""
        prefix = self._prefix if kind == "sentences" else ""  # A user's lines bring their own.
        source = self.medium.encode([prefix + line for line in samples] if prefix else samples, kind)
        if not self.generates:
            return self.completed(source)
        start = torch.full((source.size, 1), self.first_token)
        steps = min(_WRITTEN, self.longest_answer) - 1
        try:
            with blaming(f"{self.model.record.name} can't generate"), torch.no_grad():
                work = partial(greedy, prompts=start, mask=torch.ones_like(start), steps=steps)
                written = self.generating(source, work)
        except BadInput:  # Its cache has other conventions. If it does not run at all, the validation says so.
            return self.completed(source)
        return replace(source, inputs=source.inputs | {DECODED: written.tokens})

    @property
    def longest_answer(self) -> int:
        config = getattr(self.config, "decoder", self.config)
        limits = (getattr(config, name, None) for name in ("max_target_positions", "max_position_embeddings"))
        return next(filter(None, limits), _WRITTEN)

    def counted(self, names: Collection[str]) -> list[str]:
        return list(names)[:1]

    def scores(self, found: Tensors, exact: Tensors, piece: Batch) -> Scores:
        (name, wanted), tokens = next(iter(exact.items())), piece.inputs.get(DECODED)
        if tokens is None or wanted.shape[:-1] != tokens.shape or name.startswith("encoder_"):
            return {}
        ends = torch.isin(tokens, torch.tensor(self._setting("eos_token_id") or []))
        ends[:, 0] = False  # Some models start with the token that ends a text.
        kept = (ends.cumsum(1) == 0) & (True if piece.kept is None else piece.kept)
        is_own_text = piece.kind not in ("noise", "inputs")
        return token_scores(found[name], wanted, kept, None) | (
            greedy_scores(found[name], wanted, kept) if is_own_text else {}
        )

    def figures(self, scores: Scores) -> list[Figure]:
        return token_figures(scores)

    @property
    def _prefix(self) -> str:
        """T5 is told its task in words."""
        tasks = getattr(self.config, "task_specific_params", None) or {}
        return next((given.get("prefix", "") for name, given in tasks.items() if name.startswith("translation")), "")

    def _setting(self, name: str) -> Any:
        found = (getattr(config, name, None) for config in (self.config, getattr(self.config, "decoder", None)))
        return next((value for value in found if value is not None), None)
