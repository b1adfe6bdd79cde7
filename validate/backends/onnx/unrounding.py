"""The same graph in float32, with nothing rounded. Codes stay codes, so a wrong scale or zero point still shows."""

import copy
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from zoo.validate.backends.onnx.structure import HALVES, TYPE_ATTRIBUTES, bodies_of, is_integer

_FUSE_AN_ACTIVATION = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "BatchNormalization", "InstanceNormalization")
_OWN_ATTRIBUTES = ("channels_last", "opset")  # of the integer forms
_PART_OF = "/unrounded."


class NoFloatForm(Exception):
    pass


def unrounded(model: onnx.ModelProto) -> onnx.ModelProto:
    model = copy.deepcopy(model)
    lowering = _Lowering(model)
    for body in list(bodies_of(model)):
        lowering.nodes = []
        _widen(body, lowering)
        for node in body.node:
            lowering.add(node)
        nodes = [copy.deepcopy(node) for node in lowering.nodes]
        del body.node[:]
        body.node.extend(nodes)
    return model


def original_label(label: str) -> str:
    """Of the integer node that a float copy's node stands for."""
    return label.partition(_PART_OF)[0]


def with_constants(model: onnx.ModelProto, values: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    """In a float copy, a node makes each tensor that was in 16 bits."""
    model = copy.deepcopy(model)
    for node in (node for body in bodies_of(model) for node in body.node if node.output[0] in values):
        held = numpy_helper.from_array(values[node.output[0]])
        node.CopyFrom(helper.make_node("Constant", [], node.output[:1], value=held))
    return model


def _widen(body: Any, lowering: "_Lowering") -> None:
    halves = [held for held in getattr(body, "initializer", ()) if held.data_type in HALVES]
    names = {held.name for held in halves}
    for held in halves:
        name, held.name = held.name, f"{held.name}.half"
        lowering.nodes.append(helper.make_node("Cast", [held.name], [name], to=TensorProto.FLOAT))
    for attribute in (attribute for node in body.node for attribute in node.attribute):
        if attribute.name in TYPE_ATTRIBUTES and attribute.i in HALVES:
            attribute.i = TensorProto.FLOAT
        elif attribute.t.data_type in HALVES:
            attribute.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(attribute.t).astype(np.float32)))
    del body.value_info[:]
    if isinstance(body, onnx.GraphProto):
        for item in [item for item in body.input if item.name in names]:
            body.input.remove(item)
        for item in (*body.input, *body.output):
            if item.type.tensor_type.elem_type in HALVES:
                item.type.tensor_type.elem_type = TensorProto.FLOAT


