"""The parts of a graph, and what it computes in."""

from collections.abc import Iterator
from typing import Any

import onnx
from onnx import TensorProto

HALVES = {TensorProto.BFLOAT16: "bf16", TensorProto.FLOAT16: "fp16"}
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
_INTEGER_OPERATORS = ("quantize", "qlinear", "integer", "qgemm", "qattention", "qembed", "qmoe", "nbits", "bnb4")


def bodies_of(model: onnx.ModelProto) -> Iterator[Any]:
    """All that holds nodes: the graph, its branches and loops, and the functions. The innermost come first."""

    def within(body: Any) -> Iterator[Any]:
        for attribute in (attribute for node in body.node for attribute in node.attribute):
            for inner in (*attribute.graphs, *[attribute.g] * attribute.HasField("g")):
                yield from within(inner)
        yield body

    return (found for body in (*model.functions, model.graph) for found in within(body))


def nodes_of(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for body in bodies_of(model) for node in body.node]


def used_names(model: onnx.ModelProto) -> set[str]:
    outputs = (getattr(item, "name", item) for body in bodies_of(model) for item in body.output)
    return {*outputs, *(name for node in nodes_of(model) for name in node.input)}


def is_integer(node: Any) -> bool:
    return any(word in node.op_type.lower() for word in _INTEGER_OPERATORS)


def narrow_arithmetic(model: onnx.ModelProto) -> str | None:
    """int8, bf16 or fp16. ONNX Runtime may round activations even where only the weights are quantized."""
    if any(map(is_integer, nodes_of(model))):
        return "int8"
    types = declared_types(model)
    return next((name for kind, name in HALVES.items() if kind in types), None)


def declared_types(model: onnx.ModelProto) -> set[int]:
    """Those of the inputs, tensors and casts in use, from which all others follow."""
    used, attributes = used_names(model), [attribute for node in nodes_of(model) for attribute in node.attribute]
    types = {item.i if item.name in TYPE_ATTRIBUTES else item.t.data_type for item in attributes}
    types |= {
        held.data_type for body in bodies_of(model) for held in getattr(body, "initializer", ()) if held.name in used
    }
    return types | {item.type.tensor_type.elem_type for item in model.graph.input if item.name in used}
