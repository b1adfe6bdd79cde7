"""Token tables as int8, with a scale for each row. Only the rows that are looked up are decoded."""

from collections.abc import Collection

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from zoo.checkpoints.arrays import from_array
from zoo.converters.onnx.editing import replace_items, users_of
from zoo.converters.onnx.plan import attributes
from zoo.converters.weights import int8_weights

_FEWEST_VALUES = 4096  # A smaller table saves nothing.


def quantize_tables(graph: onnx.GraphProto, spared: Collection[str]) -> None:
    """Changes the graph in place. The names are those of ONNX Runtime's own quantizer."""
    users, every, first, instead = users_of(graph), users_of(graph, within_bodies=True), [], {}
    for stored in list(graph.initializer):
        name, uses = stored.name, users.get(stored.name, [])
        lookups = [
            node for node, at in uses if (node.op_type, at) == ("Gather", 0) and not attributes(node).get("axis")
        ]
        is_table = (
            len(stored.dims) == 2 and stored.data_type == TensorProto.FLOAT and np.prod(stored.dims) >= _FEWEST_VALUES
        )
        if not (lookups and is_table) or any(node.name in spared for node, _ in uses):
            continue
        quantized = int8_weights.quantize_tensor(name, from_array(numpy_helper.to_array(stored)), 0)
        codes, scales = f"{name}_quantized", f"{name}_scale"
        stored.CopyFrom(numpy_helper.from_array(quantized.numpy(), codes))
        by_row = quantized.quantization.scale.numpy().astype(np.float32)[:, None]  # type: ignore[union-attr]
        graph.initializer.append(numpy_helper.from_array(by_row, scales))
        for node in lookups:
            rows, factors = f"{node.output[0]}.codes", f"{node.output[0]}.scales"
            instead[node.output[0]] = [
                helper.make_node("Gather", [codes, node.input[1]], [rows], node.name),
                helper.make_node("Gather", [scales, node.input[1]], [factors], f"{node.name}/scales"),
                *_decoded(rows, factors, node.output[0], node.name),
            ]
        if len(lookups) < len(every[name]):  # A tied head. ONNX Runtime works this out once, as it loads the graph.
            first += _decoded(codes, scales, name, name)
    replace_items(graph.node, [*first, *(new for node in graph.node for new in instead.get(node.output[0], [node]))])


def _decoded(codes: str, scales: str, result: str, owner: str) -> list[onnx.NodeProto]:
    return [
        helper.make_node("Cast", [codes], [f"{result}.floats"], f"{owner}/Cast", to=TensorProto.FLOAT),
        helper.make_node("Mul", [f"{result}.floats", scales], [result], f"{owner}/Mul"),
    ]
