"""A medium reads samples from files, has shipped ones, and makes a batch of either."""

from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zoo.errors import BadInput
from zoo.models.batch import Batch, argument_names
from zoo.models.build import Model
from zoo.options.shared import check_values

SAMPLES = Path(__file__).parents[1] / "samples"
Axes = dict[str, dict[int, str]]  # by input: the names of the axes that may vary, apart from the batch


class Medium(ABC):
    noun: str  # what the files of --data hold
    where = ""
    most_samples = 2**12  # of the shipped ones in a batch
    shipped_kind: str  # what a batch of shipped samples is called in reports and records

    def __init__(self, model: Model, input_shape: tuple[int, ...] | None) -> None:
        self.model, self.module, self.asked_shape = model, model.module, input_shape
        self.config: Any = getattr(self.module, "config", None)
        self.main_input: str | None = getattr(self.module, "main_input_name", None)  # only transformers has one

    @abstractmethod
    def samples_in(self, path: Path) -> list[Any]:
        """Of one file of --data. A stray file has none."""

    @abstractmethod
    def shipped(self, purpose: str) -> tuple[list[Any], str]:
        """The samples for "test" or "calibration", and what they are. Empty where this model can't take them."""

    @abstractmethod
    def encode(self, samples: Sequence[Any], kind: str) -> Batch: ...

    @abstractmethod
    def own_shape(self) -> tuple[int, ...] | None: ...

    def uses(self, path: Path, stems: Container[Path]) -> bool:
        """Whether a file that holds no sample belongs to one of those that do."""
        return False

    def check_files(self, paths: Sequence[Path]) -> None:  # noqa: B027
        """Refuses those of --data that are too much to read together."""

    def check_size(self, count: int) -> None:
        """Before a sample is read or made."""
        check_values(count, self.asked_shape or self.model.record.input_shape or self.own_shape() or ())

    def axes(self, batch: Batch) -> Axes:
        return {}

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """Of one sample."""
        if shape := self.asked_shape or self.model.record.input_shape or self.own_shape():
            return shape
        raise BadInput(
            f"the input of {self.model.record.name} is not known. Give the shape of one sample, such as "
            "--input-shape 3,224,224, or a batch with --inputs FILE (inputs= in Python)."
        )

    def noise(self, size: int, seed: int) -> Batch:
        return self.of_tensor(torch.randn(size, *self.shape, generator=torch.Generator().manual_seed(seed)), "noise")

    def of_tensor(self, tensor: torch.Tensor, kind: str) -> Batch:
        if self.main_input:
            return Batch({self.main_input: tensor}, 0, None, kind)
        return Batch.of_values(self.module, tensor, kind=kind)

    def of_encoded(self, encoded: Mapping[str, torch.Tensor], kind: str) -> Batch:
        """What the model takes of a tokenizer's or a processor's result."""
        return Batch({name: encoded[name] for name in argument_names(self.module) if name in encoded}, 0, None, kind)


def first_layer_of(module: nn.Module) -> nn.Module | None:
    return next((layer for layer in module.modules() if list(layer.parameters(recurse=False))), None)
