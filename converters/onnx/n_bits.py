"""Puts packed weights in a graph, as ONNX Runtime's MatMulNBits."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from zoo.converters.onnx.editing import replace_items, users_of
from zoo.converters.onnx.plan import attributes, is_plain
from zoo.converters.weights.int4_weights import RUN, Packed

_DOMAIN = "com.microsoft"


class Product(NamedTuple):
    node: onnx.NodeProto
    stored: onnx.TensorProto
    outputs_first: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored.dims)[:: 1 if self.outputs_first else -1]

    @property
    def matrix(self) -> np.ndarray:
        """As [outputs, inputs]."""
        values = numpy_helper.to_array(self.stored)
        return values if self.outputs_first else values.T


def products_in(graph: onnx.GraphProto) -> Iterator[Product]:
    """The nodes that multiply by a stored matrix, and perhaps add a bias."""
    matrices = {
        stored.name: stored
        for stored in graph.initializer
        if len(stored.dims) == 2 and stored.data_type == stored.FLOAT
    }
    turned = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Transpose"}
    for node in (node for node in graph.node if node.op_type in ("MatMul", "Gemm")):
        name = node.input[1]
        if is_plain(node) and (stored := matrices.get(turned.get(name, name))):
            yield Product(node, stored, bool(attributes(node).get("transB")) != (name in turned))


def replace_products(model: onnx.ModelProto, packed: Mapping[str, tuple[Product, Packed]]) -> None:
    """Changes the graph in place. `packed` is by the name of each product's result."""
    graph, instead = model.graph, {}
    uses = Counter(product.stored.name for product, _ in packed.values())
    for result, (product, weights) in packed.items():
        node, stem = product.node, product.stored.name if uses[product.stored.name] == 1 else result
        names = [f"{stem}_Q{weights.bits}", f"{stem}_scales"]  # as ONNX Runtime's own quantizer names them
        graph.initializer.extend(map(numpy_helper.from_array, (weights.codes, weights.scales), names))
        outputs, runs = weights.scales.shape
        sizes = {"K": runs * RUN, "N": outputs, "bits": weights.bits, "block_size": RUN}
        made = f"{result}.product" if node.input[2:] else result
        instead[result] = [
            helper.make_node("MatMulNBits", [node.input[0], *names], [made], node.name, None, _DOMAIN, **sizes)
        ]
        instead[result] += [
            helper.make_node("Add", [made, bias], [result], f"{node.name}/bias") for bias in node.input[2:]
        ]
    nodes = [new for node in graph.node for new in instead.get(node.output[0], [node])]
    needed = {name for node in nodes for name in node.input} | {item.name for item in graph.output}
    replace_items(graph.node, [node for node in nodes if node.op_type != "Transpose" or node.output[0] in needed])
    unused = uses.keys() - users_of(graph, within_bodies=True).keys()
    for field in (graph.initializer, graph.input, graph.value_info):
        for at in reversed([at for at, item in enumerate(field) if item.name in unused]):
            del field[at]
    if all(item.domain != _DOMAIN for item in model.opset_import):
        model.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
