"""A graph in a form that can be walked: sorted, with its functions inlined and its constants as arrays."""

import copy
import mmap
import os
import tempfile
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
import onnx_ir
from onnx_ir import AttributeType, Node, Value
from onnx_ir.passes import common as passes

from zoo.checkpoints.formats.onnx import outline
from zoo.checkpoints.io.paths import beside, inside
from zoo.checkpoints.io.regions import FileRegion
from zoo.errors import BadInput, blaming

_HEAVY, _LARGE = 256 << 20, 512 << 10  # bytes of all constants, and of one, from which they wait in a file


def read_graph(path: Path) -> onnx.ModelProto:
    """Without its side files."""
    with blaming(f"{path} is not a valid ONNX file"):
        return _with_valid_names(onnx.load(path, format="protobuf", load_external_data=False))


def read_outline(path: Path) -> onnx.ModelProto:
    """For questions about its nodes and types. Reading the weights would take twice their size in memory."""
    with blaming(f"{path} is not a valid ONNX file"), open(path, "rb") as file:
        try:
            return _with_valid_names(outline(FileRegion(file)))
        except BadInput as error:
            raise ValueError(str(error)) from error


def _with_valid_names(model: onnx.ModelProto) -> onnx.ModelProto:
    named = (*model.graph.input, *model.graph.output, *model.graph.initializer)
    texts = (text for node in _every_node(model) for text in (node.op_type, node.name, *node.input, *node.output))
    if any(isinstance(text, bytes) for text in (*texts, *(item.name for item in named))):
        raise ValueError("a name in it is no UTF-8")  # protobuf lets that through.
    return model


def side_files_of(path: Path) -> list[str]:
    """Their names, each of which stays inside the graph's folder."""
    tensors = onnx.external_data_helper._get_all_tensors(read_outline(path))
    names = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return sorted(name for name in names if inside(path.parent, name, "side file"))


class Graph:
    """It keeps nothing of the message that it is made from, which is as large as the weights."""

    def __init__(self, source: onnx.ModelProto, path: Path) -> None:
        self.path = path
        with blaming(f"{path} is not a valid ONNX file"):
            model, self._named = onnx_ir.from_proto(_without_maps(source)), {one.name for one in _every_node(source)}
            passes.InlinePass()(model)
            model.graph.sort()
            passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
            passes.NameFixPass()(model)
            self.model, self.nodes = model, list(model.graph)
            stored = [value for body in model.graphs() for value in body.initializers.values()]
            is_heavy = sum(value.const_value.nbytes for value in stored if value.const_value is not None) > _HEAVY
            with tempfile.TemporaryFile(prefix="zoo-") as spare:
                self.constants = {value: self._detached(value, spare if is_heavy else None) for value in stored}
        for node in model.graph.all_nodes():
            for name, item in list(node.attributes.items()):
                if item.type == AttributeType.TENSOR:
                    node.attributes[name] = onnx_ir.AttrTensor(name, onnx_ir.tensor(np.array(item.value.numpy())))
        self.inputs = [value for value in model.graph.inputs if value not in self.constants]
        self.outputs = list(model.graph.outputs)
        self.opsets = {"" if name == "ai.onnx" else name: version for name, version in model.opset_imports.items()}

    @cached_property
    def by_name(self) -> dict[str, Value]:
        """What the nodes outside any branch or loop make."""
        return {str(value.name): value for node in self.nodes for value in results_of(node)}

    def label(self, node: Node) -> str:
        """As a viewer shows it. A node need not have a name."""
        made = next(iter(results_of(node)), None)
        return str(node.name) if node.name in self._named or not made else f"{node.op_type} ({made.name})"

    def _detached(self, value: Value, spare: IO[bytes] | None) -> np.ndarray:
        tensor = value.const_value
        assert tensor is not None
        if isinstance(tensor, onnx_ir.ExternalTensor):
            side = beside(self.path, str(tensor.location), "side file")
            data = np.asarray(np.memmap(side, np.uint8, "c", tensor.offset or 0, tensor.nbytes))
            if tensor.dtype.bitwidth < 8:
                return onnx_ir.PackedTensor(data, tensor.dtype, shape=tensor.shape).numpy()
            return data.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy())
        array = _mapped(tensor.numpy(), spare) if spare and tensor.nbytes > _LARGE else np.array(tensor.numpy())
        if tensor.dtype == onnx_ir.DataType.STRING:
            value.const_value = onnx_ir.StringTensor(array, name=value.name)
            return np.char.decode(array.astype(bytes)).astype(object)
        value.const_value = onnx_ir.Tensor(array, tensor.dtype, name=value.name)
        return array


def _mapped(array: np.ndarray, file: IO[bytes]) -> np.ndarray:
    start = file.seek(0, os.SEEK_END)
    start += file.write(bytes(-start % mmap.PAGESIZE))
    file.write(array.tobytes())
    file.flush()
    return np.asarray(np.memmap(file, np.uint8, "c", start, array.nbytes)).view(array.dtype).reshape(array.shape)


def let_go_of(constant: Any) -> None:
    """If it is mapped, its pages leave this process until they are read again."""
    while isinstance(constant, np.ndarray):
        constant = constant.base
    if isinstance(constant, mmap.mmap):
        constant.madvise(mmap.MADV_DONTNEED)


def results_of(node: Node) -> list[Value]:
    """Without those that are left out."""
    return [value for value in node.outputs if value.name]


def bodies_of(node: Node) -> dict[str, onnx_ir.Graph]:
    return {name: item.as_graph() for name, item in node.attributes.items() if item.type == AttributeType.GRAPH}


def reads(node: Node) -> list[Value]:
    """Its operands, and what its branches or its loop take from around them."""
    found = dict.fromkeys(value for value in node.inputs if value is not None)
    for body in bodies_of(node).values():
        used = (*(value for inner in body for value in reads(inner)), *body.outputs)
        found |= dict.fromkeys(value for value in used if value.graph is not body)
    return list(found)


def leading_to(values: Iterable[Value], among: list[Node]) -> list[Node]:
    """Those that the values depend on, in their order."""
    needed, found = set(values), []
    for node in reversed(among):
        if needed.intersection(node.outputs):
            needed.update(reads(node))
            found.append(node)
    return found[::-1]


def _without_maps(model: onnx.ModelProto) -> onnx.ModelProto:
    """onnx-ir can't hold the type of scikit-learn's probabilities."""
    maps = [item.name for item in model.graph.output if item.type.sequence_type.elem_type.HasField("map_type")]
    model = copy.deepcopy(model) if maps else model
    for item in (item for item in (*model.graph.output, *model.graph.value_info) if item.name in maps):
        item.ClearField("type")
    return model


def _every_node(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    waiting = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    while waiting:
        yield (node := waiting.pop())
        waiting += [inner for item in node.attribute for inner in item.g.node]
