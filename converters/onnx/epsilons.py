"""The exporter's optimizer takes 1e-8 for 0 and 1.00001 for 1, so it would drop the epsilon of `x / (norm + 1e-8)`."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import numpy as np
import onnx_ir
import torch

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
_NEAR = 2e-5
_UNKNOWN_DOMAIN = "zoo"


def keeping_epsilons() -> AbstractContextManager[Any]:
    """Hides those nodes while it works. The exporter has no hook between translating and optimizing."""
    optimize = torch.onnx.ONNXProgram.optimize

    def carefully(program: torch.onnx.ONNXProgram) -> None:
        for node in program.model.graph.all_nodes():
            if node.op_type in _NEUTRAL and any(_is_near(value, _NEUTRAL[node.op_type]) for value in node.inputs):
                node.domain = _UNKNOWN_DOMAIN
        optimize(program)
        for node in (node for node in program.model.graph.all_nodes() if node.domain == _UNKNOWN_DOMAIN):
            node.domain = ""

    return mock.patch.object(torch.onnx.ONNXProgram, "optimize", carefully)


def _is_near(value: onnx_ir.Value | None, neutral: int) -> bool:
    if value is None:
        return False
    if (maker := value.producer()) and maker.op_type in ("Cast", "CastLike", "Identity"):
        return _is_near(maker.inputs[0], neutral)
    constant = onnx_ir.convenience.get_const_tensor(value)
    return (
        constant is not None
        and constant.size == 1
        and 0 < abs(constant.numpy().astype(np.float64).item() - neutral) < _NEAR
    )
