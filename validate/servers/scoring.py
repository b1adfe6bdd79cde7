"""The reference on the tokens that a server wrote. Those that it listed are classes, and all the rest is one more."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from zoo.models.batch import Batch, argument_names
from zoo.validate.core.reference import Reference
from zoo.validate.core.runtime import Setup, Tensors
from zoo.validate.servers.prompts import Prompt
from zoo.validate.servers.protocol import Reply
from zoo.validate.servers.tokens import Vocabulary, Written

_ALIKE = 256  # tokens
_LEAST_REST, _LOWEST = 1e-5, -100.0  # Sums in float32 say nothing about less.


class Variant(NamedTuple):
    """Another way to run the reference."""

    weights: Tensors = {}  # noqa: RUF012
    mode: AbstractContextManager[Any] = nullcontext()


@dataclass(frozen=True, eq=False)
class Scored:
    prompt: Prompt
    prompt_tokens: int | None  # as the server counts them
    start: list[int]
    written: Written
    classes: torch.Tensor  # by place, the listed tokens, and then -1
    found: torch.Tensor  # the server's log-probabilities of them, and of the rest
    exact: torch.Tensor

    @property
    def places(self) -> torch.Tensor:
        """Those where the server listed a token that the model has."""
        return (self.classes >= 0).any(1)

    @property
    def positions(self) -> torch.Tensor:
        return len(self.start) + self.places.nonzero().flatten()

    @property
    def extra_tokens(self) -> int:
        return self.prompt_tokens - len(self.start) if self.prompt_tokens else 0

    def kl(self, exact: torch.Tensor | None = None, found: torch.Tensor | None = None) -> torch.Tensor:
        exact, found = self.exact if exact is None else exact, self.found if found is None else found
        return (exact.exp() * (exact - found)).sum(1).clamp(min=0).nan_to_num(math.inf, math.inf)[self.places]


class Scorer:
    def __init__(self, reference: Reference, module: torch.nn.Module, vocabulary: Vocabulary) -> None:
        self.reference, self.vocabulary = reference, vocabulary
        self._keeps_logits = "logits_to_keep" in argument_names(module)

    def scored(self, prompt: Prompt, reply: Reply) -> Scored:
        """Under the best reading, where several are right."""
        starts = [ids for ids in prompt.encodings if len(ids) == reply.prompt_tokens] or prompt.encodings[
            : 1 if reply.prompt_tokens else None
        ]
        readings = [self._read(prompt, reply, ids, one) for ids in starts for one in self.vocabulary.readings(reply)]
        return min(readings, key=lambda one: float(one.kl().mean().nan_to_num(math.inf)))

    def under(self, variant: Variant, texts: Sequence[Scored]) -> list[torch.Tensor]:
        """Its log-probabilities of the same classes. Texts of about one length share a pass."""
        found: dict[Scored, torch.Tensor] = {}
        for _, alike in groupby(texts, lambda text: len(text.start) // _ALIKE):
            group = list(alike)
            rows = self._logprobs([(one.start, one.written.ids) for one in group], variant)
            found |= {text: _in_classes(every, text.classes) for text, every in zip(group, rows, strict=True)}
        return [found[text] for text in texts]

    def _read(self, prompt: Prompt, reply: Reply, start: list[int], written: Written) -> Scored:
        (every,) = self._logprobs([(start, written.ids)], Variant())
        classes = torch.full((len(every), max(map(len, written.options), default=0)), -1)
        found = torch.zeros(classes.shape, dtype=torch.float64)
        for at, options in enumerate(written.options):
            for column, (candidates, logprob) in enumerate(options):
                if free := [one for one in candidates if one not in classes[at] and one < every.shape[1]]:
                    classes[at, column] = free[int((every[at, free] - logprob).abs().argmin())]
                    found[at, column] = logprob
        return Scored(
            prompt,
            reply.prompt_tokens,
            start,
            written,
            classes,
            _with_the_rest(found, classes),
            _in_classes(every, classes),
        )

    def _logprobs(self, texts: Sequence[tuple[list[int], list[int]]], variant: Variant) -> Iterator[torch.Tensor]:
        """Of each prompt's continuation. Padding at the end changes nothing before it."""
        tokens = pad_sequence([torch.tensor([*start, *ids[:-1]]) for start, ids in texts], batch_first=True)
        inputs: dict[str, Any] = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        if self._keeps_logits:
            inputs["logits_to_keep"] = tokens.shape[1] + 1 - min(len(start) for start, _ in texts)
        with variant.mode:
            setup = Setup(Batch(inputs, 0), self.reference.weights | variant.weights)
            logits = self.reference.original.run(setup).outputs["logits"]
        for row, (start, ids) in zip(logits, texts, strict=True):
            yield row[len(start) - 1 - tokens.shape[1] :][: len(ids)].double().log_softmax(-1)


def _in_classes(every: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
    return _with_the_rest(every.gather(1, classes.clamp(min=0)), classes)


def _with_the_rest(logprobs: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
    listed = logprobs.clamp(min=_LOWEST).masked_fill(classes < 0, _LOWEST)
    rest = (1 - listed.exp().sum(1, keepdim=True)).clamp(min=0) + _LEAST_REST
    return torch.cat([listed, rest.log()], 1).log_softmax(1)
