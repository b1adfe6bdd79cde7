"""zoo's note inside a file: provenance, and what a format of plain named arrays can't say by itself.

It is `__metadata__["zoo"]` in safetensors, `metadata["zoo"]` in a shard index, the member `archive/zoo.json` of a torch
zip, and the key `zoo` in ONNX and GGUF. In npz it follows `zoo:` in the zip's comment, and past 65,535 bytes goes on in
the members' comments.

version          2 if it has `quantized`, and otherwise 1.
provenance       `source`, `hash` (`sha256:` up to 512 MiB, then `xxh128:`), `options` and `zoo`. A calibrated file has
                 `weights` too: two sums with fixed signs for each of the source's matrices.
ties             Lists of names that are one tensor.
quantized        For each name, its `axis` or null, and the names of its `codes`, `scale` and `zero_point` arrays.
                 Version 1 has no `codes`: they are under the name itself.
entries          The state dict's structure, where it is not just the stored arrays: "tensor", {"torch": dtype or
                 scheme}, {"value": ...}, {"tuple": [...]}, {"list": [...]}, {"dict": [[key, ...], ...]} or
                 {"packed": [class, ...]}. A tensor inside one is stored as NAME.0 or NAME.key.
module_metadata  torch's `_metadata`.
metadata         The source's text metadata, in npz and torch files.
widened          In npz, the true types of arrays that are stored as float32.
order            In an index with --drop-tied, all names in order.
"""

import json
from typing import Any

from zoo.checkpoints import limits
from zoo.checkpoints.checkpoint import Checkpoint, Packed, TorchName
from zoo.checkpoints.digest import fingerprint
from zoo.checkpoints.dtypes import DTYPES, QSCHEMES
from zoo.checkpoints.io import json_text
from zoo.checkpoints.tensor import Quantization, Tensor
from zoo.errors import BadInput
from zoo.redaction import Redactor, public_arguments

VERSION = 2
Note = dict[str, Any]
# Loaders cast whatever has a weight's name and shape, and only log a missing one. A wrong shape makes them raise.
_STOPS_LOADERS = Tensor.of_bytes("float32", (0,), b"")


def dumps(note: Note, provenance: dict[str, Any] | None) -> str:
    if provenance and (arguments := provenance.get("options", {}).get("model_args")):
        provenance = provenance | {"options": provenance["options"] | {"model_args": public_arguments(arguments)}}
    version = VERSION if "quantized" in note else 1  # Version 2 changed nothing else.
    return json.dumps({"version": version, "provenance": Redactor()(provenance), **note}, separators=(",", ":"))


def loads(text: str | bytes) -> Note:
    note = json_text.loads(text, "note")
    if note["version"] not in range(1, VERSION + 1):
        raise BadInput(f"it was written in version {note['version']} of zoo's format: upgrade zoo to read it")
    if not isinstance(note.get("provenance"), dict | None):
        raise ValueError("the provenance is not an object")
    return dict(note)


def flatten(checkpoint: Checkpoint, drop_tied: bool) -> tuple[dict[str, Tensor], Note]:
    """The plain arrays to store, and the note from which `restore` rebuilds the checkpoint."""
    ties = checkpoint.ties
    dropped = {name for group in ties for name in group[1:]} if drop_tied else set()
    arrays: dict[str, Tensor] = {}
    quantized: dict[str, Any] = {}
    for name, tensor in checkpoint.items():
        if name in dropped:
            continue
        scaling = tensor.quantization
        arrays[name] = _STOPS_LOADERS if scaling else tensor
        if scaling:
            quantized[name] = {"axis": scaling.axis}
            for role, part in (("codes", tensor.codes()), ("scale", scaling.scale), ("zero_point", scaling.zero_point)):
                part_name = f"{name}.q_{role}"
                while part_name in checkpoint:
                    part_name += "_"
                arrays[part_name], quantized[name][role] = part, part_name
    limits.check_count(len(arrays))
    note: Note = {"ties": ties, "quantized": quantized, "module_metadata": checkpoint.module_metadata}
    if dropped or not all(isinstance(entry, Tensor) for entry in checkpoint.entries.values()):
        note["entries"] = {key: describe(entry) for key, entry in checkpoint.entries.items()}
    return arrays, {key: value for key, value in note.items() if value}


