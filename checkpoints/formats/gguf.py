"""GGUF, whole or split. The package's own reader builds an array for every token, which takes seconds."""

import json
import math
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import gguf

from zoo.checkpoints import limits, notes
from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.encodings import ggml
from zoo.checkpoints.formats.gguf_header import Header
from zoo.checkpoints.io.paths import allow_open_files, beside
from zoo.checkpoints.io.regions import FileRegion
from zoo.checkpoints.io.stored import stored_tensor
from zoo.checkpoints.tensor import Tensor, check_shape
from zoo.errors import BadInput

PLAIN_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64"} | {
    f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)
}
_PART = re.compile(r"(.*-)\d{5}(-of-\d{5}.*)", re.I)


def read(region: FileRegion, key: str | None) -> Checkpoint:
    given = read_part(region)
    count, number = (int(given.metadata.get(f"split.{name}", 0)) for name in ("count", "no"))
    if count < 2:
        return given
    path = Path(str(region.file.name))
    if not (named := _PART.fullmatch(path.name)):
        raise BadInput(
            f"it is part {number + 1} of {count}, and only a name like NAME-00001-of-{count:05}.gguf finds the rest"
        )
    whole = Checkpoint({})
    allow_open_files(count)
    with ExitStack() as opened:
        for index in range(count):
            part, name = given, f"{named[1]}{index + 1:05}{named[2]}"
            if index != number:
                whole.files.append(opened.enter_context(open(beside(path, name, "part"), "rb")))
                part = read_part(FileRegion(whole.files[-1]))
            place = (part.metadata.get("split.no"), part.metadata.get("split.count"))
            if place != (str(index), str(count)) or not whole.entries.keys().isdisjoint(part.entries):
                raise BadInput(f"{name} is not part {index + 1} of this set")
            whole.entries |= part.entries
            whole.metadata = part.metadata | whole.metadata
            whole.provenance = whole.provenance or part.provenance
            whole.absorb(part)
        if str(len(whole.entries)) != (stated := whole.metadata.get("split.tensors.count")):
            raise BadInput(f"its parts hold {len(whole.entries)} tensors, and say that there are {stated}")
        opened.pop_all()
    whole.metadata = {name: text for name, text in whole.metadata.items() if not name.startswith("split.")}
    return whole


def read_part(region: FileRegion) -> Checkpoint:
    header = Header(region)
    magic, version, tensors, facts = header.numbers("4sIQQ")
    if magic != b"GGUF":
        raise BadInput(f"{region.file.name} is not a GGUF file")
    if version not in (2, 3):
        what = "is big-endian" if not version & 0xFFFF else f"has the version {version}"
        raise BadInput(f"this GGUF file {what}, and zoo reads little-endian ones of versions 2 and 3")
    limits.check_count(max(tensors, facts))
    checkpoint, long_arrays = Checkpoint({}), []
    for _ in range(facts):
        name, value = header.text(), header.value(*header.numbers("I"))
        if value is None:
            long_arrays.append(name)
        elif name == "zoo":  # The key is reserved in every file that zoo writes.
            checkpoint.provenance = notes.loads(value)["provenance"] if str(value).startswith('{"version"') else None
        else:
            checkpoint.metadata[name] = value if isinstance(value, str) else json.dumps(value)
    listed: list[tuple[Any, ...]] = [
        (header.text(), header.numbers(f"{header.numbers('I')[0]}Q")[::-1], *header.numbers("IQ"))
        for _ in range(tensors)
    ]
    alignment = int(checkpoint.metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT))
    start, end, found = header.position + -header.position % alignment, 0, {}
    for name, shape, kind, offset in sorted(listed, key=lambda entry: (entry[3], math.prod(entry[1]))):
        found[name] = _tensor(name, region, start + offset, shape, kind)
        if offset != end + -end % alignment:
            raise BadInput(f"{name!r} does not start where the tensor before it ends: the file is damaged")
        end = offset + found[name].stored_bytes
    if len(found) != tensors:
        raise BadInput("two of its tensors have one name")
    checkpoint.entries = {name: found[name] for name, *_ in listed}
    checkpoint.skip(long_arrays)
    if (rest := region.size - start - end) >= alignment:
        checkpoint.skip([f"{rest:,} bytes"], "left out what follows the last tensor")
    return checkpoint


def _tensor(name: str, region: FileRegion, start: int, shape: tuple[int, ...], number: int) -> Tensor:
    try:
        kind = gguf.GGMLQuantizationType(number)
    except ValueError:
        raise BadInput(
            f"the tensor {name!r} has the type {number}, which gguf does not know. Upgrade that package."
        ) from None
    if kind.name in PLAIN_TYPES:
        return stored_tensor(region, PLAIN_TYPES[kind.name], shape, start)
    check_shape(shape)
    length, size = ggml.block_bytes(kind)
    if not shape or shape[-1] % length:
        raise BadInput(f"the rows of {name!r}, of shape {shape}, are not whole blocks of {kind.name}")
    return ggml.decoded(stored_tensor(region, "uint8", (math.prod(shape) // length * size,), start), kind, shape)
