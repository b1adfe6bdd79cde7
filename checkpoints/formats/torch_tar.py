"""torch's first format: a tar archive of `storages`, `tensors` and `pickle`. Any other tar is a wrapping."""

import io
import tarfile
from typing import Any

from zoo.checkpoints import limits
from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.dtypes import DTYPES
from zoo.checkpoints.formats import bundle
from zoo.checkpoints.io.regions import Cursor, FileRegion, RegionFile
from zoo.checkpoints.pickles.machine import Unpickler
from zoo.checkpoints.pickles.tensors import Storage, TensorReader, storage_dtype
from zoo.checkpoints.pickles.weights import find_weights
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput


def read(region: FileRegion, key: str | None) -> Checkpoint:
    members = _members(region)
    if not members.keys() >= {"storages", "tensors", "pickle"}:
        if "sys_info" in members:
            raise BadInput(f"it is a tar archive of {listing(list(members))}: an incomplete torch file")
        return bundle.read_members(members, key, "tar")
    tensors: dict[int, Tensor] = {}
    reader = TensorReader(lambda reference: tensors[int(reference)])
    storages = _storages(members["storages"])
    pickles = Unpickler(members["tensors"])
    for _ in range(_count(pickles)):
        tensor_key, storage_key, _tensor_class = pickles.load()
        cursor = Cursor(members["tensors"], pickles.position)
        rank = cursor.number("i4x")
        shape, strides, offset = cursor.unpack(f"{rank}q"), cursor.unpack(f"{rank}q"), cursor.number("q")
        storage = storages[int(storage_key)]
        # There were no scalars then: no dimensions meant an empty tensor.
        empty = rank == 0 and storage.region.size == 0
        tensors[int(tensor_key)] = reader.view(storage, offset, (0,) if empty else shape, (1,) if empty else strides)
        pickles.position = cursor.position
    return find_weights(Unpickler(members["pickle"]).load(), reader, key)


def _members(region: FileRegion) -> dict[str, FileRegion]:
    members: dict[str, FileRegion] = {}
    end = 0
    with tarfile.open(fileobj=io.BufferedReader(RegionFile(region)), mode="r:") as archive:
        for count, info in enumerate(archive):
            limits.check_count(count)
            end = archive.offset
            if info.isdir():
                continue
            if not info.isreg() or info.issparse():
                raise BadInput(f"the member {info.name!r} is a link or a special file: unpack the archive first")
            if info.name in members:
                raise BadInput(f"the archive holds two members named {info.name!r}")
            members[info.name] = region.part(info.offset_data, info.size)
    # tarfile takes a damaged or missing header for the end, and would drop the members from there on.
    if "pickle" not in members and any(region.read(end, tarfile.BLOCKSIZE)):
        raise BadInput("a header in the tar archive is corrupt: the file is damaged")
    return members


def _storages(region: FileRegion) -> dict[int, Storage]:
    pickles, storages = Unpickler(region), {}
    for _ in range(_count(pickles)):
        key, _device, storage_class = pickles.load()
        cursor, dtype = Cursor(region, pickles.position), storage_dtype(storage_class)
        storages[int(key)] = Storage(int(key), cursor.take(cursor.number("q") * DTYPES[dtype].size), dtype)
        pickles.position = cursor.position
    for key, root, offset, _length in pickles.load():
        storages[int(key)] = storages[int(root)]._replace(offset=offset)
    return storages


def _count(pickles: Unpickler) -> Any:
    count = pickles.load()
    limits.check_count(count)
    return count
