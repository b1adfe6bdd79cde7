"""torch.distributed.checkpoint: `.metadata` says where in the `.distcp` files each chunk lies, as a torch zip."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

from zoo.checkpoints import limits
from zoo.checkpoints.checkpoint import Checkpoint, Piece
from zoo.checkpoints.formats.torch_zip import saved_object
from zoo.checkpoints.io.paths import allow_open_files, beside
from zoo.checkpoints.io.regions import CUT_SHORT, FileRegion
from zoo.checkpoints.layouts.distributed_safetensors import pieces_in
from zoo.checkpoints.layouts.pieces import Incomplete, assembled
from zoo.checkpoints.parsing import naming, read_region, reader_of
from zoo.checkpoints.pickles.containers import attributes, members
from zoo.checkpoints.pickles.machine import Call, Global, Unpickler
from zoo.checkpoints.pickles.subclasses import size_of
from zoo.checkpoints.pickles.tensors import TensorReader, torch_dtype
from zoo.checkpoints.pickles.weights import find_weights
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput

_INDEX = re.compile(r"(?:__(\d+))?\.metadata", re.I)  # With use_collectives=False each rank writes its own.
_SMALL_BYTES = 1 << 16


def read(folder: Path, key: str | None) -> Checkpoint:
    indexes = _indexes(folder)
    allow_open_files(len(list(folder.iterdir())))
    with ExitStack() as opened:
        saved = _Saved(opened)
        for index in indexes:
            saved.add(index)
        checkpoint = find_weights(saved.tree(), TensorReader(lambda reference: reference), key)
        opened.pop_all()
    checkpoint.files = [region.file for region in saved.files.values()]
    checkpoint.checksummed = not any(saved.unzipped.values())
    return checkpoint


def _indexes(folder: Path) -> list[Path]:
    found = sorted(path for path in folder.iterdir() if _INDEX.fullmatch(path.name))
    if whole := [path for path in found if path.name.startswith(".")]:
        return whole
    if not found:
        raise BadInput(
            "the hidden file .metadata of this distributed checkpoint is missing, and only it names the tensors. "
            "Copy the whole folder, with its hidden files."
        )
    ranks = {int(name[1]) for path in folder.iterdir() if (name := re.match(r"__(\d+)[._]", path.name))}
    if missing := [
        rank for rank in range(min(max(ranks) + 1, limits.TENSORS)) if folder / f"__{rank}.metadata" not in found
    ]:
        raise BadInput(f"the index of rank {missing[0]}, __{missing[0]}.metadata, is missing")
    return found


class _Saved:
    def __init__(self, opened: ExitStack) -> None:
        self.opened = opened
        self.files: dict[Path, FileRegion] = {}
        self.described: dict[str, dict[str, Any]] = {}
        self.chunks: dict[str, dict[tuple[int, ...], tuple[int, ...]]] = {}  # sizes by offsets
        self.places: dict[tuple[str, tuple[int, ...] | None], FileRegion] = {}
        self.paths: dict[str, tuple[Any, ...]] = {}
        self._named: dict[str, FileRegion] = {}
        self.unzipped: dict[BinaryIO, dict[str, Piece]] = {}

    def add(self, index: Path) -> None:
        region = self._open(index)
        limits.check_header(region.size, index.name)
        metadata = attributes(Unpickler(region).load())
        for name, described in metadata["state_dict_metadata"].items():
            self.described[name] = attributes(described)
            for chunk in map(attributes, self.described[name].get("chunks", ())):
                if all(sizes := size_of(chunk["sizes"])):  # A rank's share can be empty.
                    self.chunks.setdefault(name, {})[size_of(chunk["offsets"])] = sizes
        limits.check_count(len(self.described))
        self.paths |= metadata.get("planner_data") or {}
        for item, place in metadata["storage_data"].items():
            item, place = attributes(item), attributes(place)
            if place.get("transform_descriptors"):
                raise BadInput(f"it was written through {place['transform_descriptors']}, which zoo does not undo")
            if (name := place["relative_path"]) not in self._named:
                self._named[name] = self._open(beside(index, name, "rank's file"))
            if place["offset"] + place["length"] > self._named[name].size:
                raise BadInput(f"{name} is shorter than {index.name} says: {CUT_SHORT}")
            offsets = None if item.get("offset") is None else size_of(item["offset"])
            self.places[item["fqn"], offsets] = self._named[name].part(place["offset"], place["length"])

    def tree(self) -> dict[Any, Any]:
        """The nested state as it was saved, so that the model is told from its optimizer as in any other file."""
        root: dict[Any, Any] = {}
        for name, described in self.described.items():
            *steps, last = self.paths.get(name) or (name,)
            branch = root
            for step in steps:
                branch = branch.setdefault(step, {})
            if last in branch:
                raise BadInput(f"two entries have the name {name!r}")
            branch[last] = self._tensor(name, described) if "size" in described else self._value(name)
        return root

    def _tensor(self, name: str, described: dict[str, Any]) -> Tensor:
        properties = members(described["properties"])
        dtype = torch_dtype(properties.get("dtype") or properties[0])
        pieces = [
            Piece(offsets, self._chunk(name, offsets, dtype, sizes))
            for offsets, sizes in self.chunks.get(name, {}).items()
        ]
        try:
            return assembled(name, dtype, size_of(described["size"]), pieces)
        except Incomplete as error:
            raise BadInput(f"a rank is missing: {error}") from error

    def _chunk(self, name: str, offsets: tuple[int, ...], dtype: str, shape: tuple[int, ...]) -> Tensor:
        """With SerializationFormat.SAFETENSORS, all of a file's tensors start where one safetensors file does."""
        place = self.places[name, offsets]
        if place.file not in self.unzipped:
            rest = FileRegion(place.file, place.offset, FileRegion(place.file).size - place.offset)
            reader = reader_of(rest)
            is_zip = reader is None or reader.name != "safetensors"
            self.unzipped[place.file] = {} if is_zip else pieces_in(read_region(rest, None))
        if not (pieces := self.unzipped[place.file]):
            return _zipped(place, dtype, shape)
        if name not in pieces or (pieces[name].offsets, pieces[name].values.shape) != (offsets, shape):
            raise BadInput(f"{Path(place.file.name).name} lacks the chunk of {name!r} at {offsets}")
        return pieces[name].values

    def _value(self, name: str) -> Any:
        """A step count, a setting, or any object that is not a tensor."""
        region = self.places[name, None]
        value = saved_object(region)[0] if region.size < _SMALL_BYTES else region
        return value if isinstance(value, bool | int | float | str | None) else Call(Global("a pickled object"), ())

    def _open(self, path: Path) -> FileRegion:
        self.files[path] = FileRegion(self.opened.enter_context(open(path, "rb")))  # noqa: SIM115
        return self.files[path]


def _zipped(region: FileRegion, dtype: str, shape: tuple[int, ...]) -> Tensor:
    """Its zip is opened only when it is read: most chunks are the optimizer's, and never are."""

    def stream() -> Iterator[bytes]:
        with naming(Path(region.file.name)):
            saved, reader = saved_object(region)
            tensor = reader.read(saved)
            if (tensor.dtype, tensor.shape) != (dtype, shape):
                raise BadInput("a chunk is not what .metadata says: the files are not from one save")
        yield from tensor.stream()

    return Tensor(dtype, shape, stream)
