"""Operators that the exporter writes in a form that overflows."""

from typing import Any

import torch
from onnxscript import opset18


def _log_sigmoid(values: Any) -> Any:
    """The exporter's log(sigmoid(x)) is minus infinity from about -17 down."""
    return opset18.Neg(opset18.Softplus(opset18.Neg(values)))


TRANSLATIONS: dict[Any, Any] = {torch.ops.aten.log_sigmoid.default: _log_sigmoid}
