"""How converters lay a model's tensor out: its rows or columns picked and reordered, alike for each expert or head."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import torch

_NEAR, _MOST_ROWS = 0.6, 0.95  # A row is this near to the one that it was rounded from, and so many rows must be.
_SAMPLED, _ROWS_AT_ONCE = 256, 2048


@dataclass(frozen=True, eq=False)
class Layout:
    """Takes the model's tensor to the file's."""

    rows: torch.Tensor | slice
    slabs: int = 1
    of_columns: bool = False
    to_columns: bool = False

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        picked = in_slabs(tensor, self.slabs, self.of_columns)[:, self.rows]
        return picked.mT if self.to_columns else picked


def in_slabs(tensor: torch.Tensor, slabs: int, turned: bool = False) -> torch.Tensor:
    """As [slabs, rows, columns]. A vector is one column."""
    tensor = tensor.squeeze()
    whole = tensor.reshape(slabs, -1, tensor.shape[-1] if tensor.ndim > 1 else 1)
    return whole.mT if turned else whole


def is_near(values: torch.Tensor, exact: torch.Tensor) -> bool:
    """Of two tensors in slabs. A few rows may be anything, as a fault in them is for the comparison to find."""
    found, wanted = (_sample(side) for side in (values, exact))
    sizes = wanted.norm(dim=1)
    is_close = (found - wanted).norm(dim=1) <= _NEAR * sizes.clamp(min=float(sizes.mean()) / 100)
    return bool(is_close.float().mean() >= _MOST_ROWS)


def layouts_of(values: torch.Tensor, source: torch.Tensor, in_order: bool) -> Iterator[Layout]:
    """Those that make these values of the source. `in_order` allows only one run of its rows."""
    shape, own = values.squeeze().shape, source.squeeze().shape
    slabs = shape[0] if len(shape) == 3 else 1
    if len(shape) > 3 or source.numel() < values.numel() or source.numel() % (slabs * (own[-1] if own[1:] else 1)):
        return
    for to_columns, of_columns in product((False, True), repeat=2):
        found, pool = in_slabs(values, slabs, to_columns), in_slabs(source, slabs, of_columns)
        if found.shape[2] != pool.shape[2] or (to_columns and (in_order or len(shape) < 2)):
            continue
        count, spare = found.shape[1], pool.shape[1] - found.shape[1]
        runs = [slice(start, start + count) for start in dict.fromkeys((0, spare))]
        if rows := next((run for run in runs if is_near(found, pool[:, run])), None):
            yield Layout(rows, slabs, of_columns, to_columns)
        elif not in_order and is_near(found, pool[:, (nearest := _nearest_rows(found, pool))]):
            yield Layout(nearest, slabs, of_columns, to_columns)


def _sample(slabs: torch.Tensor) -> torch.Tensor:
    """Each row as some of its values in all slabs."""
    step = max(slabs.shape[0] * slabs.shape[2] // _SAMPLED, 1)
    return slabs[:, :, ::step].transpose(0, 1).flatten(1).float().nan_to_num(0, 0, 0)


def _nearest_rows(found: torch.Tensor, pool: torch.Tensor) -> torch.Tensor:
    """No row of the pool is taken twice, which decides among equal ones."""
    found, pool = _sample(found).double(), _sample(pool).double()
    if (found[:16, None] - pool.mean(0)).norm() < torch.cdist(found[:16], pool).amin(1).norm():
        return torch.arange(len(found))  # They are other rows, and a whole search would be wasted.
    best = [torch.cdist(rows, pool).min(1) for rows in found.split(_ROWS_AT_ONCE)]
    distances, nearest = (torch.cat(side) for side in zip(*best, strict=True))
    if len(nearest.unique()) < len(nearest):
        taken = torch.zeros(len(pool), dtype=torch.bool)
        for row in distances.argsort(stable=True).tolist():
            if taken[nearest[row]]:
                nearest[row] = (pool - found[row]).norm(dim=1).masked_fill(taken, torch.inf).argmin()
            taken[nearest[row]] = True
    return nearest
