"""Generates a token at a time with a cache, the same way for a module and for any runtime."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn

from zoo.errors import BadInput
from zoo.models.batch import Batch, argument_names, named_outputs, takes_any_keyword

_CACHE_KEYWORDS = ("cache", "past_key_values")  # transformers has used both


class Decoder(Protocol):
    """One generation. It keeps its own cache, and for an encoder and a decoder, what the encoder gave."""

    def __call__(self, tokens: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """The logits of the new tokens. `mask` covers the earlier ones too."""


class NoCache(BadInput):
    """The model or graph can't be run that way, for the reason given."""


class LostCache(NoCache):
    """It has an argument for a cache, and returns none."""


@dataclass(frozen=True)
class Generated:
    tokens: torch.Tensor  # the prompts, and all that was fed after them
    mask: torch.Tensor
    logits: torch.Tensor  # for each of those tokens


Generating = Callable[[Batch | None, Callable[[Decoder], Generated]], Generated]  # the encoder's inputs, and the work


def positions_in(mask: torch.Tensor) -> torch.Tensor:
    return (mask.cumsum(1) - 1).clamp(min=0)


def greedy(decoder: Decoder, prompts: torch.Tensor, mask: torch.Tensor, steps: int, chunk: int = 0) -> Generated:
    """The last `chunk` tokens of the prompts are fed by themselves, as the next turn of a chat is."""
    tokens, fed, logits = prompts, 0, list[torch.Tensor]()
    length = prompts.shape[1]
    for end in sorted({length - chunk, *range(length, length + steps + 1)}):
        if end > length:
            tokens = torch.cat([tokens, logits[-1][:, -1:].argmax(-1)], 1)
            mask = torch.cat([mask, torch.ones_like(mask[:, :1])], 1)
        logits.append(decoder(tokens[:, fed:end], mask[:, :end], positions_in(mask)[:, fed:end]))
        fed = end
    return Generated(tokens, mask, torch.cat(logits, 1))


class ModuleDecoder:
    """For modules that follow transformers' conventions. `source` holds the encoder's inputs, if there is one."""

    def __init__(self, module: nn.Module, source: Batch | None, call: Callable[[Batch], Any] | None = None) -> None:
        arguments, passes_on = argument_names(module), takes_any_keyword(module)
        self.source, self.call = source, call or (lambda batch: batch.feed(module))
        self.keyword, self.takes_positions = cache_keyword(module), "position_ids" in arguments or passes_on
        self.counts_positions = hasattr(module, "base_model_prefix")  # transformers' models, from their cache
        self.cache: Any = None
        self.encoded: Any = None
        if not (self.keyword or passes_on):
            raise NoCache("the model takes no cache")
        self.fixed = {"use_cache": True} if "use_cache" in arguments or passes_on or hasattr(module, "config") else {}

    def __call__(self, tokens: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        inputs: dict[str, Any] = {"input_ids": tokens, "attention_mask": mask}
        if self.source:
            inputs = self.source.inputs | {"decoder_input_ids": tokens, "encoder_outputs": self.encoded}
        elif self.takes_positions and not (self.counts_positions and mask.all()):
            inputs["position_ids"] = positions
        earlier = {} if self.cache is None else {str(self.keyword): self.cache}
        result = self.call(Batch(inputs | earlier | self.fixed, 0))
        returned = [name for name in (result if isinstance(result, Mapping) else ()) if name in _CACHE_KEYWORDS]
        if not returned:
            raise (LostCache if self.keyword else NoCache)("the model returns no cache")
        self.keyword, self.cache = self.keyword or returned[0], result[returned[0]]
        if self.source and self.encoded is None:
            from transformers.modeling_outputs import BaseModelOutput

            self.encoded = BaseModelOutput(result["encoder_last_hidden_state"])
            self.encoded.attention_mask = None  # Some encoders return the mask of their shorter sequence.
        return next(iter(named_outputs(result).values())).detach().cpu()


def cache_keyword(module: nn.Module) -> str | None:
    return next((name for name in _CACHE_KEYWORDS if name in argument_names(module)), None)
