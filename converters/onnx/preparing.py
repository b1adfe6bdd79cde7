"""Anyone's graph, in the form that zoo's own exports have."""

from pathlib import Path

import onnx
import onnx_ir
from onnx_ir.passes import common as passes

from zoo.errors import blaming
from zoo.models.onnx.graph import Graph, read_graph

_INITIALIZERS_NEED_NO_INPUT = 4  # from this version of the format on


def prepared(path: Path, least_opset: int) -> onnx.ModelProto:
    """Sorted, with named nodes, weights as initializers, and no stale shapes, which ONNX Runtime forgives."""
    source = read_graph(path)
    opset = next((item.version for item in source.opset_import if item.domain in ("", "ai.onnx")), least_opset)
    source.ir_version = max(source.ir_version, _INITIALIZERS_NEED_NO_INPUT)
    del source.graph.value_info[:]
    for size in (size for item in (*source.graph.input, *source.graph.output) for size in _sizes(item)):
        if size.dim_value < 0:
            size.Clear()
    graph = Graph(source, path)
    for value, array in graph.constants.items():
        if isinstance(value.const_value, onnx_ir.ExternalTensor):
            value.const_value = onnx_ir.Tensor(array, value.const_value.dtype, name=value.name)
    passes.RemoveInitializersFromInputsPass()(graph.model)
    passes.LiftSubgraphInitializersToMainGraphPass()(graph.model)
    model = onnx_ir.to_proto(graph.model)
    if opset < least_opset:
        with blaming(f"{path.name} has opset {opset}, and can't be raised to the {least_opset} that quantizing needs"):
            raised = onnx_ir.from_proto(onnx.version_converter.convert_version(model, least_opset))
            model = onnx_ir.to_proto(passes.NameFixPass()(raised).model)
    return model


def with_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """As far as ONNX can infer them. They say which sums run along an axis that may grow."""
    return onnx_ir.to_proto(
        passes.ShapeInferencePass(check_type=False, strict_mode=False)(onnx_ir.from_proto(model)).model
    )


def _sizes(item: onnx.ValueInfoProto) -> list[onnx.TensorShapeProto.Dimension]:
    return list(item.type.tensor_type.shape.dim)
