"""Text, through the model's own tokenizer, or random token ids where it has none."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from zoo.errors import BadInput, blaming
from zoo.models.batch import Batch
from zoo.options.shared import MOST_SAMPLES
from zoo.tasks.media.base import SAMPLES, Axes, Medium, first_layer_of

_RANDOM_TOKENS, _CHARACTERS = 16, 256
_USUAL_LENGTH, _PAIRED_CHARACTERS = 128, 4096
# A tokenizer takes a hundred times its text in memory, and aborts the process where there is none.
_LONGEST, _MOST_TOKENS, _MOST_BYTES = 2**17, 2**21, 2**28
_TOKEN_CHARACTERS, _MOST_CHARACTERS = 32, 2**21  # that a tokenizer gets: for each token wanted, and at a time


def takes_tokens(module: nn.Module) -> bool:
    main_input = getattr(module, "main_input_name", None)
    return main_input == "input_ids" if main_input else isinstance(first_layer_of(module), nn.Embedding)


def most_positions(config: Any) -> int | None:
    """RoBERTa's kind counts from behind its padding token. XLNet says -1 for no limit."""
    config = config.get_text_config() if hasattr(config, "vision_config") else config
    stated = getattr(config, "max_position_embeddings", None) or 0
    is_offset = re.search("roberta|camembert|longformer|mpnet|xmod", getattr(config, "model_type", ""))
    return int(stated) - 2 * bool(is_offset) if stated > 0 else None


def shipped_sentences() -> list[str]:
    return (SAMPLES / "sentences.txt").read_text(encoding="utf-8").splitlines()


def joined(lines: Sequence[str]) -> str:
    """As one text for a tokenizer. Where that would be too long, each line gives its start."""
    share = _MOST_CHARACTERS // len(lines) if sum(map(len, lines)) > _MOST_CHARACTERS else None
    return "\n".join(line[:share] for line in lines)


class Text(Medium):
    noun, shipped_kind = "lines of text", "sentences"
    where = " in .txt files"
    most_samples = MOST_SAMPLES

    @cached_property
    def tokenizer(self) -> Any:
        return self.model.companion("tokenizer")

    @property
    def vocabulary(self) -> int:
        if not self.main_input:
            return int(cast(nn.Embedding, first_layer_of(self.module)).num_embeddings)
        with suppress(NotImplementedError, AttributeError):
            return len(cast(Any, self.module).get_input_embeddings().weight)
        return int(getattr(self.config.get_text_config(), "vocab_size", _CHARACTERS))

    def longest(self, wanted: int) -> int:
        return min(wanted, most_positions(self.config) or wanted)

    def check_size(self, count: int) -> None:
        length = math.prod(self.asked_shape or (self.longest(_USUAL_LENGTH) if self.tokenizer else _RANDOM_TOKENS,))
        if length > _LONGEST or count * length > _MOST_TOKENS:
            raise BadInput(
                f"{count} texts of up to {length} tokens are past the limit of {_LONGEST:,} tokens in a text, "
                f"or of {_MOST_TOKENS:,} in a batch. Give a smaller --batch-size or --input-shape."
            )

    def check_files(self, paths: Sequence[Path]) -> None:
        if (size := sum(path.stat().st_size for path in paths if path.suffix.lower() == ".txt")) > _MOST_BYTES:
            raise BadInput(f"--data has {size:,} bytes of text, past the limit of {_MOST_BYTES:,}. Give a part of it.")

    def samples_in(self, path: Path) -> list[Any]:
        if path.suffix.lower() != ".txt":
            return []
        with blaming(f"can't read {path} as UTF-8 text"):
            return [line for line in map(str.strip, path.read_text("utf-8-sig").splitlines()) if line]

    def shipped(self, purpose: str) -> tuple[list[Any], str]:
        every = shipped_sentences() if self.tokenizer is not None else []
        lines = [line for at, line in enumerate(every) if (at % 4 == 0) == (purpose == "test")]
        return lines, f"{len(lines)} {'other ' * (purpose != 'test')}shipped sentences"

    def encode(self, samples: Sequence[Any], kind: str) -> Batch:
        if self.tokenizer is None:
            raise BadInput(f"{self.model.record.name} has no tokenizer: give its token ids with --inputs FILE")
        if self.asked_shape and len(self.asked_shape) != 1:
            raise BadInput("for a text model, --input-shape is one number: the length in tokens")
        length = self.asked_shape[0] if self.asked_shape else self.longest(_USUAL_LENGTH)
        padding = "max_length" if self.asked_shape else "longest"
        kept = min(max(_TOKEN_CHARACTERS * length, 4096), _MOST_CHARACTERS)
        lines = [line[-kept:] if self.tokenizer.truncation_side == "left" else line[:kept] for line in samples]
        step, rows = _MOST_CHARACTERS // kept, []
        for at in range(0, len(lines), step):
            part = self.tokenizer(lines[at : at + step], truncation=True, max_length=length)
            rows += [dict(zip(part, row, strict=True)) for row in zip(*part.values(), strict=True)]
        padded = self.tokenizer.pad(rows, padding, length if self.asked_shape else None, return_tensors="pt")
        return self.of_encoded(padded, kind)

    def pairs(self, first: Sequence[str], second: Sequence[str]) -> Batch:
        sides = ([line[:_PAIRED_CHARACTERS] for line in side] for side in (first, second))
        length = self.asked_shape[0] if self.asked_shape else self.longest(_USUAL_LENGTH)
        padding = "max_length" if self.asked_shape else "longest"
        encoded = self.tokenizer(*sides, truncation=True, max_length=length, padding=padding, return_tensors="pt")
        return self.of_encoded(encoded, self.shipped_kind)

    def own_shape(self) -> tuple[int, ...]:
        return (self.longest(_RANDOM_TOKENS),)

    def noise(self, size: int, seed: int) -> Batch:
        generator = torch.Generator().manual_seed(seed)
        return self.of_tensor(torch.randint(self.vocabulary, (size, *self.shape), generator=generator), "noise")

    def of_tensor(self, tensor: torch.Tensor, kind: str) -> Batch:
        batch = super().of_tensor(tensor, kind)
        if self.main_input:
            batch.inputs["attention_mask"] = torch.ones_like(tensor)
        return batch

    def axes(self, batch: Batch) -> Axes:
        rows = {name: held for name, held in batch.tensors.items() if held.ndim == 2 and len(held) == batch.size}
        return {name: {1: "sequence"} for name in rows}
