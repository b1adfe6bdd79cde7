"""safetensors: a length, a JSON header, then the tensors' bytes with no gaps."""

import json
import struct
from typing import Any, BinaryIO

from zoo.checkpoints import limits, notes
from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.digest import Provenance
from zoo.checkpoints.dtypes import DTYPES, FP4_PAIRS, FROM_SAFETENSORS
from zoo.checkpoints.io import json_text
from zoo.checkpoints.io.regions import CUT_SHORT, FileRegion
from zoo.checkpoints.io.stored import stored_tensor
from zoo.errors import BadInput

_METADATA = "__metadata__"


def read(region: FileRegion, key: str | None) -> Checkpoint:
    (length,) = struct.unpack("<Q", region.read(0, 8))
    limits.check_header(length)
    header = json_text.read(region.part(8, length), "header")
    metadata = header.pop(_METADATA, None) or {}
    limits.check_count(len(header))
    if not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("its metadata is not all text")
    data = region.part(8 + length, region.size - 8 - length)
    arrays, end = {}, 0
    for name, info in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        start, stop = info["data_offsets"]
        if info["dtype"] not in FROM_SAFETENSORS:
            raise BadInput(f"the tensor {name!r} has the unsupported type {info['dtype']}")
        if stop > data.size:
            raise BadInput(f"the tensor {name!r} ends {stop - data.size:,} bytes past the end: {CUT_SHORT}")
        dtype, shape = FROM_SAFETENSORS[info["dtype"]], tuple(info["shape"])
        if dtype == FP4_PAIRS:  # The header counts values, and torch counts bytes.
            if not shape or shape[-1] % 2:
                raise BadInput(f"the 4-bit tensor {name!r} has the shape {shape}, whose rows don't fill whole bytes")
            shape = (*shape[:-1], shape[-1] // 2)
        arrays[name] = stored_tensor(data, dtype, shape, start)
        if start != end or stop - start != arrays[name].nbytes:
            raise BadInput(f"the offsets of {name!r} overlap another's, or do not fit its shape: the file is damaged")
        end = stop
    if end != data.size:
        raise BadInput(f"{data.size - end:,} bytes follow the last tensor: the file is damaged")
    note = notes.loads(metadata.pop("zoo")) if "zoo" in metadata else {}
    checkpoint = notes.restore({name: arrays[name] for name in header}, note)
    checkpoint.metadata = metadata
    return checkpoint


def write(checkpoint: Checkpoint, file: BinaryIO, provenance: Provenance, drop_tied: bool) -> None:
    arrays, note = notes.flatten(checkpoint, drop_tied)
    # Wide types first, so that every tensor is aligned to its element size.
    in_file_order = sorted(arrays, key=lambda name: -DTYPES[arrays[name].dtype].size)
    offsets, end = {}, 0
    for name in in_file_order:
        offsets[name] = [end, end := end + arrays[name].nbytes]
    header = {}
    for name, tensor in arrays.items():
        code = DTYPES[tensor.dtype].safetensors
        if code is None or name == _METADATA:
            raise BadInput(f"safetensors can't hold the {tensor.dtype} tensor {name!r}: write .pt or .npz")
        shape = (*tensor.shape[:-1], 2 * tensor.shape[-1]) if tensor.dtype == FP4_PAIRS else tensor.shape
        header[name] = {"dtype": code, "shape": shape, "data_offsets": offsets[name]}

    listed = _compact(header)[1:]

    def encoded(origin: dict[str, Any]) -> bytes:
        metadata = {"format": "pt", **checkpoint.metadata, "zoo": notes.dumps(note, origin)}
        return _compact({_METADATA: metadata})[:-1] + (b"," if header else b"") + listed

    room = len(encoded(provenance.draft()))
    room += -room % 8
    limits.check_header(room)
    file.seek(8 + room)
    for name in in_file_order:
        for chunk in arrays[name].stream():
            file.write(chunk)
    file.seek(0)
    file.write(struct.pack("<Q", room) + encoded(provenance.final()).ljust(room))


def _compact(table: dict[str, Any]) -> bytes:
    return json.dumps(table, separators=(",", ":"), ensure_ascii=False, check_circular=False).encode()
