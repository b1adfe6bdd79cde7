"""Some of a graph's nodes as a graph of their own."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx_ir import Node, Value, serde

from zoo.models.onnx.graph import Graph, bodies_of, reads, results_of

_INITIALIZERS_NEED_NO_INPUT = 4  # from this version of the format on


def inputs_of(graph: Graph, nodes: Sequence[Node], outputs: Sequence[Value] = ()) -> list[Value]:
    """What they take from the rest, apart from constants."""
    made = {value for node in nodes for value in node.outputs}
    used = dict.fromkeys((*(value for node in nodes for value in reads(node)), *outputs))
    return [value for value in used if value not in made and value not in graph.constants]


def excerpt(
    graph: Graph, nodes: Sequence[Node], outputs: Sequence[Value], given: Mapping[Value, Any]
) -> onnx.ModelProto:
    """`given` are its inputs, each with an example, or with None to be declared as in the graph."""
    model = onnx.ModelProto(ir_version=max(graph.model.ir_version, _INITIALIZERS_NEED_NO_INPUT))
    model.opset_import.extend(helper.make_opsetid(*pair) for pair in graph.opsets.items())
    model.graph.name = "excerpt"
    for node in nodes:
        serde.serialize_node_into(model.graph.node.add(), node)
    for value in dict.fromkeys((*(value for node in nodes for value in reads(node)), *outputs)):
        if value in graph.constants and value not in given and value.const_value is not None:
            serde.serialize_tensor_into(stored := model.graph.initializer.add(), value.const_value)
            stored.name = str(value.name)
    model.graph.input.extend(declared(value, example) for value, example in given.items())
    model.graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in outputs)
    return model


def alone(graph: Graph, node: Node, given: Mapping[Value, Any]) -> onnx.ModelProto:
    """Without names, so that nodes which are alike give the same bytes. Its inputs are in the order of `given`."""
    model = excerpt(graph, [node], results_of(node), given)
    if not bodies_of(node):
        body, (own,), names = model.graph, model.graph.node, {"": ""}
        for item in (*body.input, *body.initializer, *body.output):
            item.name = names.setdefault(item.name, str(len(names)))
        own.input[:], own.output[:] = [names[name] for name in own.input], [names[name] for name in own.output]
        for field in ("name", "doc_string", "metadata_props"):
            own.ClearField(field)
    return model


def declared(value: Value, example: Any) -> onnx.ValueInfoProto:
    name = str(value.name)
    if isinstance(example, np.ndarray):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(example.dtype), example.shape)
    if isinstance(example, list) and (example or value.type is None):
        kind = helper.np_dtype_to_tensor_dtype(example[0].dtype) if example else onnx.TensorProto.FLOAT
        return helper.make_tensor_sequence_value_info(name, kind, None)
    return serde.serialize_value(value)