def restore(arrays: dict[str, Tensor], note: Note) -> Checkpoint:
    """Other tools edit files and keep their metadata, so a note never hides or replaces an array that is there."""
    tensors = dict(arrays)
    for name, parts in note.get("quantized", {}).items():
        codes = parts.get("codes", name)  # Version 1 kept them under the weight's name.
        if name in tensors and (codes == name or not tensors[name].size):
            if missing := [part for part in (codes, parts["scale"], parts["zero_point"]) if part not in tensors]:
                raise BadInput(f"the quantized tensor {name!r} has lost {missing[0]!r}")
            scaling = Quantization(tensors.pop(parts["scale"]), tensors.pop(parts["zero_point"]), parts["axis"])
            tensors[name] = (tensors[name] if codes == name else tensors.pop(codes)).quantized(scaling)
    retie(tensors, note.get("ties", []), restore_dropped="entries" in note)
    entries = {key: _rebuild(key, shape, tensors, 0) for key, shape in note.get("entries", {}).items()}
    modules = checked_module_metadata(note.get("module_metadata"))
    return Checkpoint(entries | tensors, modules, text_metadata(note), note.get("provenance"))


def retie(tensors: dict[str, Tensor], ties: list[list[str]], restore_dropped: bool = False) -> None:
    """Tie the copies that are still equal."""
    for group in ties:
        present = [name for name in group if name in tensors]
        if not present:
            continue
        first = tensors[present[0]]
        expected = fingerprint(first) if len(present) > 1 else None
        for name in group:
            if name not in tensors:
                if restore_dropped:
                    tensors[name] = first
            elif tensors[name] is not first and fingerprint(tensors[name]) == expected:
                tensors[name] = first


def text_metadata(note: Note) -> dict[str, str]:
    return {key: str(value) for key, value in note.get("metadata", {}).items()}


def checked_module_metadata(modules: Any) -> dict[str, Any] | None:
    if modules is not None and not all(isinstance(info, dict) for info in modules.values()):
        raise ValueError("the module metadata is not a table of tables")
    return modules or None


def describe(entry: Any) -> Any:
    """An entry's structure as JSON, with "tensor" in the place of each tensor."""
    if isinstance(entry, Tensor):
        return "tensor"
    if isinstance(entry, TorchName):
        return {"torch": entry.name}
    if isinstance(entry, Packed):
        return {"packed": [entry.kind, describe(entry.state)]}
    if isinstance(entry, dict):
        return {"dict": [[key, describe(member)] for key, member in entry.items()]}
    if isinstance(entry, tuple | list):
        return {type(entry).__name__: [describe(member) for member in entry]}
    return {"value": entry}


def _rebuild(name: str, description: Any, tensors: dict[str, Tensor], depth: int) -> Any:
    limits.check_nesting(depth)
    match description:
        case "tensor":
            if name not in tensors:
                raise BadInput(f"its metadata lists the tensor {name!r}, which is missing")
            return tensors.pop(name)
        case {"torch": str(known)} if known in DTYPES or known in QSCHEMES:
            return TorchName(known)
        case {"packed": [str(kind), state]}:
            return Packed(kind, _rebuild(name, state, tensors, depth + 1))
        case {"dict": list(pairs)}:
            return {key: _rebuild(f"{name}.{key}", member, tensors, depth + 1) for key, member in pairs}
        case {"tuple": list(members)} | {"list": list(members)}:
            rebuilt = [_rebuild(f"{name}.{at}", member, tensors, depth + 1) for at, member in enumerate(members)]
            return tuple(rebuilt) if "tuple" in description else rebuilt
        case {"value": None | bool() | int() | float() | str() as value}:
            return value
    raise ValueError(f"the entry {name!r} has an unknown structure")
