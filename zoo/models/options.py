"""What a user may say wherever a model is built or run. Plain data, without torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from zoo.errors import BadInput


@dataclass(frozen=True)
class ModelOptions:
    checkpoint: str | None = None
    key: str | None = None
    map_file: str | None = None
    model_args: Mapping[str, Any] = field(default_factory=dict)
    random_weights: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        if self.checkpoint and self.random_weights:
            raise BadInput("--checkpoint and --random-weights both choose the weights: give one of them.")
        if not self.checkpoint and (self.key or self.map_file):
            raise BadInput("--key and --map say how to read a file of weights: give --checkpoint too.")


@dataclass(frozen=True)
class BatchOptions:
    input_shape: tuple[int, ...] | None = None
    batch_size: int | None = None
    data: str | None = None
    inputs: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.data and self.inputs:
            raise BadInput("--data and --inputs both choose the batch: give one of them.")
        if self.batch_size is not None and self.batch_size < 1:
            raise BadInput(f"--batch-size must be at least 1, not {self.batch_size}.")
        if self.input_shape is not None and any(size < 1 for size in self.input_shape):
            raise BadInput(f"--input-shape needs sizes of at least 1, not {self.input_shape}.")
