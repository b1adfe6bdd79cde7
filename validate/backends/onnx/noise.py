"""No two generators draw the same numbers, so a graph's random nodes read them from a table instead."""

import copy
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from zoo.errors import BadInput
from zoo.validate.backends.onnx.structure import bodies_of, nodes_of

PREFIX = "shared noise/"
_RANDOM = ("RandomNormal", "RandomUniform", "RandomNormalLike", "RandomUniformLike", "Bernoulli", "Multinomial")
_LENGTH = 16381  # a prime, so that no axis repeats it


def random_nodes(model: onnx.ModelProto) -> list[NodeProto]:
    return [node for node in nodes_of(model) if node.op_type in _RANDOM and not node.domain]


def with_shared_noise(model: onnx.ModelProto) -> onnx.ModelProto:
    """Changes the graph in place. Each node keeps its own mean, scale and type."""
    opset = next(item.version for item in model.opset_import if item.domain in ("", "ai.onnx"))
    if opset < 11:
        raise BadInput(f"the graph draws noise, which zoo can share only from opset 11 on. It has opset {opset}.")
    typed = bodies_of(onnx.shape_inference.infer_shapes(model))
    items = (item for body in typed for item in (*body.value_info, *body.input) if not isinstance(item, str))
    types = {item.name: item.type.tensor_type.elem_type for item in items}
    for body in list(bodies_of(model)):
        nodes = [copy.deepcopy(node) for node in body.node]
        del body.node[:]
        for node in nodes:
            is_random = node.op_type in _RANDOM and not node.domain
            body.node.extend(
                _Drawing(node).nodes(types.get(node.input[0]) if node.input else None) if is_random else [node]
            )
    return model


@cache
def _table(is_normal: bool) -> np.ndarray:
    chance = np.random.default_rng(0)
    return chance.standard_normal(_LENGTH, np.float32) if is_normal else chance.random(_LENGTH, np.float32)


class _Drawing:
    def __init__(self, node: NodeProto) -> None:
        self.node, self.made = node, list[NodeProto]()
        self.settings = {item.name: helper.get_attribute_value(item) for item in node.attribute}

    def nodes(self, like: int | None) -> Iterator[NodeProto]:
        node, setting, to = self.node, self.settings.get, like or TensorProto.FLOAT
        if node.op_type == "Multinomial":
            drawn, to = self._chosen(), TensorProto.INT32
        elif node.op_type == "Bernoulli":
            drawn = self._op("Less", self._drawn(self._op("Shape", node.input[0])), self._floats())
        else:
            shape = self._op("Shape", node.input[0]) if node.input else self._number(setting("shape"), np.int64)
            is_normal = "Normal" in node.op_type
            start = setting("mean" if is_normal else "low", 0.0)
            scale = setting("scale", 1.0) if is_normal else setting("high", 1.0) - start
            drawn = self._op(
                "Add", self._op("Mul", self._drawn(shape, is_normal), self._number(scale)), self._number(start)
            )
        yield from self.made
        yield helper.make_node("Cast", [drawn], node.output, node.name, to=setting("dtype", to))

    def _drawn(self, shape: str, is_normal: bool = False) -> str:
        zero, one, length = (self._number(value, np.int64) for value in (0, 1, _LENGTH))
        count = self._op("Size", self._op("Expand", self._number(0), shape))
        places = self._op("Mod", self._op("Range", zero, count, one), length)
        return self._op("Reshape", self._op("Gather", self._number(_table(is_normal)), places), shape)

    def _chosen(self) -> str:
        """The first class at which the running sum of the chances passes a uniform draw."""
        count = self.settings.get("sample_size", 1)
        sums = self._op("CumSum", self._op("Softmax", self._floats(), axis=1), self._number(1, np.int64))
        rows = self._op("Gather", self._op("Shape", sums), self._number([0], np.int64))
        drawn = self._drawn(self._op("Concat", rows, self._number([count, 1], np.int64), axis=0))
        passed = self._op("Less", drawn, self._op("Reshape", sums, self._number([0, 1, -1], np.int64)))
        return self._op("ArgMax", self._op("Cast", passed, to=TensorProto.FLOAT), axis=2, keepdims=0)

    def _floats(self) -> str:
        return self._op("Cast", self.node.input[0], to=TensorProto.FLOAT)

    def _number(self, values: Any, kind: type = np.float32) -> str:
        return self._op("Constant", value=numpy_helper.from_array(np.array(values, kind)))

    def _op(self, kind: str, *inputs: str, **settings: Any) -> str:
        name = f"{PREFIX}{self.node.output[0]}/{len(self.made)}"
        self.made.append(helper.make_node(kind, inputs, [name], name, **settings))
        return name
