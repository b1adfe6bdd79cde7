"""Moves the tensors of a run that are past a budget to a temporary file, until they are needed."""

import tempfile
from dataclasses import dataclass
from typing import IO

import torch

BUDGET = {"inference": 96 << 20, "training": 384 << 20}  # bytes
HEAVY = 1 << 25  # values of weights, from which memory matters more than the time that a file costs
_LEAST = 1 << 14


@dataclass(frozen=True, eq=False)
class Spilled:
    file: IO[bytes]
    offset: int
    like: torch.Tensor  # its shape, strides and type, without values

    def read(self) -> torch.Tensor:
        tensor = torch.empty_like(self.like, device="cpu")
        self.file.seek(self.offset)
        self.file.readinto(_bytes_of(tensor))  # type: ignore[attr-defined]
        return tensor


def budget_for(stage: str, weights: int) -> int:
    return BUDGET[stage] if weights < HEAVY else min(BUDGET[stage], 32 << 20)


class Keeper:
    def __init__(self, budget: int) -> None:
        self._room = budget
        self._file: IO[bytes] | None = None

    def keep(self, copy: torch.Tensor) -> torch.Tensor | Spilled:
        size = copy.numel() * copy.element_size()
        if size <= max(self._room, _LEAST) or copy.layout != torch.strided or copy.is_nested or copy.is_complex():
            self._room -= size
            return copy
        self._file = self._file or tempfile.TemporaryFile(prefix="zoo-")  # noqa: SIM115 (It closes with its last user.)
        offset = self._file.seek(0, 2)
        self._file.write(_bytes_of(copy))
        return Spilled(self._file, offset, torch.empty_like(copy, device="meta"))


def _bytes_of(dense: torch.Tensor) -> memoryview:
    return memoryview(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy())  # type: ignore[arg-type]
