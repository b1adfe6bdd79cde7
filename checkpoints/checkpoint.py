"""A checkpoint: an ordered mapping of names to lazy tensors, and what a state dict holds beside them."""

from __future__ import annotations

from collections.abc import Callable, ItemsView, Iterator, Mapping, ValuesView
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from zoo.checkpoints.io import open_files
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput


@dataclass(frozen=True)
class TorchName:
    """A dtype or a quantization scheme stored as a value, such as `torch.qint8`."""

    name: str


@dataclass(frozen=True)
class Packed:
    """The state of one of torch's prepacked weight objects, as quantized recurrent layers save them."""

    kind: str
    state: Any


@dataclass(frozen=True)
class Piece:
    """One rank's box of a larger tensor."""

    offsets: tuple[int, ...]
    values: Tensor
    rank: int = 0
    ranks: int = 1


@dataclass(eq=False)
class Checkpoint(Mapping[str, Tensor]):
    """As a mapping it is flat: the tensors inside a tuple under KEY are KEY.0, KEY.1 and so on."""

    # The state dict as saved: tensors, and for quantized modules also tuples, TorchName, Packed and plain values.
    entries: dict[str, Any] = field(repr=False)
    module_metadata: dict[str, Any] | None = field(default=None, repr=False)  # torch's `_metadata`
    metadata: dict[str, str] = field(default_factory=dict)
    provenance: dict[str, Any] | None = None
    format: str = ""
    key: str | None = None
    other_sets: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    checksummed: bool = False  # reading the tensors checks them against sums in the file
    files: list[BinaryIO] = field(default_factory=list, repr=False)
    skipped: list[str] = field(default_factory=list)  # all that the container holds and that is not among the entries
    unpacked: list[BinaryIO] = field(default_factory=list, repr=False)  # temporary files, which tensors are read from
    pieces: dict[str, Piece] = field(default_factory=dict, repr=False)  # of DTensors, until the ranks are joined
    is_partial: bool = False  # one file of a set, opened by itself

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for key, entry in self.entries.items():
            for name, tensor in ((key, entry),) if isinstance(entry, Tensor) else named_tensors(key, entry):
                if name in tensors:
                    raise BadInput(f"two tensors have the name {name!r}")
                tensors[name] = tensor
        return tensors

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def items(self) -> ItemsView[str, Tensor]:
        return self._tensors.items()

    def values(self) -> ValuesView[Tensor]:
        return self._tensors.values()

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        for file in self.files + self.unpacked:
            file.close()

    def check_unchanged(self) -> None:
        """Each read does this for its own file."""
        for file in self.files:
            if not file.closed:
                open_files.watch(file).check(file)

    def skip(self, names: list[str], why: str = "skipped what is not weights") -> None:
        if names:
            self.skipped += names
            self.warnings.append(f"{why}: {listing(names, 12)}")

    def absorb(self, part: Checkpoint, prefix: str = "") -> None:
        """Take over the open files of a checkpoint that this one is made from, and what it has to report."""
        self.files += part.files
        self.unpacked += part.unpacked
        self.checksummed |= part.checksummed
        self.skipped = list(dict.fromkeys(self.skipped + [prefix + name for name in part.skipped]))
        told = [f"{prefix[:-1]}: {message}" if prefix else message for message in part.warnings]
        self.warnings = list(dict.fromkeys(self.warnings + told))

    @property
    def paths(self) -> list[Path]:
        return [Path(file.name) for file in self.files]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.values())

    @property
    def ties(self) -> list[list[str]]:
        """Groups of names that are one tensor."""
        if len(set(self.values())) == len(self):
            return []
        names: dict[Tensor, list[str]] = {}
        for name, tensor in self.items():
            names.setdefault(tensor, []).append(name)
        return [group for group in names.values() if len(group) > 1]

    def mapped(self, change: Callable[[str, Tensor], Tensor]) -> Checkpoint:
        """With every tensor changed. Tied tensors are changed once, under their first name, and stay tied."""
        changed: dict[Tensor, Tensor] = {}

        def once(name: str, tensor: Tensor) -> Tensor:
            if tensor not in changed:
                changed[tensor] = change(name, tensor)
            return changed[tensor]

        return replace(self, entries={key: map_entry(key, entry, once) for key, entry in self.entries.items()})

    def tied(self, groups: list[list[str]]) -> Checkpoint:
        first = {name: self[group[0]] for group in groups for name in group}
        entries = {key: map_entry(key, entry, first.get) for key, entry in self.entries.items()}
        return replace(self, entries=entries)

    def without_prefix(self, prefix: str) -> Checkpoint:
        if not any(key.startswith(prefix) for key in self.entries):
            raise BadInput(f"no name starts with {prefix!r}; the first is {next(iter(self.entries))!r}")
        if all(key.startswith(prefix + ".") for key in self.entries if key.startswith(prefix)):
            prefix += "."
        entries: dict[str, Any] = {}
        for key, entry in self.entries.items():
            if (short := key.removeprefix(prefix)) in entries or not short:
                raise BadInput(f"without {prefix!r}, {key!r} would have {'a name in use' if short else 'no name'}")
            entries[short] = entry
        modules = self.module_metadata
        if modules is not None:
            # The wrapped module's own entry replaces the wrapper's.
            inside = {name: info for name, info in modules.items() if f"{name}.".startswith(prefix)}
            modules = {name: info for name, info in modules.items() if name not in inside}
            modules |= {name[len(prefix) :]: info for name, info in inside.items()}
        metadata = {key.removeprefix(prefix): text for key, text in self.metadata.items()}  # a component's config
        return replace(self, entries=entries, module_metadata=modules, metadata=metadata)


def named_tensors(name: str, entry: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(entry, Tensor):
        yield name, entry
    elif isinstance(entry, Packed):
        yield from named_tensors(name, entry.state)
    elif isinstance(entry, tuple | list | dict):
        for key, member in entry.items() if isinstance(entry, dict) else enumerate(entry):
            yield from named_tensors(f"{name}.{key}", member)


def map_entry(name: str, entry: Any, change: Callable[[str, Tensor], Any]) -> Any:
    if isinstance(entry, Tensor):
        return change(name, entry)
    if isinstance(entry, Packed):
        return Packed(entry.kind, map_entry(name, entry.state, change))
    if isinstance(entry, dict):
        return {key: map_entry(f"{name}.{key}", member, change) for key, member in entry.items()}
    if isinstance(entry, tuple | list):
        return type(entry)(map_entry(f"{name}.{index}", member, change) for index, member in enumerate(entry))
    return entry


def listing(names: list[str], most: int = 6) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
