"""The tasks of a graph with no source. Its inputs and outputs are all that says what it is for."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import torch

from zoo.errors import BadInput
from zoo.models.batch import Batch
from zoo.models.onnx.model import Signature
from zoo.tasks.base import BATCH_SIZE, Samples, Task
from zoo.tasks.classify import Classify
from zoo.tasks.embed import SENTENCE, TOKENS, Embed
from zoo.tasks.generate import Generate
from zoo.tasks.media import audio
from zoo.tasks.media.base import Medium
from zoo.tasks.media.images import Images
from zoo.tasks.media.text import Text
from zoo.tasks.signatures import BRANCH, PAST, PRESENT, Filling, follows_from_tokens


class _Declared(Medium):
    """A medium whose shape is the graph's to say, unless a processor does."""

    @property
    def filling(self) -> Filling:
        return Filling(self.model.record.name, cast(Signature, self.module).inputs)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return self.filling.sample_shape(self.asked_shape or self.own_shape())

    def own_shape(self) -> tuple[int, ...] | None:
        with suppress(BadInput):
            return self.filling.sample_shape(None)
        return None

    def of_tensor(self, tensor: torch.Tensor, kind: str) -> Batch:
        first = self.filling.first
        return self.of_encoded({self.main_input or (first.name if first else ""): tensor}, kind)

    def of_encoded(self, encoded: Any, kind: str) -> Batch:
        known = {name: held for name, held in encoded.items() if name in self.filling.inputs}
        inputs = self.filling.filled(known, len(next(iter(encoded.values()))), seed=0)
        return Batch(inputs, 0 if self.main_input else len(inputs), None, kind)


class _Images(_Declared, Images):
    def own_shape(self) -> tuple[int, ...] | None:
        return super().own_shape() or (self.pixel_shape() if self.processor is not None else None)

    def shipped(self, purpose: str) -> tuple[list[Any], str]:
        first = self.filling.first
        return super().shipped(purpose) if first and first.dtype.kind == "f" else ([], "")


class _Text(_Declared, Text):  # type: ignore[misc]
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.asked_shape = self.asked_shape or self.own_shape()

    @property
    def vocabulary(self) -> int:
        return int(self.config.vocab_size)

    def noise(self, size: int, seed: int) -> Batch:
        filling, chance = self.filling, torch.Generator().manual_seed(seed)
        tokens = replace(filling.inputs["input_ids"], rows=self.vocabulary)
        return self.of_tensor(filling.noise(tokens, (size, *self.shape), chance), "noise")


class _Audio(_Declared, audio.Audio):
    pass


class OfAGraph(Task):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.signature = cast(Signature, self.module)
        first = next((one.shape for one in self.signature.inputs.values() if one.shape), None)
        self.batch_size = first[0] if first and isinstance(first[0], int) else BATCH_SIZE

    def misfit(self) -> str | None:
        return None

    @cached_property
    def medium(self) -> _Declared:
        kind = _Text if self.main_input == "input_ids" else _Audio if self.main_input in audio.INPUTS else _Images
        return kind(self.model, self.input_shape)

    def noise(self, size: int, seed: int) -> Batch:
        if isinstance(self.medium, Text):
            return self.medium.noise(size, seed)
        filling, known = self.medium.filling, {}
        if (first := filling.first) and first.shape != ():
            rows = first.shape[0] if first.shape and isinstance(first.shape[0], int) else size
            known[first.name] = filling.noise(first, (rows, *self.medium.shape), torch.Generator().manual_seed(seed))
        inputs = filling.filled(known, size, seed + 1)
        return Batch(inputs, 0 if self.main_input else len(inputs), None, "noise")

    def default_batch(self, size: int, seed: int) -> Batch | None:
        return None if isinstance(self.medium, Images) else super().default_batch(size, seed)

    def test_samples(self, samples: Sequence[Any] | None, description: str, seed: int) -> Samples | None:
        """Noise comes in batches of a size that the graph takes."""
        found = super().test_samples(samples, description, seed)
        count = -(-4 * BATCH_SIZE // self.batch_size)
        pieces = [] if found else [self.noise(self.batch_size, seed + at) for at in range(count)]
        return found or Samples(pieces, f"{count * self.batch_size} samples of noise")

    def completed(self, batch: Batch) -> Batch:
        return batch

    def as_given(self, batch: Batch) -> Batch:
        known = batch.inputs | ({"labels": batch.labels} if "labels" in self.signature.inputs else {})
        if unknown := [name for name in known if name not in self.signature.inputs]:
            raise BadInput(
                f"{self.model.record.name} has no input {unknown[0]}. It takes {self.medium.filling.described}."
            )
        inputs = self.medium.filling.filled({name: held for name, held in known.items() if held is not None}, 0, None)
        return replace(batch, inputs=inputs, positional=0 if self.main_input else len(inputs))

    def other_batches(self, first: Batch) -> Iterator[tuple[str, Batch]]:
        """Two kinds of token, and a step of decoding on the cache that the first batch leaves."""
        types = first.inputs.get("token_type_ids")
        if isinstance(types, torch.Tensor) and types.ndim == 2 and not types.any():
            second = (torch.arange(types.shape[1]) >= types.shape[1] // 2).expand(types.shape).to(types.dtype)
            yield "token_type_ids varied", replace(first, inputs=first.inputs | {"token_type_ids": second})
        if "input_ids" in first.inputs and (past := [name for name in first.inputs if name.startswith(PAST)]):
            outputs = cast(Any, self.running(first)).outputs
            known = {name: held for name, held in first.inputs.items() if not follows_from_tokens(name)}
            known |= {name: outputs.get(PRESENT + name.removeprefix(PAST), first.inputs[name]) for name in past}
            known["input_ids"] = first.inputs["input_ids"][:, :1]
            with suppress(BadInput):
                yield (
                    "a token after its cache",
                    replace(first, inputs=self.medium.filling.filled(known, first.size, None)),
                )

    def counted(self, names: Collection[str]) -> list[str]:
        return [name for name in names if not name.startswith(PRESENT)] or list(names)

    @property
    def generates(self) -> bool:
        return False


class _Generate(OfAGraph, Generate):
    def is_the_models(self) -> bool:
        decodes = any(name.startswith((PAST, BRANCH)) for name in self.signature.inputs)
        return self.main_input == "input_ids" and "logits" in self.signature.ranks and (decodes or self._is_causal)

    def misfit(self) -> str | None:
        return None if self.main_input == "input_ids" else "it has no input_ids"

    def _continued(self, windows: torch.Tensor) -> list[Batch]:
        return []

    @property
    def _is_causal(self) -> bool:
        return self.signature.ranks["logits"] == 3 and "token_type_ids" not in self.signature.inputs


class _Embed(OfAGraph, Embed):
    steps = None

    def is_the_models(self) -> bool:
        return bool(self.main_input and self.signature.ranks.keys() & {TOKENS, SENTENCE, *self.aliases})


class _Classify(OfAGraph, Classify):
    def is_the_models(self) -> bool:
        return bool(self.main_input and self.signature.ranks.keys() & {"logits", "start_logits"})


OF_GRAPHS: list[type[Task]] = [_Generate, _Classify, _Embed, OfAGraph]
