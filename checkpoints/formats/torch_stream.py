"""torch's format before 1.6: five pickles in a row, then each storage as a count and its bytes."""

from collections.abc import Callable, Iterator
from typing import Any

from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.dtypes import DTYPES
from zoo.checkpoints.formats import saves
from zoo.checkpoints.io.regions import Cursor, Divisible, FileRegion
from zoo.checkpoints.pickles.machine import Unpickler
from zoo.checkpoints.pickles.tensors import Storage, TensorReader, storage_dtype
from zoo.checkpoints.pickles.weights import find_weights


def read(region: FileRegion, key: str | None) -> Checkpoint:
    root, resolve, end = read_save(region)
    if end < region.size and saves.is_save(region.part(end, region.size - end)):
        return saves.read(region, key)
    checkpoint = find_weights(root, TensorReader(resolve), key)
    checkpoint.skip([f"{region.size - end:,} bytes"] * (end < region.size), "left out what follows the torch.save")
    return checkpoint


def read_save(region: Divisible) -> tuple[Any, Callable[[Any], Storage], int]:
    """The pickled object, a way to find its storages, which are little-endian from any machine, and its end."""
    pickles = Unpickler(region)
    for _magic_version_and_machine in range(3):
        pickles.load()
    root = pickles.load()
    dtypes = {reference[2]: storage_dtype(reference[1]) for reference in _storage_references(pickles.references)}
    keys = pickles.load()
    cursor = Cursor(region, pickles.position)
    stored = {key: cursor.take(cursor.number("q") * DTYPES[dtypes[key]].size) for key in keys}

    def resolve(reference: Any) -> Storage:
        view = reference[5] if len(reference) > 5 else None
        return Storage(stored[reference[2]], stored[reference[2]], dtypes[reference[2]], view[1] if view else 0)

    return root, resolve, cursor.position


def _storage_references(references: list[Any]) -> Iterator[tuple[Any, ...]]:
    return (found for found in references if found[0] == "storage" and isinstance(found[2], str | int))
