"""The reference on the tokens that a server wrote. Those that it listed are classes, and all the rest is one more."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from zoo.models.batch import Batch, argument_names
from zoo.validate.core.reference import Reference
from zoo.validate.core.runtime import Setup, Tensors
from zoo.validate.servers.prompts import Prompt
from zoo.validate.servers.protocol import Reply
from zoo.validate.servers.tokens import Vocabulary, Written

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

    def under(self, variant: Variant, scored: Scored) -> torch.Tensor:
        """Its log-probabilities of the same classes."""
        return _in_classes(self._logprobs(scored.start, scored.written.ids, variant), scored.classes)

    def _read(self, prompt: Prompt, reply: Reply, start: list[int], written: Written) -> Scored:
        every = self._logprobs(start, written.ids, Variant())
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

    def _logprobs(self, start: list[int], ids: Sequence[int], variant: Variant) -> torch.Tensor:
        if not ids:
            return torch.zeros(0, 1, dtype=torch.float64)
        inputs: dict[str, Any] = {"input_ids": torch.tensor([[*start, *ids[:-1]]])}
        inputs |= {"logits_to_keep": len(ids)} if self._keeps_logits else {}
        with variant.mode:
            outputs = self.reference.original.run(
                Setup(Batch(inputs, 0), self.reference.weights | variant.weights)
            ).outputs
        return outputs["logits"][0, -len(ids) :].double().log_softmax(-1)


def _in_classes(every: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
    return _with_the_rest(every.gather(1, classes.clamp(min=0)), classes)


def _with_the_rest(logprobs: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
    listed = logprobs.clamp(min=_LOWEST).masked_fill(classes < 0, _LOWEST)
    rest = (1 - listed.exp().sum(1, keepdim=True)).clamp(min=0) + _LEAST_REST
    return torch.cat([listed, rest.log()], 1).log_softmax(1)