class _Lowering:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.nodes: list[NodeProto] = []
        self._numbers = count()
        bodies = list(bodies_of(model))
        self.constants = {held.name: held for body in bodies for held in getattr(body, "initializer", ())}
        nodes = [node for body in bodies for node in body.node]
        self.constants |= {n.output[0]: n.attribute[0].t for n in nodes if n.op_type == "Constant"}
        self.makers = {name: node.op_type for node in nodes for name in node.output}
        pairs = (pair for node in nodes if is_integer(node) for pair in zip(node.input, node.input[1:], strict=False))
        self.has_relu6 = any(np.allclose(self._range(*pair), (0, 6), atol=1e-3) for pair in pairs)

    def add(self, node: NodeProto) -> None:
        if not is_integer(node):
            self.nodes.append(node)
            return
        if (lower := _LOWERINGS.get(node.op_type)) is None:
            raise NoFloatForm(node.op_type)
        start, results = len(self.nodes), lower(self, node, [*node.input, *[""] * 12])
        for result, name in zip([results] if isinstance(results, str) else results, node.output, strict=False):
            self.nodes += [helper.make_node("Identity", [result], [name])] if name and name != result else []
        for made in (made for made in self.nodes[start:] if not made.name):
            made.name = f"{node.name or f'{node.op_type} ({node.output[0]})'}{_PART_OF}{next(self._numbers)}"

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(kind, inputs, [name := f"unrounded.{next(self._numbers)}"], **attributes))
        return name

    def like(self, node: NodeProto, kind: str, *inputs: str) -> str:
        if any(item.name == "channels_last" and item.i for item in node.attribute):
            raise NoFloatForm(node.op_type)
        name = self.op(kind, *filter(None, inputs))
        self.nodes[-1].attribute.extend(item for item in node.attribute if item.name not in _OWN_ATTRIBUTES)
        self.makers[name] = kind
        return name

    def number(self, values: Any, dtype: type = np.float32) -> str:
        return self.op("Constant", value=numpy_helper.from_array(np.array(values, dtype)))

    def centred(self, codes: str, zero: str, shape: list[int] | None = None) -> str:
        values = self._float(codes, None)
        return self.op("Sub", values, self._float(zero, shape)) if zero else values

    def real(self, codes: str, scale: str, zero: str, shape: list[int] | None = None) -> str:
        """`shape` is the one in which the scale and the zero point broadcast."""
        return self.op("Mul", self.centred(codes, zero, shape), self._float(scale, shape))

    def operand(self, inputs: list[str], at: int) -> str:
        return self.real(inputs[at], inputs[at + 1], inputs[at + 2])

    def coded(self, values: str, scale: str, zero: str) -> str:
        """Quantizers leave out a ReLU, ReLU6 or Hardtanh where the range of the codes does its work."""
        low, high = self._range(scale, zero)
        if self.makers.get(values) in _FUSE_AN_ACTIVATION:
            if low == 0:
                values = self.op("Relu", values)
                values = self.op("Min", values, self.number(6)) if self.has_relu6 and high < 6.001 else values
            elif np.allclose((low, high), (-1, 1), atol=5e-3):
                values = self.op("Min", self.op("Max", values, self.number(-1)), self.number(1))
        codes = self.op("Div", values, scale)
        return self.op("Add", codes, self._float(zero, None)) if zero else codes

    def by_row(self, weight: str) -> list[int]:
        if weight not in self.constants:
            raise NoFloatForm("a convolution whose weight is computed")
        return [-1] + [1] * (len(self.constants[weight].dims) - 1)

    def along_axis(self, node: NodeProto) -> list[int] | None:
        """The shape of the scales of a QuantizeLinear or DequantizeLinear node."""
        if (scale := self.constants.get(node.input[1])) is None or np.prod(scale.dims) == 1:
            return None
        if len(scale.dims) > 1 or (held := self.constants.get(node.input[0])) is None:
            raise NoFloatForm(f"{node.op_type} by channel")
        axis = next((item.i for item in node.attribute if item.name == "axis"), 1) % len(held.dims)
        return [-1 if at == axis else 1 for at in range(len(held.dims))]

    def _float(self, name: str, shape: list[int] | None) -> str:
        values = self.op("Cast", name, to=TensorProto.FLOAT)
        return self.op("Reshape", values, self.number(shape, np.int64)) if shape else values

    def _range(self, scale: str, zero: str) -> tuple[float, float]:
        held = [self.constants.get(name) for name in (scale, zero)]
        if any(one is None or np.prod(one.dims) != 1 or one.external_data or not one.data_type for one in held):
            return np.nan, np.nan
        step, point = (numpy_helper.to_array(one) for one in held if one)
        if point.dtype.kind not in "iu":
            return np.nan, np.nan
        codes = np.iinfo(point.dtype)
        return (codes.min - point.item()) * float(step.item()), (codes.max - point.item()) * float(step.item())


def _quantize(to: _Lowering, node: NodeProto, given: list[str]) -> str:
    if not (shape := to.along_axis(node)):
        return to.coded(*given[:3])
    to.constants[node.output[0]] = to.constants[given[0]]  # for its rank
    codes = to.op("Div", given[0], to.op("Reshape", given[1], to.number(shape, np.int64)))
    return to.op("Sub", codes, to.centred(to.number(0), given[2], shape))


