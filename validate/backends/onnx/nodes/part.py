"""Some nodes of a graph with their inputs, which can be run by themselves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx
from onnx_ir import Node, Value

from zoo.models.onnx.excerpts import excerpt, inputs_of
from zoo.models.onnx.graph import Graph, leading_to
from zoo.validate.backends.onnx.providers import Provider


@dataclass(frozen=True)
class Part:
    graph: Graph
    nodes: Sequence[Node]
    given: Mapping[Value, Any]
    is_optimized: bool = True

    @classmethod
    def of(cls, graph: Graph, nodes: Sequence[Node], feed: Mapping[str, Any], provider: Provider) -> "Part":
        """Its inputs are what the provider computes from the graph's, with its optimizer off."""
        wanted = inputs_of(graph, nodes)
        known = {value: feed[str(value.name)] for value in graph.inputs}
        if missing := [value for value in wanted if value not in known]:
            before = leading_to(missing, graph.nodes)
            known |= cls(graph, before, {one: known[one] for one in inputs_of(graph, before)}, False).run(
                missing, provider
            )
        return cls(graph, nodes, {value: known[value] for value in wanted})

    def model(self, outputs: Sequence[Value]) -> onnx.ModelProto:
        return excerpt(self.graph, self.nodes, outputs, self.given)

    @property
    def feed(self) -> dict[str, Any]:
        return {str(value.name): held for value, held in self.given.items()}

    def run(self, outputs: Sequence[Value], provider: Provider) -> dict[Value, Any]:
        session = provider.in_its_types(self.model(outputs), self.graph.path, self.is_optimized)
        return dict(zip(outputs, session.run(None, self.feed), strict=True))


class Failure(NamedTuple):
    part: Part
    result: Value
    expected: Any
    limit: float
