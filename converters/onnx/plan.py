"""Decides which nodes and values of a graph become integers, in the patterns that ONNX Runtime fuses."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import onnx

from zoo.converters.onnx.editing import users_of

# These pass codes through unchanged, so their result shares their input's range.
KEEP_RANGE = ("MaxPool", "Reshape", "Flatten")
_INTEGER_KERNELS = ("Add", "Concat", "GlobalAveragePool", "AveragePool")


@dataclass
class Plan:
    weighted: set[str] = field(default_factory=set)  # nodes whose weights become int8
    stored: set[str] = field(default_factory=set)  # values that exist only as uint8
    inherited: dict[str, str] = field(default_factory=dict)  # those that share another's range
    rectified: set[str] = field(default_factory=set)  # those that nothing reads but a sum before a ReLU


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def is_plain(node: onnx.NodeProto) -> bool:
    """A Gemm that neither scales nor turns its input is a product with a bias."""
    given = attributes(node)
    return bool(given.get("alpha", 1) == given.get("beta", 1) == 1) and not given.get("transA")


def make_plan(graph: onnx.GraphProto, spared: Collection[str]) -> Plan:
    """Matrix products give floats, so the logits and the arithmetic between a transformer's layers lose nothing."""
    plan, constants = Plan(), {tensor.name: tensor for tensor in graph.initializer}
    outputs, users = {output.name for output in graph.output}, users_of(graph)

    def store(name: str) -> None:
        """ONNX Runtime folds a ReLU or clip into the quantization that follows it."""
        while (
            len(after := users.get(name, [])) == 1 and after[0][0].op_type in ("Relu", "Clip") and name not in outputs
        ):
            name = after[0][0].output[0]
        if name not in outputs:
            plan.stored.add(name)

    for node in graph.node:
        if node.name in spared:
            continue
        if _has_int8_kernel(node, constants):
            plan.weighted.add(node.name)
            if node.op_type == "Conv":
                store(node.output[0])
        elif node.op_type in _INTEGER_KERNELS and plan.stored.issuperset(node.input):
            store(node.output[0])
            readers = [reader.op_type for reader, _ in users.get(node.output[0], [])]
            if node.op_type == "Add" and readers == ["Relu"] and node.output[0] not in outputs:
                plan.rectified |= {name for name in node.input if len(users[name]) == 1 and name not in plan.inherited}
        elif node.op_type in KEEP_RANGE and node.input[0] in plan.stored and node.output[0] not in outputs:
            plan.stored.add(node.output[0])
            plan.inherited[node.output[0]] = node.input[0]
    return plan


def _has_int8_kernel(node: onnx.NodeProto, constants: dict[str, onnx.TensorProto]) -> bool:
    if node.op_type not in ("Conv", "Gemm", "MatMul") or node.input[0] in constants:
        return False
    if not all(name in constants for name in node.input[1:] if name):
        return False
    weight, given = constants[node.input[1]], attributes(node)
    if weight.data_type != onnx.TensorProto.FLOAT:
        return False
    if node.op_type == "Conv":
        return len(weight.dims) in (3, 4) and given.get("auto_pad", b"NOTSET") == b"NOTSET"
    biases = [constants[name] for name in node.input[2:] if name]
    return is_plain(node) and len(weight.dims) == 2 and all(len(bias.dims) == 1 for bias in biases)