def _dequantize(to: _Lowering, node: NodeProto, given: list[str]) -> str:
    if to.makers.get(given[0], "Constant") == "Constant":
        to.nodes.append(node)  # It loses nothing, and ONNX Runtime knows every layout.
        return str(node.output[0])
    return to.real(given[0], given[1], given[2], to.along_axis(node))


def _convolution(to: _Lowering, node: NodeProto, given: list[str]) -> str:
    weight = to.real(given[3], given[4], given[5], to.by_row(given[3]))
    bias = given[8] and to.real(given[8], to.op("Mul", given[1], given[4]), "")
    return to.coded(to.like(node, "Conv", to.operand(given, 0), weight, bias), given[6], given[7])


def _gemm(to: _Lowering, node: NodeProto, given: list[str]) -> str:
    shape = [-1, 1] if any(item.name == "transB" and item.i for item in node.attribute) else None
    alpha = to.number(next((item.f for item in node.attribute if item.name == "alpha"), 1))
    bias = given[6] and to.real(given[6], to.op("Mul", to.op("Mul", given[1], given[4]), alpha), "")
    result = to.like(node, "Gemm", to.operand(given, 0), to.real(given[3], given[4], given[5], shape), bias)
    return to.coded(result, given[7], given[8]) if given[7] else result


def _plain(operands: int) -> Callable[[_Lowering, NodeProto, list[str]], str]:
    def lower(to: _Lowering, node: NodeProto, given: list[str]) -> str:
        values = [to.operand(given, 3 * at) for at in range(operands)]
        return to.coded(to.like(node, node.op_type.removeprefix("QLinear"), *values), *given[3 * operands :][:2])

    return lower


def _concatenation(to: _Lowering, node: NodeProto, given: list[str]) -> str:
    values = [to.operand(given, at) for at in range(2, len(node.input), 3)]
    return to.coded(to.like(node, "Concat", *values), given[0], given[1])


def _integer_product(to: _Lowering, node: NodeProto, given: list[str]) -> str:
    kind = node.op_type.removesuffix("Integer")
    weight = to.centred(given[1], given[3], to.by_row(given[1]) if kind == "Conv" else None)
    return to.like(node, kind, to.centred(given[0], given[2]), weight)


def _lstm(to: _Lowering, node: NodeProto, given: list[str]) -> list[str]:
    shape = [to.constants[given[1]].dims[0], 1, -1]
    weights = [to.real(given[at], given[6 + 2 * at], given[7 + 2 * at], shape) for at in (1, 2)]
    weights = [to.op("Transpose", weight, perm=[0, 2, 1]) for weight in weights]
    to.nodes.append(helper.make_node("LSTM", [given[0], *weights, *given[3:8]], node.output))
    to.nodes[-1].attribute.extend(node.attribute)
    return []


def _in_float(to: _Lowering, node: NodeProto, given: list[str]) -> list[str]:
    """These decode their weights, and round their input only where an attribute allows it."""
    for item in (item for item in node.attribute if item.name == "accuracy_level"):
        item.i = 1
    to.nodes.append(node)
    return []


_LOWERINGS: dict[str, Callable[[_Lowering, NodeProto, list[str]], str | list[str]]] = {
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": lambda to, node, given: [given[0], to.number(1), to.number(0)],
    "QLinearConv": _convolution,
    "QGemm": _gemm,
    "QLinearConcat": _concatenation,
    "DynamicQuantizeLSTM": _lstm,
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), _integer_product),
    **dict.fromkeys(("MatMulNBits", "GatherBlockQuantized", "MatMulBnb4"), _in_float),
    **{f"QLinear{kind}": _plain(2) for kind in ("MatMul", "Add", "Mul")},
    **{f"QLinear{kind}": _plain(1) for kind in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")},
}
