"""What honest kernels lose in a graph: its nodes in float64, each result moved at random by about one rounding."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import Node

from zoo.models.onnx.walking import Values
from zoo.validate.backends.onnx import kinds
from zoo.validate.backends.onnx.reference.evaluator import Evaluator
from zoo.validate.backends.onnx.reference.operators.integer import in_8_bits
from zoo.validate.backends.onnx.values import is_float

EPSILONS = {"fp32": 2.0**-23, "tf32": 2.0**-10, "fp16": 2.0**-10, "bf16": 2.0**-7, "int8": 2.0**-23}
_LONG_SUM = 1024  # terms, from which a sum loses more than one rounding


def disturbed(values: Any, epsilon: float, chance: np.random.Generator, least: float = 0.0) -> Any:
    """By a share of each value, and of `least`. Whole numbers are counts and masks, which no kernel gets wrong."""
    if not is_float(values):
        return values
    with np.errstate(invalid="ignore"):
        steps = (np.abs(values, dtype=np.float64) + least) * (chance.random(values.shape, np.float32) * 2 - 1) * epsilon
        return np.where(values == np.rint(values), values, values + steps)


class Rounding(Evaluator):
    arithmetic = "fp32"
    chance: np.random.Generator

    def compute(self, node: Node, operands: list[Any], values: Values) -> Sequence[Any]:
        if self.arithmetic == "int8" and kinds.is_a_product(node) and is_float(operands[0]):
            operands = [in_8_bits(operands[0]), *operands[1:]]
        results = super().compute(node, operands, values)
        if node.op_type in kinds.MOVERS or not is_float(results[0]):
            return results
        least, terms = float(kinds.is_approximated(node)), kinds.terms_of(node, operands, results[0])
        if terms > 1 and results[0].size:  # A sum is only as exact as its terms, which are about as large everywhere.
            least = (
                float(np.abs(np.nan_to_num(results[0], posinf=0, neginf=0)).mean()) * max(terms / _LONG_SUM, 1) ** 0.5
            )
        return [disturbed(held, EPSILONS[self.arithmetic], self.chance, least) for held in results]
