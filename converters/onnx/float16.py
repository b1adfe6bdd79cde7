"""Makes a graph float16, except for the nodes that need float32. Its inputs and outputs stay float32."""

from collections.abc import Collection, Sequence

import numpy as np
import onnx
import onnx_ir
from onnx_ir import DataType, Graph, Node, Value

from zoo.converters.onnx.hazards import Hazards
from zoo.converters.onnx.survey import LARGEST, SMALLEST_NORMAL, Feed, Survey, constant_of, is_matrix

ASKED = "--keep-float"
# Providers lack float16 kernels for these, or they hold other nodes, or they return a type of their own choice.
_ALWAYS_FLOAT32 = {"TopK", "NonMaxSuppression", "RoiAlign", "Range", "Upsample", "Min", "Max", "If", "Loop", "Scan"}
_ALWAYS_FLOAT32 |= {"RandomNormalLike", "RandomUniformLike", "Bernoulli", "EyeLike", "DequantizeLinear"}
_TAKE_EITHER = ("Cast", "Shape", "Size")


def halved(
    source: onnx.ModelProto, feeds: Sequence[Feed], spared: Collection[str]
) -> tuple[onnx.ModelProto, dict[str, str]]:
    """And the names of the nodes that were kept in float32, each with the reason. `feeds` are the graph's samples."""
    model = onnx_ir.from_proto(source)
    survey = Survey(model, source, feeds)
    hazards, nodes = Hazards(model.graph, survey), list(model.graph.all_nodes())
    kept = hazards.nodes | {node: ASKED for node in nodes if node.name in spared}
    narrow: dict[Node, Collection[int]] = {}  # the operands that each node takes in float16
    for node in (node for node in nodes if node not in kept and _can_be_halved(node, survey)):
        operands = survey.operands(node)
        # A comparison of float32 values gains nothing from rounding them first.
        if node.outputs[0] in survey.spans or any(value.dtype == DataType.FLOAT16 for value in operands.values()):
            narrow[node] = operands.keys()
            for value in node.outputs[: 1 if node.op_type == "LayerNormalization" else None]:
                if value in survey.spans:
                    value.type = onnx_ir.TensorType(DataType.FLOAT16)
    constants = {
        value: tensor for node in nodes for value in node.inputs if value and (tensor := _float_constant(value))
    }
    for value, tensor in constants.items():
        if is_matrix(value):
            is_spared = any(node.name in spared for node in value.consumers())
            if not is_spared and value not in hazards.values and _fits(tensor.numpy()):
                _store_halved(value, tensor)
        elif all(at in narrow.get(node, ()) for node, at in value.uses()):
            _store_halved(value, tensor)
    was_float = {*survey.spans, *constants}
    for graph in (model.graph, *model.graph.subgraphs()):
        _add_casts(graph, narrow, was_float)
    computing = (node for node in nodes if node in kept and node.op_type not in ("Constant", *_TAKE_EITHER))
    said = {str(node.name): kept[node] for node in computing if node.outputs[0] in was_float or node not in survey.seen}
    return onnx_ir.to_proto(model), said


def _can_be_halved(node: Node, survey: Survey) -> bool:
    is_plain = node.op_type not in (*_ALWAYS_FLOAT32, *_TAKE_EITHER) and "Sequence" not in node.op_type
    return is_plain and bool(survey.operands(node))


def _float_constant(value: Value) -> onnx_ir.TensorProtocol | None:
    return tensor if (tensor := constant_of(value)) is not None and tensor.dtype == DataType.FLOAT else None


def _fits(values: np.ndarray) -> bool:
    largest = np.abs(values).max()
    return bool(largest == 0 or SMALLEST_NORMAL <= largest <= LARGEST)


def _store_halved(value: Value, tensor: onnx_ir.TensorProtocol) -> None:
    values = tensor.numpy().astype(np.float16)
    value.const_value, value.type = onnx_ir.tensor(values, name=value.name), onnx_ir.TensorType(DataType.FLOAT16)
    if maker := value.producer():
        maker.attributes.clear()
        maker.attributes.add(onnx_ir.AttrTensor("value", value.const_value))


def _add_casts(graph: Graph, narrow: dict[Node, Collection[int]], was_float: Collection[Value]) -> None:
    """Branches and loops take and give float32 too."""
    casts: dict[Value, Node] = {}

    def cast(value: Value, before: Node | None) -> Value:
        if value not in casts:
            to, ending = (DataType.FLOAT, "fp32") if value.dtype == DataType.FLOAT16 else (DataType.FLOAT16, "fp16")
            made = Value(name=f"{value.name}.{ending}", type=onnx_ir.TensorType(to), shape=value.shape)
            casts[value] = onnx_ir.node("Cast", [value], {"to": to}, outputs=[made], name=f"{made.name}/Cast")
            graph.insert_before(before, casts[value]) if before else graph.append(casts[value])
        return casts[value].outputs[0]

    for node in [node for node in graph if node.op_type not in _TAKE_EITHER]:
        for at, value in enumerate(node.inputs):
            if value and value in was_float and (value.dtype == DataType.FLOAT16) != (at in narrow.get(node, ())):
                node.replace_input_with(at, cast(value, node))
    for at, value in enumerate(graph.outputs):
        if value in was_float and value.dtype == DataType.FLOAT16:
            graph.outputs[at] = widened = cast(value, None)
            widened.name, value.name = value.name, f"{value.name}.fp16"
