"""A task makes batches, says which outputs count, and measures quality. This one is for a model of no known kind."""

import math
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import torch

from zoo.errors import BadInput
from zoo.models.batch import Batch, argument_names, positions_of
from zoo.models.build import Model
from zoo.tasks.decoding import Generating, ModuleDecoder
from zoo.tasks.figures import MARGIN, TOP1, Figure
from zoo.tasks.media import audio
from zoo.tasks.media.base import Axes, Medium
from zoo.tasks.media.images import Images
from zoo.tasks.media.text import Text, shipped_sentences, takes_tokens

Tensors = dict[str, torch.Tensor]
Scores = dict[str, torch.Tensor]  # by figure: a value for each sample or token
_MOST_LOGITS = 1 << 24
BATCH_SIZE = 8  # Batch norm's statistics are too noisy below this.


@dataclass(frozen=True)
class Samples:
    """To measure quality on, a few at a time."""

    pieces: list[Batch]
    description: str


class Task:
    name: str | None = None
    batch_size = BATCH_SIZE
    aliases: ClassVar[dict[str, str]] = {}  # what other tools call an output
    has_classes = True  # The folders of --data are classes, where there are several.
    needs_every_output = True  # of those that count; otherwise one of them is enough

    def __init__(self, model: Model, input_shape: tuple[int, ...] | None = None, was_asked: bool = False) -> None:
        self.model, self.module, self.input_shape, self.was_asked = model, model.module, input_shape, was_asked
        # Whoever keeps the module's weights in their stored types replaces this with a run that widens them.
        self.generating: Generating = lambda source, work: work(ModuleDecoder(self.module, source))
        self.running: Callable[[Batch], object] = lambda batch: batch.feed(self.module)
        self.config: Any = getattr(self.module, "config", None)
        self.main_input: str | None = getattr(self.module, "main_input_name", None)

    def is_the_models(self) -> bool:
        """Whether the model's own files say that this is what it is for."""
        return True

    def misfit(self) -> str | None:
        """Why `--task` can't choose it for this model."""
        return None

    @cached_property
    def medium(self) -> Medium:
        kind = Text if takes_tokens(self.module) else audio.Audio if self.main_input in audio.INPUTS else Images
        return kind(self.model, self.input_shape)

    def own_weights(self) -> tuple[torch.Tensor, ...]:
        """Those that it applies after the module."""
        return ()

    # Batches

    def batch_of(self, samples: Sequence[Any], kind: str) -> Batch:
        return self.completed(self.medium.encode(samples, kind))

    def noise(self, size: int, seed: int) -> Batch:
        return self.completed(self.medium.noise(size, seed))

    def shipped(self, purpose: str) -> tuple[list[Any], str]:
        return self.medium.shipped(purpose)

    def default_batch(self, size: int, seed: int) -> Batch | None:
        """Of shipped samples. None stands for noise."""
        is_for_noise = isinstance(self.medium, Images) and (self.name is None or not self.main_input)
        if is_for_noise or not (samples := self.shipped("test")[0]):
            return None
        chance = random.Random(seed)
        self.check_count(size)
        if isinstance(self.medium, Text):
            return self.batch_of(chance.choices(shipped_sentences(), k=size), self.medium.shipped_kind)
        start = chance.randrange(len(samples))
        return self.batch_of([samples[(start + at) % len(samples)] for at in range(size)], self.medium.shipped_kind)

    def other_batches(self, first: Batch) -> Iterator[tuple[str, Batch]]:
        """Those that exercise inputs which the usual samples leave constant."""
        types = first.inputs.get("token_type_ids")
        if (
            isinstance(types, torch.Tensor)
            and types.ndim == 2
            and not types.any()
            and self.name not in ("embed", "generate", "describe")
        ):
            second = (torch.arange(types.shape[1]) >= types.shape[1] // 2).expand(types.shape).to(types.dtype)
            yield "token_type_ids varied", replace(first, inputs=first.inputs | {"token_type_ids": second})

    def can_afford(self, batch: Batch) -> bool:
        """A language model has a logit for each token and each word."""
        tokens = batch.inputs.get("input_ids")
        return tokens is None or tokens.numel() * getattr(self.config, "vocab_size", 0) <= _MOST_LOGITS

    def check_count(self, size: int) -> None:
        if size > self.medium.most_samples:
            raise BadInput(
                f"{size} {self.medium.shipped_kind} are past the limit of {self.medium.most_samples:,} in a batch"
            )

    def test_size(self, batches: int, available: int) -> int:
        """How many of the user's samples to measure on."""
        return batches * self.batch_size

    def test_samples(self, samples: Sequence[Any] | None, description: str, seed: int) -> Samples | None:
        """Of the user's samples, or else of shipped ones. None stands for noise."""
        kind = "data"
        if samples is None:
            (samples, description), kind = self.shipped("test"), self.medium.shipped_kind
        return Samples(self.batches_of(samples, kind), description) if samples else None

    def batches_of(self, samples: Sequence[Any], kind: str) -> list[Batch]:
        starts = range(0, len(samples), self.batch_size)
        return [self.batch_of(samples[at : at + self.batch_size], kind) for at in starts]

    def completed(self, batch: Batch) -> Batch:
        """With the other inputs that some of transformers' models can't do without."""
        first, more = next(iter(batch.inputs.values())), {}
        of_text = isinstance(self.medium, Text)
        if self.has_a_decoder:
            more["decoder_input_ids"] = first[:, :-1].clone() if of_text else torch.arange(4, 10).repeat(len(first), 1)
        if of_text and hasattr(self.module, "get_text_features") and hasattr(self.config, "vision_config"):
            shape = Images(self.model, None).pixel_shape()
            more["pixel_values"] = torch.randn(len(first), *shape, generator=torch.Generator().manual_seed(0))
        return replace(batch, inputs=batch.inputs | more)

    def as_given(self, batch: Batch) -> Batch:
        """Of --inputs."""
        return batch

    def with_targets(self, batch: Batch) -> Batch:
        """For a model that can't train without them."""
        return batch

    def axes(self, batch: Batch) -> Axes:
        decoded = (name for name, held in batch.tensors.items() if name.startswith("decoder_") and held.ndim == 2)
        return self.medium.axes(batch) | {name: {1: "decoder_sequence"} for name in decoded}

    # Outputs

    def counted(self, names: Collection[str]) -> list[str]:
        """Those of the model's outputs that a candidate can't do without."""
        return list(names)

    def derived(self, outputs: Tensors, batch: Batch) -> Tensors:
        """What users compute from the outputs, and an exported graph returns beside them."""
        return {}

    @property
    def generates(self) -> bool:
        """A token at a time, with a cache."""
        return False

    # Quality

    def scores(self, found: Tensors, exact: Tensors, piece: Batch) -> Scores:
        """Of a lossy model's outputs against the original's, which have the same names and shapes."""
        name, wanted = next(iter(exact.items()))
        if not ((wanted.ndim == 2 or name == "logits") and wanted.ndim > 1 and wanted.shape[-1] > 1):
            return {}
        scores = {} if wanted.is_complex() else top1_scores(found[name].double(), wanted.double())
        return {key: where_it_counts(values, name, wanted, piece) for key, values in scores.items()}

    def figures(self, scores: Scores) -> list[Figure]:
        return [mean_of(name, values, "share") for name, values in scores.items()]

    def outweighs_decibels(self, figures: Sequence[Figure], scores: Scores) -> bool:
        """Whether these figures say enough by themselves, so that no floor in decibels is needed."""
        return self.name is not None and bool(figures)

    # What the model's class says

    @property
    def class_names(self) -> list[str]:
        return [kind.__name__ for kind in type(self.module).__mro__] if self.main_input else []

    @property
    def has_a_decoder(self) -> bool:
        is_two = getattr(self.config, "is_encoder_decoder", False)
        return bool(is_two) and "decoder_input_ids" in argument_names(self.module)

    @property
    def can_generate(self) -> bool:
        return "GenerationMixin" in self.class_names


def top1_scores(found: torch.Tensor, exact: torch.Tensor) -> Scores:
    """The margin is in standard deviations of the original's scores, about each row's mean."""
    chosen, (best, index) = found.argmax(-1), exact.max(-1)
    if not (spread := exact.var(-1, correction=0).mean().sqrt()).isfinite():
        finite = exact.where(exact.isfinite(), torch.nan)
        spread = (finite - finite.nanmean(-1, keepdim=True)).square().nanmean().sqrt()
    margin = ((best - exact.gather(-1, chosen[..., None])[..., 0]) / spread).nan_to_num(1e-9).clamp(min=1e-9)
    return {TOP1: chosen == index, MARGIN: margin.where(chosen != index, 0)}


def where_it_counts(values: torch.Tensor, name: str, output: torch.Tensor, piece: Batch) -> torch.Tensor:
    """`values` has one for each row of the output. Those of padding are left out."""
    kept = positions_of(name, output, piece.kept) if output.ndim > 2 else None
    return values.flatten() if kept is None else values[kept.squeeze(-1).expand(values.shape)]


def mean_of(name: str, values: torch.Tensor, unit: str) -> Figure:
    values = values.double()
    error = float(values.std()) / math.sqrt(len(values)) if len(values) > 1 else None
    return Figure(name, float(values.mean()), unit, error)
