"""torch's format before 1.6: five pickles in a row, then each storage as a count and its bytes."""

from collections.abc import Callable, Iterator
from typing import Any

from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.dtypes import DTYPES
from zoo.checkpoints.pickles.machine import Unpickler
from zoo.checkpoints.pickles.tensors import Storage, TensorReader, storage_dtype
from zoo.checkpoints.pickles.weights import find_weights
from zoo.checkpoints.regions import Cursor, Divisible, FileRegion


def read(region: FileRegion, key: str | None) -> Checkpoint:
    root, resolve = read_stream(region)
    return find_weights(root, TensorReader(resolve), key)


def read_stream(region: Divisible) -> tuple[Any, Callable[[Any], Storage]]:
    """The pickled object, and a way to find its storages, which are little-endian from any machine."""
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

    return root, resolve


def _storage_references(references: list[Any]) -> Iterator[tuple[Any, ...]]:
    return (found for found in references if found[0] == "storage" and isinstance(found[2], str | int))
