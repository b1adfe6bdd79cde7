"""ONNX's quantized weights. The nodes that use them say which scales go with which codes."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from zoo.checkpoints.arrays import as_type, computed
from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.dtypes import is_float
from zoo.checkpoints.encodings import rows
from zoo.checkpoints.encodings.affine import Affine
from zoo.checkpoints.encodings.grid import FP4, Grid, integers
from zoo.checkpoints.huggingface.configs import QUANTIZATION
from zoo.checkpoints.io.streams import viewed, zeros
from zoo.checkpoints.tensor import Quantization, Tensor
from zoo.errors import BadInput

_ADDED_BY_QUANTIZERS = re.compile(r"(_quantized|_DQ_Q\d|_Q\d|\.q_codes)$")
# Operators that take codes directly: the positions of the codes, scale and zero point, and the axis of the scales.
_OPERANDS = {
    "QLinearConv": (3, 4, 5, 0),
    "QLinearMatMul": (3, 4, 5, -1),
    "QGemm": (3, 4, 5, -1),
    "DynamicQuantizeMatMul": (1, 2, 3, -1),
    "QAttention": (1, 4, 7, -1),
    "MatMulIntegerToFloat": (1, 3, 5, -1),
}
_TAKES_CODES = re.compile("^Q(?!uantize)|Quantized$|^Dequantize|^DynamicQuantize(?!Linear)|Integer|NBits|Bnb4|Q4")
_BIASES = {"QLinearConv": 8, "QGemm": 6}  # int32, on the scale of the input times that of the weight
_SCALED_LATER = {"MatMulInteger": (1, -1), "ConvInteger": (1, 0), "Gather": (0, 0)}


class Node(NamedTuple):
    operator: str
    inputs: list[str]
    outputs: list[str]
    settings: dict[str, int]

    def input(self, position: int) -> str:
        return self.inputs[position] if position < len(self.inputs) else ""


@dataclass
class Graph:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    bits: dict[str, int] = field(default_factory=dict)  # as stored; narrow types are widened in `tensors`
    nodes: list[Node] = field(default_factory=list)
    settings: set[str] = field(default_factory=set)  # constants that are too small to be weights


class _Use(NamedTuple):
    codes: str
    scales: list[str]  # with the zero point
    weight: Tensor


def weights(graph: Graph) -> Checkpoint:
    uses: dict[str, _Use] = {}
    for node in graph.nodes:
        try:
            for use in _uses(node, graph):
                uses.setdefault(use.codes, use)
        except BadInput as error:
            raise BadInput(
                f"can't decode the weight of the {node.operator} that makes {node.outputs[0]}: {error}"
            ) from error
    taken = {name for use in uses.values() for name in use.scales}
    checkpoint, settings = Checkpoint({}), []
    for name, tensor in graph.tensors.items():
        if name in uses:
            own, weight = _as_before(name, uses[name].weight)
            if own in graph.tensors or own in checkpoint.entries:
                own, weight = name, uses[name].weight
            checkpoint.entries[own] = weight
        elif name in graph.settings and name not in taken:
            settings.append(name)
        elif name not in taken:
            checkpoint.entries[name] = tensor
    checkpoint.skip(settings, "skipped constants that are scalars, shapes or axes")
    of_activations = {
        name
        for node in graph.nodes
        if re.match("Q|Dequantize", node.operator) and not (node.operator[0] == "D" and node.input(0) in graph.tensors)
        for name in node.inputs[1:]
        if name in checkpoint.entries and checkpoint.entries[name].size == 1 and name not in uses
    }
    # They stay for `diff` and a plain copy, and go when the weights are decoded.
    config: dict[str, object] = {"activation_scales": sorted(of_activations)} if of_activations else {}
    if left := next(_undecoded(graph, {*uses, *taken}), None):
        config["unreadable"] = left
    if config:
        checkpoint.metadata[QUANTIZATION] = json.dumps({"quant_method": "onnx"} | config)
    return checkpoint


def _undecoded(graph: Graph, explained: set[str]) -> Iterator[str]:
    for node in graph.nodes:
        for name in node.inputs if _TAKES_CODES.search(node.operator) else ():
            tensor = graph.tensors.get(name)
            if tensor is None or name in explained or graph.bits[name] > 8 or tensor.size < 2:
                continue
            if len(tensor.shape) > 1 or node.operator == "MatMulBnb4":  # A vector is an activation's zero points.
                yield f"{name} holds the codes of a {node.operator}, in a form that zoo does not know"


def original_name(name: str) -> str:
    return _ADDED_BY_QUANTIZERS.sub("", name).removesuffix("_Transposed")


def _as_before(name: str, weight: Tensor) -> tuple[str, Tensor]:
    """ONNX Runtime's quantizers rename a weight, and turn a Gemm's round to make the node a MatMul."""
    name, scaling = _ADDED_BY_QUANTIZERS.sub("", name), weight.quantization
    if not name.endswith("_Transposed") or len(weight.shape) != 2:
        return name, weight
    turned = rows.transposed(weight.codes() if scaling else weight)
    if scaling:
        turned = turned.quantized(replace(scaling, axis=None if scaling.axis is None else 1 - scaling.axis))
    return name.removesuffix("_Transposed"), turned


def _uses(node: Node, graph: Graph) -> Iterator[_Use]:
    def affine(codes: str, scale: str, zero: str, axis: int, length: int = 0) -> Iterator[_Use]:
        if graph.tensors.keys() >= {codes, scale, zero or scale}:
            parts = graph.tensors[codes], graph.tensors[scale], graph.tensors.get(zero)
            yield _Use(codes, [scale, zero], _affine(*parts, graph.bits[codes], axis, length))

    operator, settings = node.operator, node.settings
    if operator == "DequantizeLinear":
        yield from affine(
            node.input(0), node.input(1), node.input(2), settings.get("axis", 1), settings.get("block_size", 0)
        )
    elif operator == "GatherBlockQuantized" and graph.bits.get(node.input(0)) == 4:
        yield from affine(
            node.input(0),
            node.input(2),
            node.input(3),
            settings.get("quantize_axis", 1),
            settings.get("block_size", 128),
        )
    elif operator == "GatherBlockQuantized" and graph.tensors.keys() >= {node.input(0), *filter(None, node.inputs[2:])}:
        if graph.tensors[node.input(0)].dtype == "uint8":
            yield _Use(node.input(0), node.inputs[2:], _packed_table(node, graph))
    elif operator == "MatMulNBits" and graph.tensors.keys() >= set(filter(None, node.inputs[1:5])):
        yield _Use(node.input(1), node.inputs[2:5], _n_bits(node, graph))
    elif operator == "DynamicQuantizeLSTM":
        for names in ([node.input(position) for position in places] for places in ((1, 8, 9), (2, 10, 11))):
            if graph.tensors.keys() >= set(names):
                yield _Use(names[0], names[1:], _recurrent(*(graph.tensors[name] for name in names)))
    elif operator in _OPERANDS:
        codes, scale, zero, axis = _OPERANDS[operator]
        yield from affine(node.input(codes), node.input(scale), node.input(zero), 0 if settings.get("transB") else axis)
        bias = node.input(_BIASES[operator]) if operator in _BIASES else ""
        if graph.tensors.keys() >= {bias, node.input(1), node.input(scale)}:
            of_input, of_weight = graph.tensors[node.input(1)], graph.tensors[node.input(scale)]
            weight = _affine(graph.tensors[bias], rows.times(of_weight, of_input), None, 32, 0, 0)
            yield _Use(bias, [f"{bias}_scale", f"{bias}_zero_point"], weight)
    elif operator in _SCALED_LATER and (codes_name := node.input(_SCALED_LATER[operator][0])).endswith("_quantized"):
        stem = codes_name.removesuffix("_quantized")
        point = f"{stem}_zero_point" if f"{stem}_zero_point" in graph.tensors or operator != "Gather" else ""
        yield from affine(codes_name, f"{stem}_scale", point, _SCALED_LATER[operator][1])
    elif operator.startswith("QLinear"):  # Element-wise ones take each operand as codes, scale and zero point.
        for position, name in enumerate(node.inputs):
            if name.endswith("_quantized") and node.input(position + 1).endswith("scale"):
                yield from affine(name, node.input(position + 1), node.input(position + 2), 0)


def _affine(codes: Tensor, scale: Tensor, zero: Tensor | None, bits: int, axis: int, length: int) -> Tensor:
    axis = axis % len(codes.shape) if codes.shape else 0
    if not length and "q" + codes.dtype in ("qint8", "quint8", "qint32") and bits >= 8:
        shape = () if scale.size == 1 else (scale.size,)
        scales = as_type(viewed(scale, shape), "float64")
        points = as_type(viewed(zero or zeros("int8", scale.size), shape), "int64")
        return codes.quantized(Quantization(scales, points, axis if shape else None))
    values = codes if codes.shape else viewed(codes, (1,))
    if length:
        block = tuple(length if index == axis else 1 for index in range(len(values.shape)))
    else:
        block = tuple(
            1 if index == axis and scale.size > 1 else max(size, 1) for index, size in enumerate(values.shape)
        )
    if is_float(codes.dtype):
        grid = Grid(f"onnx-fp{bits}", bits, FP4 if bits == 4 else rows.float_spacing(codes.dtype), block)
    else:
        grid = Grid(f"onnx-int{bits}", bits, integers(bits), block)
    stored = [zeros("uint8", math.ceil(part.size * bits / 8)) for part in (codes, zero) if part]  # for their size
    return rows.coded(viewed(rows.scaled(values, scale, block, zero), codes.shape), grid, scale, *stored)


def _recurrent(codes: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """[directions, inputs, gates], for a weight that was [directions, gates, inputs]."""
    block = (1 if scale.size > 1 else codes.shape[0], codes.shape[1], 1 if len(scale.shape) > 1 else codes.shape[2])
    grid = Grid("onnx-int8", 8, integers(8 - Affine.of_codes(codes.numpy(), None).halved), block)
    return rows.transposed(rows.coded(rows.scaled(codes, scale, block, zero), grid, codes, scale, zero))


def _packed_table(node: Node, graph: Graph) -> Tensor:
    """Bytes along the last axis, where a missing zero point is the middle code."""
    packed, scale, packed_zero = (
        graph.tensors[node.input(0)],
        graph.tensors[node.input(2)],
        graph.tensors.get(node.input(3)),
    )
    bits, block = node.settings.get("bits", 4), rows.along_rows(packed.shape, node.settings.get("block_size", 128))
    codes, zero = rows.unpacked(packed, bits), packed_zero and rows.unpacked(packed_zero, bits, scale.shape[-1])
    values = rows.scaled(codes if zero else rows.shifted(codes, -(2 ** (bits - 1))), scale, block, zero)
    return rows.coded(values, Grid(f"onnx-int{bits}", bits, integers(bits), block), packed, scale, packed_zero)


def _n_bits(node: Node, graph: Graph) -> Tensor:
    """[outputs, blocks, bytes], for a weight that was [inputs, outputs]."""
    packed, scale, packed_zero, groups = (graph.tensors.get(node.input(position)) for position in range(1, 5))
    if packed is None or scale is None or node.settings.get("weight_prepacked"):
        raise BadInput("its codes are missing, or tiled for one kind of GPU")
    inputs, outputs, length = (node.settings[name] for name in ("K", "N", "block_size"))
    bits, counts = node.settings.get("bits", 4), (outputs, -(-inputs // length))
    codes = rows.unpacked(viewed(packed, (outputs, counts[1] * length * bits // 8), "uint8"), bits, inputs)
    if packed_zero is None:
        codes, zero = rows.shifted(codes, -(2 ** (bits - 1))), None
    elif is_float(packed_zero.dtype):
        zero = viewed(packed_zero, counts)
    else:
        zero = rows.unpacked(viewed(packed_zero, (outputs, -(-counts[1] * bits // 8)), "uint8"), bits, counts[1])
    order = groups and computed("int64", (inputs,), lambda: groups.numpy().astype(np.int64)[:inputs])
    values = rows.scaled(codes, viewed(scale, counts), (1, length), zero, groups=order)
    grid = Grid(f"onnx-matmulnbits-int{bits}", bits, integers(bits), (1, inputs if order else length))
    return rows.transposed(rows.coded(values, grid, packed, scale, packed_zero, groups))
