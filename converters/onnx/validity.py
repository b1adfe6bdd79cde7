"""Holds a written graph to ONNX's own checker, which other runtimes and compilers rely on."""

from pathlib import Path

import onnx

from zoo.errors import CheckFailed, brief


def require_valid(path: Path) -> None:
    """From its path, so that a side file is not read."""
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise CheckFailed(f"the graph fails ONNX's own checker, so it was discarded: {brief(error)}") from error
