"""What kind of arithmetic a node does, which says how close to float64 an honest kernel comes."""

from typing import Any

import ml_dtypes
import numpy as np
from onnx_ir import Node

from zoo.validate.backends.onnx.structure import is_integer
from zoo.validate.backends.onnx.values import NARROW, is_float
from zoo.validate.policy.allowances import APPROXIMATED_EPSILONS

# These pass their first operand's values on as they are.
MOVERS = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Slice", "Split"}
MOVERS |= {"Gather", "GatherND", "GatherElements"}
READ_NO_VALUES = {"Shape", "Size", "EyeLike"}
_STEPS = {"Floor", "Ceil", "Round", "Sign", "Hardmax", "Mod", "ThresholdedRelu", "Shrink", "Range", "TopK", "Unique"}
_DECODE = {"DequantizeLinear", "GatherBlockQuantized", "MatMulBnb4"}
_ROUND_NOTHING = {*_DECODE, "MatMulInteger", "ConvInteger", "MatMulIntegerToFloat"}
# Kernels approximate these to within a few epsilons of 1, however small the result is.
_APPROXIMATED = (
    "Sigmoid",
    "Tanh",
    "Erf",
    "Softplus",
    "Gelu",
    "Elu",
    "Selu",
    "Celu",
    "Mish",
    "Swish",
    "Sin",
    "Cos",
    "Log",
)
_PRODUCTS = ("MatMul", "Gemm", "Conv", "Einsum", "Attention", "LSTM", "GRU", "RNN")
_SUMS = ("Reduce", "AveragePool", "Softmax", "Norm", "CumSum", "STFT", "DFT", *_PRODUCTS)
_INTERPOLATE = ("Resize", "Upsample", "GridSample", "RoiAlign")


def is_a_product(node: Node) -> bool:
    return any(word in node.op_type for word in _PRODUCTS)


def is_a_sum(node: Node) -> bool:
    return any(word in node.op_type for word in _SUMS) and node.op_type not in ("ReduceMax", "ReduceMin")


def is_approximated(node: Node) -> bool:
    return node.op_type.endswith(_APPROXIMATED)


def rounds_to_codes(node: Node) -> bool:
    if node.op_type == "MatMulNBits":
        return (node.attributes.get_int("accuracy_level") or 0) > 1
    return is_integer(node) and node.op_type not in _ROUND_NOTHING


def decides(node: Node, results: list[Any]) -> bool:
    """Its results jump where its operands cross a threshold."""
    if node.op_type in (*READ_NO_VALUES, "IsNaN", "IsInf", "SequenceLength") or is_integer(node):
        return False
    return node.op_type in _STEPS or (isinstance(results[0], np.ndarray) and not is_float(results[0]))


def arithmetic_of(node: Node, values: list[Any], precision: str) -> str:
    """`values` are its operands and results."""
    if rounds_to_codes(node) or (is_integer(node) and is_a_product(node) and not is_float(values[0])):
        return "int8"
    narrow = (NARROW[held.dtype] for held in values if is_float(held) and held.dtype in NARROW)
    return next(narrow, precision if is_a_product(node) else "fp32")


def terms_of(node: Node, operands: list[Any], result: np.ndarray) -> int:
    """How many roundings one element of its result may have been through."""
    first = operands[0] if operands and isinstance(operands[0], np.ndarray) else result
    if node.op_type in _INTERPOLATE:  # A place among n pixels is only as exact as n is.
        return int(max(first.shape, default=1) ** 2)
    if not is_a_sum(node) or not first.size:
        return 1
    if "Conv" in node.op_type:
        return int(operands[1].size // min(result.shape[1], len(operands[1])))
    return int(max(first.size // max(result.size, 1), *first.shape[-1 if is_a_product(node) else 0 :], 1))


def as_near_as_allowed(node: Node, operands: list[Any], exact: Any, found: Any) -> Any:
    """A result in float64, moved towards the runtime's by as much as the operator leaves open."""
    if not (isinstance(exact, np.ndarray) and isinstance(found, np.ndarray)) or exact.shape != found.shape:
        return exact
    if node.op_type == "TopK":
        return _in_its_order(node, operands[0], exact, found)
    if not is_float(found):
        is_coded = rounds_to_codes(node) and found.dtype.itemsize < 4
        return (
            np.where(np.abs(found.astype(np.float32) - exact.astype(np.float32)) <= 1, found, exact)
            if is_coded
            else exact
        )
    limits = ml_dtypes.finfo(found.dtype)
    # Devices may flush what is below the smallest normal number.
    room = APPROXIMATED_EPSILONS * float(limits.eps) if is_approximated(node) else float(limits.smallest_normal)
    with np.errstate(invalid="ignore"):
        if exact.size and max(exact.max(), -exact.min()) * float(limits.eps) > room:
            return exact
        return np.asarray(exact + np.nan_to_num(found.astype(np.float64) - exact, posinf=0, neginf=0).clip(-room, room))


def _in_its_order(node: Node, scores: np.ndarray, exact: np.ndarray, found: np.ndarray) -> np.ndarray:
    """Equal scores come in any order, and all do where they need not be sorted."""
    axis = node.attributes.get_int("axis", -1)
    if is_float(found) or found.dtype != np.int64:
        sides = [found, exact]
    elif found.size and (
        np.abs(found).max() >= scores.shape[axis] or not np.diff(np.sort(found, axis), axis=axis).all()
    ):
        return exact
    else:
        sides = [np.take_along_axis(scores, side, axis) for side in (found, exact)]
    if not node.attributes.get_int("sorted", 1):
        sides = [np.sort(side, axis) for side in sides]
    return found.astype(exact.dtype) if np.array_equal(sides[0], sides[1]) else exact
