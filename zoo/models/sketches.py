"""Two numbers for each matrix, by which a converted file can say what weights it was made from."""

from collections.abc import Mapping
from typing import Any

import torch

_ROWS_AT_ONCE, _SAME = 1024, 5e-5  # The second is of the matrix's norm. Two ways to merge an adapter differ by less.
_TURNS = (0.6180339887, 0.4142135624)


def sketches_of(weights: Mapping[str, torch.Tensor]) -> dict[str, list[float]]:
    matrices = {
        name: held for name, held in weights.items() if held.ndim > 1 and held.is_floating_point() and held.numel()
    }
    found = {name: _sketch(held, torch.float32)[0] for name, held in matrices.items()}
    return {
        name: [float(f"{one:.7g}") for one in sums.tolist()] for name, sums in found.items() if sums.isfinite().all()
    }


def is_sketch_of(noted: Any, matrix: torch.Tensor) -> bool:
    """Of the matrix itself, or of a copy in 16 bits."""
    if not (isinstance(noted, list) and len(noted) == len(_TURNS) and all(type(one) in (int, float) for one in noted)):
        return False
    sketches = (_sketch(matrix, dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16))
    return any((sums - sums.new_tensor(noted)).abs().max() <= _SAME * norm for sums, norm in sketches)


def _sketch(matrix: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, float]:
    rows = matrix.detach().flatten(0, -2)
    across, energy = _chirps(rows.shape[1], 2), 0.0
    sums = across.new_empty(len(rows), len(_TURNS))  # Small results between the slices would pin those in the heap.
    for some, into in zip(rows.split(_ROWS_AT_ONCE), sums.split(_ROWS_AT_ONCE), strict=True):
        values = some.cpu().to(dtype).double()
        into.copy_(values @ across)
        energy += float(values.square().sum())
    return (sums * _chirps(len(rows), 3)).sum(0), energy**0.5


def _chirps(count: int, start: int) -> torch.Tensor:
    """Signs that look random, and are the same in every release of torch."""
    places = torch.arange(start, start + count, dtype=torch.float64)[:, None]
    return 1 - 2 * (places * places * torch.tensor(_TURNS, dtype=torch.float64)).floor().remainder(2)
