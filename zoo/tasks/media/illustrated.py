"""A text with an image in it, as a language model that sees takes them."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from zoo.errors import BadInput, blaming
from zoo.models.batch import Batch
from zoo.models.build import Model
from zoo.tasks.media import pictures
from zoo.tasks.media.base import SAMPLES, Axes, Medium
from zoo.tasks.media.images import Images, Picture
from zoo.tasks.media.text import Text, shipped_sentences

_SIDE = 224  # of a shipped photograph. Some processors make a token of every few pixels.
_TILING = ("do_image_splitting", "crop_to_patches")
_LONGEST_LINE, _GRID = 4096, 4


class Illustrated(NamedTuple):
    picture: Picture
    line: str


class IllustratedText(Medium):
    noun, shipped_kind = "images", "photographs and sentences"

    def __init__(self, model: Model, text: Text, runs: Callable[[Batch], bool]) -> None:
        super().__init__(model, text.asked_shape)
        self.text, self.images, self.runs = text, Images(model, None), runs
        self.token: int | None = getattr(self.config, "image_token_id", None)

    @cached_property
    def processor(self) -> Any:
        found = self.model.companion("processor")
        if self.text.tokenizer is None or not hasattr(found, "image_processor") or not hasattr(found, "tokenizer"):
            return None
        found.tokenizer.pad_token = found.tokenizer.pad_token or self.text.tokenizer.pad_token
        return found

    def samples_in(self, path: Path) -> list[Any]:
        """An image's text is in the .txt file of its name, if there is one."""
        if not pictures.is_image(path):
            return []
        captions = (one for one in map(path.with_suffix, (".txt", ".TXT")) if one.is_file())
        lines = [line for caption in captions for line in self.text.samples_in(caption)]
        return [Illustrated(Picture(path), " ".join(lines)[:_LONGEST_LINE] or shipped_sentences()[0])]

    def uses(self, path: Path, stems: Container[Path]) -> bool:
        return path.suffix.lower() == ".txt" and path.with_suffix("") in stems

    def shipped(self, purpose: str) -> tuple[list[Any], str]:
        paths, lines = sorted(SAMPLES.glob(f"{purpose}-*.jpg")), self.text.shipped(purpose)[0]
        found = [
            Illustrated(Picture(path, at), line) for at, (path, line) in enumerate(zip(paths, lines, strict=False))
        ]
        return found * bool(self.processor), f"{len(found)} shipped photographs, each with a sentence"

    def encode(self, samples: Sequence[Any], kind: str) -> Batch:
        if self.processor is None:
            raise BadInput(f"{self.model.record.name} has no processor: give its tensors with --inputs FILE")
        images = [pictures.read_image(*sample.picture) for sample in samples]
        images = images if kind == "data" else [image.resize((_SIDE, _SIDE)) for image in images]
        marks = (getattr(self.processor, name, None) for name in ("boi_token", "image_token"))
        texts = [f"{mark}{sample.line}" for mark in [next(filter(None, marks), "")] for sample in samples]
        # Some would enlarge a photograph and cut it into many tiles, which takes minutes in float64.
        whole = {name: False for name in _TILING if kind != "data" and hasattr(self.processor.image_processor, name)}
        with blaming(f"the processor of {self.model.record.name} fails"):
            given = [[one] for one in images]
            encoded = self.processor(images=given, text=texts, padding=True, return_tensors="pt", **whole)
        return self.of_encoded(encoded, kind)

    def own_shape(self) -> tuple[int, ...]:
        return self.text.own_shape()

    def check_size(self, count: int) -> None:
        self.text.check_size(count)

    def noise(self, size: int, seed: int) -> Batch:
        """Without a processor, the model itself shows how many tokens an image takes."""
        if self._form is None:
            return self.text.noise(size, seed)
        return self._noise(size, seed, *self._form)

    def axes(self, batch: Batch) -> Axes:
        shape = batch.inputs["input_ids"].shape if "input_ids" in batch.inputs else None
        return {name: {1: "sequence"} for name, held in batch.tensors.items() if held.shape == shape}

    @cached_property
    def _form(self) -> tuple[int, Callable[[int], dict[str, Any]]] | None:
        with suppress(AttributeError, TypeError):
            return next((form for form in self._forms() if self.runs(self._noise(1, 0, *form))), None)
        return None

    def _forms(self) -> Iterator[tuple[int, Callable[[int], dict[str, Any]]]]:
        """Each a count of tokens, and what makes the inputs of so many images."""
        seeing = self.config.vision_config
        if merged := getattr(seeing, "spatial_merge_size", None):  # Qwen's kind takes patches, and their grid.
            width, grid = 3 * getattr(seeing, "temporal_patch_size", 1) * seeing.patch_size**2, [1, _GRID, _GRID]
            yield (
                (_GRID // merged) ** 2,
                lambda size: {"pixel_values": (size * _GRID**2, width), "image_grid_thw": torch.tensor([grid] * size)},
            )
        shape = self.images.pixel_shape()
        side = getattr(seeing, "patch_size", None) or 16
        patches = (shape[1] // (side if isinstance(side, int) else side[0])) ** 2
        stated = (getattr(self.config, name, None) for name in ("image_seq_length", "mm_tokens_per_image"))
        for count in filter(None, dict.fromkeys((patches, patches + 1, patches // 4, patches // 16, *stated))):
            yield count, lambda size: {"pixel_values": (size, *shape)}
            yield count, lambda size: {"pixel_values": (size, 1, *shape)}
            yield count, lambda size: {"pixel_values": (size, *shape), "image_sizes": torch.tensor([shape[1:]] * size)}

    def _noise(self, size: int, seed: int, count: int, seen: Callable[[int], dict[str, Any]]) -> Batch:
        chance, words = torch.Generator().manual_seed(seed), self.text.noise(size, seed).inputs["input_ids"]
        marks = [value for name, value in vars(self.config).items() if "token" in name and type(value) is int]
        words[torch.isin(words, torch.tensor(marks))] = min(set(range(len(marks) + 1)) - set(marks))
        tokens = torch.cat([words[:, :1], torch.full((size, count), self.token or 0), words[:, 1:]], 1)
        images = {
            name: torch.randn(made, generator=chance) if isinstance(made, tuple) else made
            for name, made in seen(size).items()
        }
        types = {"mm_token_type_ids": tokens.eq(self.token or 0).long()}
        return self.of_encoded(self.text.of_tensor(tokens, "").inputs | types | images, "noise")
