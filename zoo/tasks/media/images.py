"""Images, and any other array of floats."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image
from torch import nn

from zoo.models.batch import Batch
from zoo.tasks.media import pictures
from zoo.tasks.media.base import SAMPLES, Medium, first_layer_of

_CROPS = {"test": 32, "calibration": 64}


class Picture(NamedTuple):
    path: Path
    crop_seed: int | None = None


class Images(Medium):
    noun, shipped_kind = "images", "photographs"

    @cached_property
    def processor(self) -> Any:
        return self.model.companion("image_processor")

    def samples_in(self, path: Path) -> list[Any]:
        return [Picture(path)] if pictures.is_image(path) else []

    def shipped(self, purpose: str) -> tuple[list[Any], str]:
        paths, count = sorted(SAMPLES.glob(f"{purpose}-*.jpg")), _CROPS[purpose]
        count *= len(self.shape) == 3 and pictures.image_shape(self.shape) is not None
        crops = [Picture(paths[index % len(paths)], index) for index in range(count)]
        return crops, f"{count} crops of {len(paths)} {'other ' * (purpose != 'test')}shipped photographs"

    def encode(self, samples: Sequence[Any], kind: str) -> Batch:
        images = (pictures.read_image(*sample) for sample in samples)  # one at a time: a photograph is large
        if self.processor is None:
            return self.of_tensor(pictures.to_input(images, self.shape, self.model.record.preprocessing), kind)
        pixels = (self.processor(image, return_tensors="pt")["pixel_values"] for image in images)
        return self.of_tensor(pictures.stacked(pixels, self.shape), kind)

    def own_shape(self) -> tuple[int, ...] | None:
        if self.main_input == "pixel_values":
            return self.pixel_shape()
        if "input_size" in getattr(self.module, "pretrained_cfg", {}):
            return tuple(self.module.pretrained_cfg["input_size"])  # type: ignore[index]
        first = first_layer_of(self.module)
        return (first.in_features,) if isinstance(first, nn.Linear) else None

    def pixel_shape(self) -> tuple[int, ...]:
        if self.processor is not None:
            return tuple(self.processor(Image.new("RGB", (256, 256)), return_tensors="pt")["pixel_values"].shape[1:])
        config = getattr(self.config, "vision_config", None) or getattr(self.config, "encoder", self.config)
        size = getattr(config, "image_size", None) or 224
        return (getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
