"""Holds a written graph to ONNX's own checker, which other runtimes and compilers rely on."""

from pathlib import Path

import onnx
import onnx_ir

from zoo.errors import CheckFailed, brief


def require_valid(path: Path) -> None:
    """From its path, so that a side file is not read."""
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise CheckFailed(f"the graph fails ONNX's own checker, so it was discarded: {brief(error)}") from error


def tidied(graph: onnx.ModelProto) -> onnx.ModelProto:
    """Other tools leave nodes out of order and inner shapes stale, which ONNX Runtime forgives and the checker not."""
    del graph.graph.value_info[:]
    model = onnx_ir.from_proto(graph)
    model.graph.sort()
    return onnx_ir.to_proto(model)
