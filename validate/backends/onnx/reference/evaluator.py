"""Computes a graph's nodes in float64, whatever types they declare."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from onnx_ir import AttributeType, Node, Value, serde

from zoo.errors import is_out_of_memory
from zoo.models.onnx.graph import Graph, reads, results_of
from zoo.models.onnx.walking import Values, Walker, in_turn
from zoo.validate.backends.onnx import kinds
from zoo.validate.backends.onnx.kernels import Kernels
from zoo.validate.backends.onnx.reference.operators.table import OPERATORS
from zoo.validate.backends.onnx.structure import HALVES, TYPE_ATTRIBUTES
from zoo.validate.backends.onnx.values import error, floats_as, is_float

_WIDENED_AT_ONCE = 1 << 22


class Evaluator(Walker):
    """A node that it can't compute is listed as `lacking`, and left to the runtime's own kernel."""

    def __init__(self, graph: Graph, kernels: Kernels, changed: Mapping[Value, Any] | None = None) -> None:
        super().__init__({**graph.constants, **(changed or {})})
        self.graph, self.kernels, self.lacking = graph, kernels, dict[Node, None]()

    def compute(self, node: Node, operands: list[Any], values: Values) -> Sequence[Any]:
        if (results := self.exactly(node, operands)) is not None:
            return results
        used = (value for value in reads(node) if values[value] is not self.graph.constants.get(value))
        given = {value: floats_as(_declared(value), values[value]) for value in used}
        return [floats_as(np.float64, held) for held in self.kernels.run(node, given)]

    def exactly(self, node: Node, operands: list[Any]) -> list[Any] | None:
        if node.op_type == "MatMul" and operands[1].ndim == 2 and operands[1].size > _WIDENED_AT_ONCE:
            left, parts = floats_as(np.float64, operands[0]), -(-operands[1].size // _WIDENED_AT_ONCE)
            return [
                np.concatenate([left @ floats_as(np.float64, one) for one in np.array_split(operands[1], parts, 1)], -1)
            ]
        if node.op_type not in kinds.MOVERS | kinds.READ_NO_VALUES:  # A table is widened once its rows are picked.
            operands = [floats_as(np.float64, held) for held in operands]
        for way in (_own, _of_onnx) if not _needs_its_types(node, operands) else ():
            try:
                with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                    results = way(node, operands, self.graph.opsets)
            except Exception as failure:
                if is_out_of_memory(failure):
                    raise
            else:
                if not any(value.name for value in node.outputs[len(results) :]):
                    return results if node.op_type in kinds.MOVERS else floats_as(np.float64, results)
        self.lacking[node] = None
        return None

    def following(
        self,
        nodes: Sequence[Node],
        outputs: Sequence[Value],
        given: Mapping[Value, Any],
        found: Mapping[str, Any],
        reach: float,
    ) -> dict[Value, Any]:
        """The outputs, and its own result for each value that a run has `found`. It goes on from those in reach."""
        values, own = self.scope(given), {}
        for node in in_turn(nodes, set(outputs), values):
            self.step(node, values)
            for value in (value for value in results_of(node) if value.name in found):
                theirs, operands = found[str(value.name)], [values[one] for one in reads(node)]
                # What an operator leaves open is granted only where its operands are judged too.
                unseen = (one for one in reads(node) if one.name in self.graph.by_name and one.name not in found)
                is_open = kinds.rounds_to_codes(node) or not any(is_float(values[one]) for one in unseen)
                own[value] = (
                    kinds.as_near_as_allowed(node, operands, values[value], theirs) if is_open else values[value]
                )
                if error(theirs, own[value], kinds.rounds_to_codes(node)) <= reach:
                    values[value] = theirs
        return {value: floats_as(np.float64, values[value]) for value in outputs} | own


def _declared(value: Value) -> Any:
    return value.dtype.numpy() if value.dtype and value.dtype.is_floating_point() else np.float32


def _needs_its_types(node: Node, operands: list[Any]) -> bool:
    """Or draws numbers of its own."""
    is_training = node.op_type == "Dropout" and any(held is not None and held.any() for held in operands[2:])
    is_random = node.op_type.startswith(("Random", "Bernoulli", "Multinomial")) or (is_training and np.any(operands[1]))
    return bool(is_random) or (node.op_type == "BitCast" and is_float(operands[0]))


def _own(node: Node, operands: list[Any], opsets: Mapping[str, int]) -> list[Any]:
    operator = OPERATORS[node.domain][node.op_type]
    known = {"opset": opsets[""], "results": len(results_of(node))} if "" in opsets else {}
    settings: dict[str, Any] = {name: value for name, value in known.items() if name in _keywords(operator)}
    for name, item in node.attributes.items():
        settings[name] = list(item.value) if isinstance(item.value, tuple) else item.value
    count = max((at + 1 for at, held in enumerate(operands) if held is not None), default=0)
    results = operator(*operands[:count], **settings)
    return list(results) if isinstance(results, tuple) else [results]  # A list is a sequence.


@cache
def _keywords(operator: Callable[..., Any]) -> set[str]:
    with suppress(ValueError):
        return set(inspect.signature(operator).parameters)
    return set()


def _of_onnx(node: Node, operands: list[Any], opsets: Mapping[str, int]) -> list[Any]:
    inputs = ["" if value is None else f"operand {at}" for at, value in enumerate(node.inputs)]
    outputs = [(value.name and f"result {at}") or "" for at, value in enumerate(node.outputs)]
    proto = helper.make_node(node.op_type, inputs, outputs, domain=node.domain)
    for item in node.attributes.values():
        proto.attribute.append(serde.serialize_attribute(item))
        is_a_type = item.name in (*TYPE_ATTRIBUTES, "output_datatype") and item.type == AttributeType.INT
        if is_a_type and item.value in (*HALVES, TensorProto.FLOAT) and node.op_type != "BitCast":
            proto.attribute[-1].i = TensorProto.DOUBLE
    body = helper.make_graph([proto], "node", [], [onnx.ValueInfoProto(name=name) for name in outputs if name])
    feed = {name: held for name, held in zip(inputs, operands, strict=True) if name}
    results = iter(ReferenceEvaluator(body, opsets=dict(opsets)).run(None, feed))
    return [next(results) if name else None for name in outputs]
