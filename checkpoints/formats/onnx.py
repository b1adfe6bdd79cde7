"""An ONNX file's initializers and constants. The protobuf is walked in place, so the weights stay in the file."""

import math
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx

from zoo.checkpoints import limits, notes
from zoo.checkpoints.arrays import from_array, mapped
from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.dtypes import DTYPES, is_float
from zoo.checkpoints.encodings import onnx_graph, rows
from zoo.checkpoints.encodings.onnx_graph import Graph, Node
from zoo.checkpoints.io.paths import allow_open_files, beside
from zoo.checkpoints.io.regions import CUT_SHORT, FileRegion, MemoryRegion, Region
from zoo.checkpoints.io.stored import stored_tensor
from zoo.checkpoints.tensor import Tensor, check_shape
from zoo.errors import BadInput

_MODEL_GRAPH, _MODEL_METADATA, _MODEL_TRAINING, _MODEL_FUNCTION = 7, 14, 20, 25
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_SPARSE_INITIALIZER = 1, 5, 15
_FUNCTION_NAME, _FUNCTION_NODE = 1, 7
_NODE_ATTRIBUTE = 5
_ATTRIBUTE_TENSOR, _ATTRIBUTE_GRAPH, _ATTRIBUTE_GRAPHS, _ATTRIBUTE_SPARSE = 5, 6, 11, 22
_TENSOR_RAW_DATA = 9
_NARROW = {"int4": 4, "uint4": 4, "int2": 2, "uint2": 2, "float4_e2m1fn": 4}  # several to a byte
_SETTING_VALUES = 16  # Up to this many numbers in a node are a shape, an axis or the like.


def read(region: FileRegion, key: str | None) -> Checkpoint:
    fields = [(number, body) for number, _, body in _fields(region)]
    main = [body for number, body in fields if number == _MODEL_GRAPH]  # Protobuf merges a field that comes twice.
    if not main:
        raise BadInput(f"it starts like an ONNX model and has no graph: {CUT_SHORT}")
    walk = _Walk()
    try:
        walk.graph(main, "", {}, 0)
        for function in (body for number, body in fields if number == _MODEL_FUNCTION):
            parts = [(number, body) for number, _, body in _fields(function)]
            name = next(body.read(0, body.size).decode() for number, body in parts if number == _FUNCTION_NAME)
            walk.nodes([body for number, body in parts if number == _FUNCTION_NODE], f"{name}/", {}, 0)
        if not walk.found.tensors:
            raise BadInput("it is an ONNX graph with no weights (no initializers)")
        pairs = (_parsed(onnx.StringStringEntryProto, body) for number, body in fields if number == _MODEL_METADATA)
        checkpoint = onnx_graph.weights(walk.found)
        checkpoint.metadata |= {str(pair.key): str(pair.value) for pair in pairs}
        if "zoo" in checkpoint.metadata:
            checkpoint.provenance = notes.loads(checkpoint.metadata.pop("zoo"))["provenance"]
    except BaseException:
        for file in walk.side_files.values():
            file.close()
        raise
    checkpoint.files = list(walk.side_files.values())
    checkpoint.skip(walk.skipped + ["training_info" for number, _ in fields if number == _MODEL_TRAINING])
    return checkpoint


def outline(region: FileRegion) -> onnx.ModelProto:
    """The model without the values of its main graph's initializers."""
    graphs, rest = _apart(region, (_MODEL_GRAPH,))
    model = onnx.ModelProto.FromString(rest)
    for _, graph in graphs:
        initializers, rest = _apart(graph, (_GRAPH_INITIALIZER,))
        model.graph.MergeFromString(rest)
        for _, tensor in initializers:
            model.graph.initializer.add().MergeFromString(_apart(tensor, (_TENSOR_RAW_DATA,))[1])
    return model


