"""An ONNX file's initializers. The protobuf is walked in place, so the weights stay in the file until they are read."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx

from zoo.checkpoints import limits, notes
from zoo.checkpoints.arrays import from_array
from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.dtypes import DTYPES
from zoo.checkpoints.paths import beside
from zoo.checkpoints.regions import CUT_SHORT, FileRegion, stored_tensor
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput

_MODEL_GRAPH, _MODEL_METADATA = 7, 14
_GRAPH_INITIALIZER, _GRAPH_SPARSE_INITIALIZER = 5, 15
_TENSOR_RAW_DATA = 9


def read(region: FileRegion, key: str | None) -> Checkpoint:
    fields = [(number, body) for number, _, body in _fields(region)]
    graph = next((body for number, body in fields if number == _MODEL_GRAPH), None)
    if graph is None:
        raise BadInput(f"it starts like an ONNX model and has no graph: {CUT_SHORT}")
    stored = []
    for number, _, body in _fields(graph):
        if number == _GRAPH_SPARSE_INITIALIZER:
            raise BadInput("it has sparse initializers, which zoo does not read")
        if number == _GRAPH_INITIALIZER:
            stored.append(body)
            limits.check_count(len(stored))
    if not stored:
        raise BadInput("it is an ONNX graph with no weights (no initializers)")
    side_files: dict[Path, BinaryIO] = {}
    try:
        tensors = dict(_initializer(body, side_files) for body in stored)
        if len(tensors) != len(stored):
            raise BadInput("two of its initializers have one name")
        pairs = (_parsed(onnx.StringStringEntryProto, body) for number, body in fields if number == _MODEL_METADATA)
        metadata = {str(pair.key): str(pair.value) for pair in pairs}
        provenance = notes.loads(metadata.pop("zoo"))["provenance"] if "zoo" in metadata else None
    except BaseException:
        for file in side_files.values():
            file.close()
        raise
    return Checkpoint(tensors, metadata=metadata, provenance=provenance, files=list(side_files.values()))


def _initializer(region: FileRegion, side_files: dict[Path, BinaryIO]) -> tuple[str, Tensor]:
    data, rest = None, []
    for number, whole, body in _fields(region):
        if number == _TENSOR_RAW_DATA:
            data = body
        else:
            rest.append(whole.read(0, whole.size))
    proto = onnx.TensorProto.FromString(b"".join(rest))
    name, dtype = str(proto.name), np.dtype(onnx.helper.tensor_dtype_to_np_dtype(proto.data_type)).name
    if dtype not in DTYPES:
        raise BadInput(f"the initializer {name!r} has the unsupported type {dtype}")
    if proto.data_location == onnx.TensorProto.EXTERNAL:
        where = {entry.key: entry.value for entry in proto.external_data}
        path = beside(Path(region.file.name), where["location"], "side file")
        if path not in side_files:
            side_files[path] = open(path, "rb")  # noqa: SIM115
        return name, stored_tensor(FileRegion(side_files[path]), dtype, tuple(proto.dims), int(where.get("offset", 0)))
    if data is None:
        return name, from_array(onnx.numpy_helper.to_array(proto))
    tensor = stored_tensor(data, dtype, tuple(proto.dims))
    if tensor.nbytes != data.size:
        raise BadInput(f"the initializer {name!r} does not fit its shape: the file is damaged")
    return name, tensor


def _parsed(message: Any, region: FileRegion) -> Any:
    limits.check_header(region.size, "metadata")
    return message.FromString(region.read(0, region.size))


def _fields(message: FileRegion) -> Iterator[tuple[int, FileRegion, FileRegion]]:
    """Each field's number, its whole encoding, and its body."""
    position = 0
    for _ in range(8 * limits.TENSORS):
        if position == message.size:
            return
        head = message.read(position, min(20, message.size - position))
        tag, used = _varint(head, 0)
        if tag & 7 == 2:
            length, used = _varint(head, used)
        elif tag & 7 == 0:
            length = _varint(head, used)[1] - used
        elif tag & 7 in (1, 5):
            length = 8 if tag & 7 == 1 else 4
        else:
            raise BadInput("it starts like an ONNX model and does not parse as one: the file is damaged")
        yield tag >> 3, message.part(position, used + length), message.part(position + used, length)
        position += used + length
    raise BadInput(f"its graph has more than the limit of {8 * limits.TENSORS:,} entries")


def _varint(data: bytes, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise BadInput(CUT_SHORT)
