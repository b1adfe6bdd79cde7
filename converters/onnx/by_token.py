"""Gives each token its own range in dynamic int8. ONNX has one range for a whole batch, which one outlier ruins."""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from zoo.converters.onnx.editing import replace_items
from zoo.converters.onnx.plan import is_plain

_LAST_AXIS, _LEAST = "by_token/last_axis", "by_token/least"
_AXES_AS_INPUT = 18  # the opset


def scale_by_token(model: onnx.ModelProto, spared: Collection[str]) -> None:
    """Each row is divided by its largest value before a product with weights, and multiplied by it afterwards."""
    graph, nodes = model.graph, []
    matrices = {stored.name for stored in graph.initializer if len(stored.dims) == 2}
    is_recent = any(item.domain in ("", "ai.onnx") and item.version >= _AXES_AS_INPUT for item in model.opset_import)
    scaled: set[str] = set()
    for node in graph.node:
        is_weighted = node.op_type in ("MatMul", "Gemm") and node.input[1] in matrices
        if not (is_weighted and is_plain(node)) or node.name in spared:
            nodes.append(node)
            continue
        source, result, bias = node.input[0], node.output[0], list(filter(None, node.input[2:]))
        if source not in scaled:
            scaled.add(source)
            axes, settings = ([_LAST_AXIS], {}) if is_recent else ([], {"axes": [-1]})
            nodes += [
                _node("Abs", [source], f"{source}.sizes"),
                _node("ReduceMax", [f"{source}.sizes", *axes], f"{source}.largest", **settings),
                _node("Max", [f"{source}.largest", _LEAST], f"{source}.range"),
                _node("Div", [source, f"{source}.range"], f"{source}.scaled"),
            ]
        node.input[:], node.output[0] = [f"{source}.scaled", node.input[1]], f"{result}.product"
        nodes += [node, _node("Mul", [node.output[0], f"{source}.range"], f"{result}.unbiased" if bias else result)]
        nodes += [_node("Add", [f"{result}.unbiased", *bias], result)] if bias else []
    if scaled:
        replace_items(graph.node, nodes)
        graph.initializer.append(numpy_helper.from_array(np.array(1e-20, np.float32), _LEAST))
        graph.initializer.extend([numpy_helper.from_array(np.array([-1], np.int64), _LAST_AXIS)] * is_recent)


def _node(operator: str, inputs: list[str], output: str, **settings: Any) -> onnx.NodeProto:
    return helper.make_node(operator, inputs, [output], f"{output}/{operator}", **settings)