class _Walk:
    """A scope maps the names that a graph can see to their names here: two branches may use the same one."""

    def __init__(self) -> None:
        self.found, self.skipped = Graph(), list[str]()
        self.side_files: dict[Path, BinaryIO] = {}

    def graph(self, parts: list[FileRegion], place: str, outer: dict[str, str], depth: int) -> None:
        limits.check_nesting(depth)
        scope, own, nodes = dict(outer), set(), []
        for number, _, body in chain.from_iterable(map(_fields, parts)):
            if number == _GRAPH_SPARSE_INITIALIZER:
                raise BadInput("it has sparse initializers, which zoo does not read")
            if number == _GRAPH_NODE:
                nodes.append(body)
            elif number == _GRAPH_INITIALIZER:
                name, tensor, bits = self.tensor(body)
                if name in own:
                    raise BadInput("two of its initializers have one name")
                own.add(name)
                self.add(name, tensor, bits, place, scope)
        self.nodes(nodes, place, scope, depth)

    def nodes(self, bodies: list[FileRegion], place: str, scope: dict[str, str], depth: int) -> None:
        for index, body in enumerate(bodies):
            attributes, rest = _apart(body, (_NODE_ATTRIBUTE,))
            node, settings = onnx.NodeProto.FromString(rest), {}
            label = str(node.name or f"{node.op_type}_{index}")
            for _, field in attributes:
                large, rest = _apart(field, (_ATTRIBUTE_TENSOR, _ATTRIBUTE_GRAPH, _ATTRIBUTE_GRAPHS, _ATTRIBUTE_SPARSE))
                attribute = onnx.AttributeProto.FromString(rest)
                settings[attribute.name] = attribute.i
                for number, value in large:
                    if number == _ATTRIBUTE_SPARSE:
                        raise BadInput("it has sparse constants, which zoo does not read")
                    if number != _ATTRIBUTE_TENSOR:
                        self.graph([value], f"{place}{label}/{attribute.name}/", scope, depth + 1)
                    elif node.op_type == "Constant":
                        self.constant(str(node.output[0]), *self.tensor(value)[1:], place, scope)
                    elif node.op_type != "ConstantOfShape":
                        self.skipped.append(f"{label}.{attribute.name}")
                if node.op_type == "Constant" and not large:
                    floats = from_array(np.array(attribute.floats, np.float32)) if attribute.floats else None
                    self.constant(str(node.output[0]), floats, 0, place, scope)
                elif len(attribute.floats) + len(attribute.ints) > _SETTING_VALUES or node.domain == "ai.onnx.ml":
                    self.skipped.append(f"{label}.{attribute.name}")
            inputs = [scope.get(name, name) for name in node.input]
            self.found.nodes.append(Node(node.op_type, inputs, list(node.output), settings))

    def constant(self, name: str, tensor: Tensor | None, bits: int, place: str, scope: dict[str, str]) -> None:
        self.add(name, tensor, bits, place, scope)
        if tensor and (not tensor.shape or (not is_float(tensor.dtype) and tensor.size <= _SETTING_VALUES)):
            self.found.settings.add(scope[name])

    def add(self, name: str, tensor: Tensor | None, bits: int, place: str, scope: dict[str, str]) -> None:
        scope[name] = unique = place + name if name in self.found.tensors else name
        if unique in self.found.tensors:
            raise BadInput(f"two of its tensors have the name {unique!r}")
        if tensor is None:
            self.skipped.append(unique)
        else:
            self.found.tensors[unique], self.found.bits[unique] = tensor, bits
            limits.check_count(len(self.found.tensors))

    def tensor(self, region: FileRegion) -> tuple[str, Tensor | None, int]:
        """Its name, its values unless they are text, and the bits of each."""
        raw, rest = _apart(region, (_TENSOR_RAW_DATA,))
        proto = onnx.TensorProto.FromString(rest)
        name, shape = str(proto.name), tuple(proto.dims)
        if proto.data_type == onnx.TensorProto.STRING:
            return name, None, 0
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(proto.data_type)).name
        if dtype not in DTYPES and dtype not in _NARROW:
            raise BadInput(f"the initializer {name!r} has the unsupported type {dtype}")
        check_shape(shape)
        bits = _NARROW.get(dtype) or 8 * DTYPES[dtype].size
        length = -(-math.prod(shape) * bits // 8)
        data: Region
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            where = {entry.key: entry.value for entry in proto.external_data}
            path = beside(Path(region.file.name), where["location"], "side file")
            if path not in self.side_files:
                allow_open_files(len(self.side_files))
                self.side_files[path] = open(path, "rb")  # noqa: SIM115
            data = FileRegion(self.side_files[path]).part(int(where.get("offset", 0)), length)
        elif raw:
            data = raw[-1][1]
        elif dtype in _NARROW:
            data = MemoryRegion(bytes(number & 0xFF for number in proto.int32_data))
        else:
            return name, from_array(onnx.numpy_helper.to_array(proto)), bits
        if length != data.size:
            raise BadInput(f"the initializer {name!r} does not fit its shape: the file is damaged")
        if dtype in _NARROW:
            return name, _widened(stored_tensor(data, "uint8", (length, 1)), dtype, shape), bits
        return name, stored_tensor(data, dtype, shape), bits


def _widened(packed: Tensor, dtype: str, shape: tuple[int, ...]) -> Tensor:
    """They are packed end to end, with no padding between rows."""
    bits = _NARROW[dtype]
    codes = rows.first_of(rows.unpacked(packed, bits), shape)
    if dtype.startswith("float"):
        return rows.looked_up(codes, rows.FP4_VALUES)
    if dtype.startswith("int"):
        return mapped(codes, "int8", lambda start, block: (block << (8 - bits)).view(np.int8) >> (8 - bits))
    return codes


def _apart(message: FileRegion, numbers: tuple[int, ...]) -> tuple[list[tuple[int, FileRegion]], bytes]:
    """The fields that may be large, still in the file, and the encoding of the others."""
    large, rest = [], []
    for number, whole, body in _fields(message):
        if number in numbers:
            large.append((number, body))
        else:
            rest.append(whole.read(0, whole.size))
    return large, b"".join(rest)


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
