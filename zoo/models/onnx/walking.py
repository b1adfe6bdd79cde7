"""Runs a graph one node at a time, into its branches and loops. What a node computes is for a subclass to say."""

import itertools
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import onnx_ir
from onnx_ir import Node, Value

from zoo.models.onnx.graph import bodies_of, let_go_of, reads

Values = MutableMapping[Value, Any]


def in_turn(nodes: Sequence[Node], kept: Collection[Value], *tables: Values) -> Iterator[Node]:
    """Values leave the tables after their last use."""
    last = {value: node for node in nodes for value in (*reads(node), *node.outputs)}
    for node in nodes:
        yield node
        for value in (*reads(node), *node.outputs):
            let_go_of(tables[0].get(value))
            for table in tables if last[value] is node and value not in kept else ():
                (table.maps[0] if isinstance(table, ChainMap) else table).pop(value, None)


class Walker(ABC):
    def __init__(self, constants: Mapping[Value, Any]) -> None:
        self.constants = constants

    @abstractmethod
    def compute(self, node: Node, operands: list[Any], values: Values) -> Sequence[Any]:
        """None stands for an operand or a result that is left out. Only a node with a body needs `values`."""

    def scope(self, given: Mapping[Value, Any]) -> Values:
        return ChainMap(dict(given), self.constants)  # type: ignore[arg-type]

    def walk(self, nodes: Sequence[Node], outputs: Sequence[Value], values: Values) -> list[Any]:
        for node in in_turn(nodes, set(outputs), values):
            self.step(node, values)
        return [values[value] for value in outputs]

    def step(self, node: Node, values: Values) -> None:
        operands = [None if value is None else values[value] for value in node.inputs]
        flow = {"If": self._if, "Loop": self._loop, "Scan": self._scan}.get(node.op_type, self.compute)
        values.update(zip(node.outputs, flow(node, operands, values), strict=False))

    def _body(self, body: onnx_ir.Graph, given: Sequence[Any], around: Values) -> list[Any]:
        return self.walk(list(body), body.outputs, ChainMap(dict(zip(body.inputs, given, strict=False)), around))

    def _if(self, node: Node, operands: list[Any], values: Values) -> list[Any]:
        return self._body(bodies_of(node)["then_branch" if operands[0] else "else_branch"], [], values)

    def _loop(self, node: Node, operands: list[Any], values: Values) -> Sequence[Any]:
        (most, goes_on), state = [*operands, None, None][:2], operands[2:]
        condition, gathered, body = np.array(True) if goes_on is None else goes_on, [], bodies_of(node)["body"]
        for step in itertools.count() if most is None else range(most.item()):
            if not condition:
                break
            condition, *results = self._body(body, [np.array(step), condition, *state], values)
            state = results[: len(state)]
            gathered.append(results[len(state) :])
        if not gathered and len(node.outputs) > len(state):  # Nothing shows the shapes of its empty results.
            return self.compute(node, operands, values)
        return [*state, *map(np.stack, zip(*gathered, strict=True))]

    def _scan(self, node: Node, operands: list[Any], values: Values) -> Sequence[Any]:
        def setting(name: str) -> Iterator[int]:
            return itertools.chain(node.attributes.get_ints(name) or (), itertools.repeat(0))

        count, body = len(operands) - (node.attributes.get_int("num_scan_inputs") or 0), bodies_of(node)["body"]
        if len(operands) != len(body.inputs):  # Opset 8 has lengths, and a batch.
            return self.compute(node, operands, values)
        state, gathered = operands[:count], []
        ways = zip(operands[count:], setting("scan_input_axes"), setting("scan_input_directions"), strict=False)
        for items in zip(*(np.moveaxis(held, axis, 0)[:: 1 - 2 * back] for held, axis, back in ways), strict=True):
            results = self._body(body, [*state, *map(np.asarray, items)], values)
            state = results[:count]
            gathered.append(results[count:])
        if not gathered:
            return self.compute(node, operands, values)
        columns = zip(*gathered, strict=True)
        ends = zip(columns, setting("scan_output_axes"), setting("scan_output_directions"), strict=False)
        return [*state, *(np.stack(items[:: 1 - 2 * back], axis) for items, axis, back in ends)]
