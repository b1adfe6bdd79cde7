"""The options of building a model, making a batch, judging a loss and exporting a graph."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated, Any

from zoo.errors import BadInput
from zoo.flags import Flag, listed, one_of, parse_model_args, parse_shape

TASKS = ("classify", "rerank", "embed", "generate", "describe", "translate", "transcribe", "detect", "denoise")
FLOORS = ("min_snr", "min_agreement", "max_kl", "min_cosine")
MOST_SAMPLES, MOST_VALUES = 2**16, 2**31  # in a batch

Seed = Annotated[int, Flag("Seed of random weights and batches.", "N")]


def check_values(samples: int, shape: Sequence[int]) -> None:
    if samples * math.prod(shape) > MOST_VALUES:
        raise BadInput(
            f"a batch of shape {(samples, *shape)} is past the limit of {MOST_VALUES:,} values. "
            "Give a smaller --batch-size or --input-shape."
        )


@dataclass
class Checked:
    def __post_init__(self) -> None:
        for item in fields(self):
            if isinstance(value := getattr(self, item.name), os.PathLike):
                setattr(self, item.name, os.fspath(value))


@dataclass
class Building(Checked):
    checkpoint: Annotated[str | None, Flag("Weights to use in place of MODEL's.", "FILE")] = None
    key: Annotated[str | None, Flag("Which set of weights to take from the file.", "NAME")] = None
    map_file: Annotated[str | None, Flag('TOML: "file\'s layer" = "model\'s layer".', "FILE", name="--map")] = None
    model_args: Annotated[
        Mapping[str, Any],
        Flag(
            "An argument for the model's builder. Repeatable.", "NAME=VALUE", list[str], parse_model_args, "--model-arg"
        ),
    ] = field(default_factory=dict)
    random_weights: Annotated[bool, Flag("Seeded random weights in place of pretrained ones.")] = False
    seed: Seed = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.model_args = self.model_args or {}

    def model_options(self, checkpoint: str | None) -> "ModelOptions":
        given = checkpoint, self.key, self.map_file, self.model_args, self.random_weights, self.seed
        return ModelOptions(*given, without_head=getattr(self, "task", None) == "embed")


@dataclass
class ModelOptions(Building):
    """What may be said wherever a model is built."""

    without_head: bool = False  # Of a transformers model, only the encoder is wanted.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.checkpoint and self.random_weights:
            raise BadInput("--checkpoint and --random-weights both choose the weights: give one of them.")
        if not self.checkpoint and (self.key or self.map_file):
            raise BadInput("--key and --map say how to read a file of weights: give --checkpoint too.")


@dataclass
class BatchOptions(Checked):
    """What may be said wherever a model is run. In the library, `inputs` may be the values themselves."""

    input_shape: Annotated[tuple[int, ...] | None, Flag("The shape of one sample.", "3,224,224", str, parse_shape)] = (
        None
    )
    batch_size: Annotated[int | None, Flag("Samples in a batch.", "N")] = None
    data: Annotated[str | None, Flag("A folder of samples, or of one folder per class.", "DIR")] = None
    inputs: Annotated[Any, Flag("A tensor file with the model's inputs, and optionally labels.", "FILE", str)] = None
    seed: Seed = 0
    task: Annotated[
        str | None, Flag(f"{', '.join(TASKS[:-1])} or {TASKS[-1]}. Default: the model's.", "NAME", choices=TASKS)
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.task = None if self.task is None else one_of("--task", self.task, TASKS)
        self.input_shape = None if self.input_shape is None else tuple(self.input_shape)
        if self.data and self.inputs is not None:
            raise BadInput("--data and --inputs both choose the batch: give one of them.")
        if self.batch_size is not None and self.batch_size < 1:
            raise BadInput(f"--batch-size must be at least 1, not {self.batch_size}.")
        if self.input_shape is not None and any(size < 1 for size in self.input_shape):
            raise BadInput(f"--input-shape needs sizes of at least 1, not {self.input_shape}.")
        if (self.batch_size or 1) > MOST_SAMPLES:
            raise BadInput(f"--batch-size {self.batch_size} is past the limit of {MOST_SAMPLES:,}.")
        check_values(self.batch_size or 1, self.input_shape or ())

    @property
    def batch_options(self) -> "BatchOptions":
        return BatchOptions(self.input_shape, self.batch_size, self.data, self.inputs, self.seed, self.task)


@dataclass(kw_only=True)
class Floors(Checked):
    min_snr: Annotated[float | None, Flag("A floor for a lossy file's signal-to-noise ratio.", "DB")] = None
    min_agreement: Annotated[float | None, Flag("The floor for top-1 agreement, or for matched boxes.", "SHARE")] = None
    max_kl: Annotated[float | None, Flag("The ceiling for a lossy language model's mean KL.", "NATS")] = None
    min_cosine: Annotated[float | None, Flag("The floor for the cosine of lossy embeddings.", "X")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_snr is not None and not math.isfinite(self.min_snr):
            raise BadInput("--min-snr takes a number of decibels.")
        if self.min_agreement is not None and not 0 <= self.min_agreement <= 1:
            raise BadInput("--min-agreement takes a share from 0 to 1.")
        if self.max_kl is not None and not 0 <= self.max_kl < math.inf:
            raise BadInput("--max-kl takes a number of nats, from 0 up.")
        if self.min_cosine is not None and not -1 <= self.min_cosine <= 1:
            raise BadInput("--min-cosine takes a number from -1 to 1.")

    @property
    def floors(self) -> "Floors":
        return Floors(**{name: getattr(self, name) for name in FLOORS})


@dataclass(kw_only=True)
class Exporting(Checked):
    opset: Annotated[int | None, Flag("The ONNX operator set.", "N")] = None
    dynamic: Annotated[
        Sequence[str], Flag("An input's axis that may vary in the ONNX file. Repeatable.", "x:1", list[str])
    ] = ()
    kv_cache: Annotated[bool, Flag("Write ONNX for generation, with a cache of keys and values.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.dynamic = listed(self.dynamic)
