"""A model as plain data: how to build it, where its weights are, and what it takes in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from zoo.download import HubFile


@dataclass(frozen=True)
class Preprocessing:
    """Resize, crop the centre, scale to 0..1, then normalize."""

    crop_fraction: float = 0.875
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class ModelRecord:
    name: str
    library: Literal["timm", "torchvision", "hf", "diffusers", "factory", "onnx"]
    architecture: str  # the library's name for it, a hub repo, a path, or MODULE:FUNCTION
    weights: HubFile | str | None = None  # a string is a URL
    input_shape: tuple[int, ...] | None = None
    preprocessing: Preprocessing | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    aliases: tuple[str, ...] = ()
    registered: bool = True
    without_head: bool = False
