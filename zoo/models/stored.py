"""A module whose weights stay as their files hold them: in their stored type, and mapped, not read."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from zoo.checkpoints.dtypes import DTYPES
from zoo.checkpoints.io.regions import FileRegion, Span
from zoo.checkpoints.tensor import Tensor
from zoo.models.torch_state import to_torch

LARGE = 1 << 16  # values. Below this, a tensor is simply copied.
_MARK = "_zoo_stands_for_float32"


def mapped(tensor: Tensor) -> torch.Tensor:
    """Writing to it never reaches the file."""
    span = tensor.stream
    if (
        not (isinstance(span, Span) and isinstance(span.region, FileRegion))
        or tensor.quantization
        or tensor.size < LARGE
    ):
        return to_torch(tensor)
    if (start := span.region.offset + span.start) % DTYPES[tensor.dtype].size:
        return to_torch(tensor)
    slack = start % mmap.ALLOCATIONGRANULARITY
    pages = mmap.mmap(span.region.file.fileno(), slack + span.length, access=mmap.ACCESS_COPY, offset=start - slack)
    return torch.frombuffer(pages, dtype=getattr(torch, tensor.dtype), offset=slack).view(tensor.shape)


def mark_as_float32(module: nn.Module, stored_type: torch.dtype) -> None:
    """Its narrow weights are a way to store a float32 model, and say nothing about its arithmetic."""
    vars(module)[_MARK] = stored_type


def stands_for_float32(module: nn.Module) -> bool:
    return _MARK in vars(module)


def type_as_stored(module: nn.Module) -> torch.dtype | None:
    return vars(module).get(_MARK)


def is_large(tensor: torch.Tensor) -> bool:
    """A matrix or a table that is worth not copying."""
    is_plain = type(tensor) is nn.Parameter and tensor.is_floating_point() and tensor.layout == torch.strided
    return is_plain and tensor.ndim > 1 and tensor.numel() >= LARGE


@contextmanager
def without_parameters() -> Iterator[None]:
    """Modules that are built here have real buffers, and parameters that take no memory."""

    def emptied(layer: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(emptied):  # type: ignore[arg-type]
        yield
