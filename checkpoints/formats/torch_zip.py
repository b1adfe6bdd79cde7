"""torch's zip archive, TorchScript included: `data.pkl`, and one member for each storage."""

import re
import zipfile
from collections.abc import Collection
from functools import cache
from typing import Any, BinaryIO, Protocol

from zoo.checkpoints import limits, notes
from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.digest import Provenance
from zoo.checkpoints.io.regions import FileRegion, MemoryRegion, Region
from zoo.checkpoints.io.zips import Archive, add_member
from zoo.checkpoints.pickles.machine import Unpickler
from zoo.checkpoints.pickles.tensors import Storage, TensorReader, storage_dtype
from zoo.checkpoints.pickles.weights import NoTensors, find_weights
from zoo.checkpoints.pickles.writer import pickle_state_dict
from zoo.errors import BadInput

# The end of a storage's reference, however its tuple is memoized. Counting these is far quicker than unpickling.
_STORAGE_REFERENCE = re.compile(rb"t(?:q.|r....|\x94)?Q[K\x8a]", re.S)
_OWN_MEMBERS = re.compile(
    r"(data|constants|traced_inputs)\.pkl|(code|traced_inputs)/.*|byteorder|version|zoo\.json|\..*"
)


class Members(Protocol):
    """A zip archive, or the folder that one was unpacked into."""

    @property
    def infos(self) -> Collection[str]: ...

    def member(self, name: str) -> Region: ...

    def read(self, name: str) -> bytes: ...


def root_folder(archive: Archive) -> str | None:
    found = (name for name in archive.infos if name.rpartition("/")[2] == "data.pkl")
    shallowest = min(found, key=len, default=None)
    return None if shallowest is None else shallowest.removesuffix("data.pkl")


def read_archive(archive: Archive, root: str, key: str | None) -> Checkpoint:
    # `torch.serialization.set_crc32_options(False)` leaves every CRC at zero.
    archive.has_crcs = any(info.CRC for info in archive.infos.values())
    checkpoint = read_members(archive, root, key)
    checkpoint.checksummed = archive.has_crcs
    if not archive.has_crcs:
        checkpoint.warnings.append("it was saved without CRCs, so damage can't be detected")
    return checkpoint


def read_members(archive: Members, root: str, key: str | None) -> Checkpoint:
    scripted, frozen = root + "constants.pkl" in archive.infos, False
    try:
        checkpoint = _read_pickle(archive, root, "data", key)
    except NoTensors:
        if not scripted:
            raise
        checkpoint, frozen = _read_pickle(archive, root, "constants", key), True
        checkpoint.warnings.append("the module is frozen, so its weights are numbered constants without names")
    checkpoint.format = "torchscript" if scripted else "torch"
    weights = "constants/" if frozen else "data/"
    others = (name for name in archive.infos if not name.startswith(("__MACOSX/", root + weights)))
    checkpoint.skip(
        [name for name in others if not _OWN_MEMBERS.fullmatch(name.removeprefix(root))], "left out other members"
    )
    if root + "zoo.json" in archive.infos:
        note = notes.loads(archive.read(root + "zoo.json"))
        checkpoint.provenance, checkpoint.metadata = note["provenance"], notes.text_metadata(note)
    return checkpoint


def unpickled(archive: Members, root: str, name: str = "data") -> tuple[Any, TensorReader]:
    """The saved object as inert data, and what reads the tensors in it."""
    member = cache(lambda storage: archive.member(f"{root}{name}/{storage}"))

    def resolve(reference: Any) -> Storage:
        return Storage(str(reference[2]), member(str(reference[2])), storage_dtype(reference[1]))

    data = archive.read(f"{root}{name}.pkl")
    limits.check_count(sum(1 for _ in _STORAGE_REFERENCE.finditer(data)))
    big_endian = root + "byteorder" in archive.infos and archive.read(root + "byteorder") == b"big"
    return Unpickler(MemoryRegion(data)).load(), TensorReader(resolve, big_endian)


def saved_object(region: FileRegion) -> tuple[Any, TensorReader]:
    """Of one torch zip, for formats that are made of them."""
    archive = Archive(region)
    archive.has_crcs = any(info.CRC for info in archive.infos.values())
    if (root := root_folder(archive)) is None:
        raise BadInput("a zip archive in it is not one that torch.save wrote")
    return unpickled(archive, root)


def _read_pickle(archive: Members, root: str, name: str, key: str | None) -> Checkpoint:
    @cache
    def script_members(class_path: str) -> set[str] | None:
        module, _, class_name = class_path.rpartition(".")
        source = f"{root}code/{module.replace('.', '/')}.py"
        pattern = rf"class {re.escape(class_name)}\(Module\):\s+__parameters__ = (.*)\s+__buffers__ = (.*)"
        found = re.search(pattern, archive.read(source).decode()) if source in archive.infos else None
        return set(re.findall(r'"([^"]*)"', found[1] + found[2])) if found else None

    # What zoo wrote is a state dict as it stands, whatever its names look like.
    flat = root + "zoo.json" in archive.infos
    return find_weights(*unpickled(archive, root, name), key, script_members, flat)


def write(checkpoint: Checkpoint, file: BinaryIO, provenance: Provenance, drop_tied: bool) -> None:
    """Tied tensors always share one storage here, so there is nothing to drop."""
    pickled, storages = pickle_state_dict(checkpoint)
    limits.check_count(len(storages))
    with zipfile.ZipFile(file, "w") as archive:

        def add(name: str, data: bytes) -> None:
            add_member(archive, f"archive/{name}", len(data), [data])

        add("data.pkl", pickled)
        add("byteorder", b"little")
        for number, tensor in enumerate(storages):
            add_member(archive, f"archive/data/{number}", tensor.nbytes, tensor.stream())
        add("version", b"3\n")
        add("zoo.json", notes.dumps({"metadata": checkpoint.metadata}, provenance.final()).encode())
