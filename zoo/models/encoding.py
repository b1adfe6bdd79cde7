"""What a model takes in, and how noise, images and sentences become that."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn

from zoo.errors import BadInput
from zoo.models import images
from zoo.models.batch import Batch, argument_names
from zoo.models.build import Model

SAMPLES = Path(__file__).with_name("samples")
_RANDOM_TOKENS = 16
_MOST_TOKENS = 128


def shipped_sentences() -> list[str]:
    return (SAMPLES / "sentences.txt").read_text(encoding="utf-8").splitlines()


def shipped_photographs(purpose: str) -> list[Path]:
    return sorted(SAMPLES.glob(f"{purpose}-*.jpg"))


class Encoder:
    def __init__(self, model: Model, input_shape: tuple[int, ...] | None) -> None:
        self.model, self.module, self.asked_shape = model, model.module, input_shape
        self.config: Any = getattr(self.module, "config", None)
        self.main_input: str | None = getattr(self.module, "main_input_name", None)  # only transformers has one
        with_weights = (layer for layer in self.module.modules() if list(layer.parameters(recurse=False)))
        self.first_layer = next(with_weights, None)

    @property
    def takes_tokens(self) -> bool:
        return self.main_input == "input_ids" if self.main_input else isinstance(self.first_layer, nn.Embedding)

    @cached_property
    def tokenizer(self) -> Any:
        return self._companion("tokenizer") if self.takes_tokens else None

    @cached_property
    def processor(self) -> Any:
        return self._companion("image_processor")

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """Of one sample."""
        if shape := self.asked_shape or self.model.record.input_shape:
            return shape
        if self.takes_tokens:
            return (_RANDOM_TOKENS,)
        if self.main_input == "pixel_values":
            return self._pixel_shape()
        if "input_size" in getattr(self.module, "pretrained_cfg", {}):
            return tuple(self.module.pretrained_cfg["input_size"])  # type: ignore[index]
        if isinstance(self.first_layer, nn.Linear):
            return (self.first_layer.in_features,)
        raise BadInput(
            f"the input of {self.model.record.name} is not known. Give the shape of one sample, such as "
            "--input-shape 3,224,224, or a batch with --inputs FILE (inputs= in Python)."
        )

    def noise(self, size: int, seed: int) -> Batch:
        generator = torch.Generator().manual_seed(seed)
        if not self.takes_tokens:
            return self._batch(torch.randn(size, *self.shape, generator=generator), "noise")
        embedding: Any = self.module.get_input_embeddings() if self.main_input else self.first_layer  # type: ignore[operator]
        return self._batch(torch.randint(embedding.num_embeddings, (size, *self.shape), generator=generator), "noise")

    def images(self, pictures: Sequence[Image.Image], kind: str) -> Batch:
        if self.processor is None:
            return self._batch(images.to_input(pictures, self.shape, self.model.record.preprocessing), kind)
        pixels = self.processor(list(pictures), return_tensors="pt")["pixel_values"]
        if pixels.shape[1:] != self.shape:
            pixels = nn.functional.interpolate(pixels, self.shape[1:], mode="bilinear", antialias=True)
        return self._batch(pixels, kind)

    def sentences(self, lines: Sequence[str], kind: str) -> Batch:
        if self.tokenizer is None:
            raise BadInput(f"{self.model.record.name} has no tokenizer: give its token ids with --inputs FILE")
        if self.asked_shape and len(self.asked_shape) != 1:
            raise BadInput("for a text model, --input-shape is one number: the length in tokens")
        most = min(_MOST_TOKENS, getattr(self.config, "max_position_embeddings", None) or _MOST_TOKENS)
        length, padding = (self.asked_shape[0], "max_length") if self.asked_shape else (most, "longest")
        encoded = self.tokenizer(list(lines), padding=padding, truncation=True, max_length=length, return_tensors="pt")
        inputs = {name: encoded[name] for name in argument_names(self.module) if name in encoded}
        return Batch(self._completed(inputs), 0, None, kind)

    def _batch(self, tensor: torch.Tensor, kind: str) -> Batch:
        if not self.main_input:
            return Batch.of_values(self.module, tensor, kind=kind)
        inputs = {self.main_input: tensor}
        if self.takes_tokens:
            inputs["attention_mask"] = torch.ones_like(tensor)
        return Batch(self._completed(inputs), 0, None, kind)

    def _completed(self, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """With the other inputs that some of transformers' models can't do without."""
        first = next(iter(inputs.values()))
        if getattr(self.config, "is_encoder_decoder", False) and "decoder_input_ids" in argument_names(self.module):
            counting = torch.arange(4, 10).repeat(len(first), 1)
            inputs["decoder_input_ids"] = first[:, :-1].clone() if self.takes_tokens else counting
        if self.takes_tokens and hasattr(self.module, "get_text_features") and hasattr(self.config, "vision_config"):
            generator = torch.Generator().manual_seed(0)
            inputs["pixel_values"] = torch.randn(len(first), *self._pixel_shape(), generator=generator)
        return inputs

    def _pixel_shape(self) -> tuple[int, ...]:
        if self.processor is not None:
            return tuple(self.processor(Image.new("RGB", (256, 256)), return_tensors="pt")["pixel_values"].shape[1:])
        config = getattr(self.config, "vision_config", self.config)
        size = getattr(config, "image_size", 224)
        return (getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))

    def _companion(self, name: str) -> Any:
        if self.model.record.library != "hf":
            return None
        from zoo.models import transformers_models

        return getattr(transformers_models, name)(self.model.record)
