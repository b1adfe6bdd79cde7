"""The smaller forms of a graph that need no calibration: int8 weights, and dynamic int8."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from zoo.checkpoints.arrays import from_array
from zoo.converters import patterns
from zoo.converters.onnx import files
from zoo.converters.onnx.by_token import scale_by_token
from zoo.converters.onnx.editing import replace_items, users_of
from zoo.converters.weights import int8_weights
from zoo.errors import BadInput, blaming

_DYNAMIC_OPERATORS = ("MatMul", "Gemm", "LSTM")


def spared_nodes(graph: onnx.ModelProto, keep_float: Sequence[str]) -> set[str]:
    """The nodes that the patterns name, or whose weights they name."""
    weights = {tensor.name for tensor in graph.graph.initializer}
    named = patterns.spared(keep_float, [*(node.name for node in graph.graph.node), *weights])
    return {node.name for node in graph.graph.node if node.name in named or named & weights & set(node.input)}


def patterns_for_each(graphs: Mapping[str, onnx.ModelProto], keep_float: Sequence[str]) -> dict[str, list[str]]:
    """Those that name something in it. A pattern that names nothing in any of them is refused."""
    names = {key: [item.name for item in (*one.graph.node, *one.graph.initializer)] for key, one in graphs.items()}
    patterns.spared(keep_float, [name for own in names.values() for name in own])
    return {
        key: [pattern for pattern in keep_float if any(patterns.covers(pattern, name) for name in own)]
        for key, own in names.items()
    }


def with_int8_weights(graph: onnx.ModelProto, keep_float: Sequence[str]) -> dict[str, float]:
    """Changes the graph in place, and returns each weight's signal-to-noise ratio."""
    if next(item.version for item in graph.opset_import if item.domain in ("", "ai.onnx")) < 13:
        raise BadInput("scales for each channel need a graph of opset 13 or later")
    spared = spared_nodes(graph, keep_float)
    users = users_of(graph.graph, within_bodies=True)
    ratios, nodes = {}, []
    for stored in list(graph.graph.initializer):
        name, uses = stored.name, users.get(stored.name, [])
        axis = next((found for use in uses if (found := output_axis(*use, len(stored.dims))) is not None), None)
        if axis is None or stored.data_type != onnx.TensorProto.FLOAT or any(node.name in spared for node, _ in uses):
            continue
        original = from_array(numpy_helper.to_array(stored))
        quantized = int8_weights.quantize_tensor(name, original, axis)
        ratios[name] = int8_weights.snr_db(original, quantized)
        stored.CopyFrom(numpy_helper.from_array(quantized.numpy(), f"{name}.q_codes"))
        scales = quantized.quantization.scale.numpy().astype(np.float32)  # type: ignore[union-attr]
        graph.graph.initializer.append(numpy_helper.from_array(scales, f"{name}.q_scale"))
        # Optional in ONNX, but ONNX Runtime's x64quantprecision setting fails without them.
        graph.graph.initializer.append(numpy_helper.from_array(np.zeros_like(scales, np.int8), f"{name}.q_zero_point"))
        inputs = [f"{name}.q_{part}" for part in ("codes", "scale", "zero_point")]
        nodes.append(helper.make_node("DequantizeLinear", inputs, [name], f"{name}/DequantizeLinear", axis=axis))
    if not nodes:
        raise BadInput("there is nothing to quantize: the graph has no float32 weight matrix left")
    nodes += graph.graph.node
    replace_items(graph.graph.node, nodes)
    replace_items(graph.graph.input, [item for item in graph.graph.input if item.name not in ratios])
    return ratios


def with_dynamic_int8(graph: onnx.ModelProto, keep_float: Sequence[str], by_token: bool = False) -> onnx.ModelProto:
    """Convolutions stay in float, where they are faster. Weights get 7 bits: 8 overflow on x86 without VNNI."""
    from onnxruntime.quantization import QuantType, quantize_dynamic

    spared = spared_nodes(graph, keep_float)
    if by_token:
        scale_by_token(graph, spared)
    del graph.graph.value_info[:]  # The quantizer transposes weights, and then trips over their declared shapes.
    level = logging.root.manager.disable
    with tempfile.TemporaryDirectory(prefix="zoo-") as folder, blaming("ONNX Runtime can't quantize the graph"):
        source, result = files.write(graph, Path(folder, "float.onnx"))[0], Path(folder, "int8.onnx")
        logging.disable(logging.WARNING)
        try:
            quantize_dynamic(
                source,
                result,
                op_types_to_quantize=list(_DYNAMIC_OPERATORS),
                per_channel=True,
                reduce_range=True,
                weight_type=QuantType.QInt8,
                nodes_to_exclude=[name + ending for name in spared for ending in ("", "_MatMul")],
                use_external_data_format=True,
                extra_options={"EnableSubgraph": True},
            )
        finally:
            logging.disable(level)
        quantized = onnx.load(result)
    nodes = (node for uses in users_of(quantized.graph, within_bodies=True).values() for node, _ in uses)
    if not any(node.op_type in ("MatMulInteger", "DynamicQuantizeLSTM") for node in nodes):
        raise BadInput("there is nothing to quantize: the graph has no linear or LSTM layer left. Try int8-static.")
    return quantized


def output_axis(node: onnx.NodeProto, position: int, rank: int) -> int | None:
    """The axis of a weight that its output channels lie on, or None if this input of the node is no weight matrix."""
    transposed = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
    axes = {("Conv", 1): 0, ("ConvTranspose", 1): 1, ("Gemm", 1): int(not transposed), ("MatMul", 1): rank - 1}
    axes |= {("Gather", 0): 0, ("Transpose", 0): 0} if rank == 2 else {}
    axes |= {(kind, at): 1 for kind in ("LSTM", "GRU", "RNN") for at in (1, 2)}
    return axes.get((node.op_type, position)) if rank >= 2 else None
