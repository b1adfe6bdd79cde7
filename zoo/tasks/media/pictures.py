"""Image files as a model's input."""

import math
import random
import warnings
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from zoo.errors import BadInput, blaming
from zoo.models.records import Preprocessing

_MOST_PIXELS = 2**27
_MOST_ELONGATED = 200  # A processor scales an image's short side up to the model's size.


def is_image(path: Path) -> bool:
    """By content. A file that only claims to be one is an error, not a stray."""
    too_large = BadInput(
        f"{path} is past the limit of {_MOST_PIXELS:,} pixels, or of one side {_MOST_ELONGATED} times the other"
    )
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            short, long = sorted(image.size)
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError) as error:
        if path.suffix.lower() in (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif"):
            raise BadInput(f"{path} is named like an image and can't be read as one") from error
        return False
    if short * long > _MOST_PIXELS or long > _MOST_ELONGATED * short:
        raise too_large
    return True


def read_image(path: Path, crop_seed: int | None = None) -> Image.Image:
    """With a seed, a random part of it, perhaps mirrored: that makes many samples of a few photographs."""
    with blaming(f"can't read the image {path}"), Image.open(path) as opened:
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I;16"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image = image.convert("RGB")
    if crop_seed is None:
        return image
    chance = random.Random(crop_seed)
    side = round(min(image.size) * chance.uniform(0.4, 1.0))
    left, top = (chance.randint(0, size - side) for size in image.size)
    image = image.crop((left, top, left + side, top + side))
    return ImageOps.mirror(image) if chance.random() < 0.5 else image


def image_shape(shape: tuple[int, ...]) -> tuple[int, int, int] | None:
    """Channels, height and width, where a sample of this shape can be an image. A flat one is a grey square."""
    if len(shape) == 3 and shape[0] in (1, 3):
        return shape[0], shape[1], shape[2]
    if len(shape) == 1 and math.isqrt(shape[0]) ** 2 == shape[0]:
        return 1, math.isqrt(shape[0]), math.isqrt(shape[0])
    return None


def to_input(images: Iterable[Image.Image], shape: tuple[int, ...], steps: Preprocessing | None) -> torch.Tensor:
    if (layout := image_shape(shape)) is None:
        raise BadInput(f"images can't be made into samples of shape {shape}: give them as tensors with --inputs")
    channels, height, width = layout
    steps = steps or (Preprocessing(1.0) if channels == 3 else Preprocessing(1.0, mean=(0.0,), std=(1.0,)))
    arrays = []
    for image in images:
        zoom = min(image.width / width, image.height / height) * min(steps.crop_fraction, 1.0)
        left, top = max(image.width - width * zoom, 0) / 2, max(image.height - height * zoom, 0) / 2
        box = (left, top, image.width - left, image.height - top)
        resized = image.resize((width, height), Image.Resampling[steps.interpolation.upper()], box)
        arrays.append(np.asarray(resized.convert("RGB" if channels == 3 else "L")).reshape(height, width, channels))
    pixels = torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2).float() / 255
    mean, std = (torch.tensor(values[:channels]).view(-1, 1, 1) for values in (steps.mean, steps.std))
    return ((pixels - mean) / std).reshape(len(arrays), *shape).contiguous()


def stacked(processed: Iterable[torch.Tensor], shape: tuple[int, ...]) -> torch.Tensor:
    """Batches of one image each, scaled to one shape where they have another."""
    resize = partial(torch.nn.functional.interpolate, size=shape[1:], mode="bilinear", antialias=True)
    return torch.cat([pixels if pixels.shape[1:] == shape else resize(pixels) for pixels in processed])
