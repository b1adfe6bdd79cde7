"""Cuts a graph whose nodes are each right, and whose whole is wrong, down to the nodes that are wrong together."""

import bisect
import math
import tempfile
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnxruntime
from onnx_ir import Node, Value

from zoo.checkpoints.checkpoint import listing
from zoo.errors import ZooError
from zoo.models.onnx.graph import leading_to, read_graph, reads, results_of
from zoo.validate.backends.onnx import kinds
from zoo.validate.backends.onnx.nodes.part import Failure, Part
from zoo.validate.backends.onnx.providers import Provider
from zoo.validate.backends.onnx.reference.evaluator import Evaluator
from zoo.validate.backends.onnx.values import error, is_float

_TRIED_ONE_BY_ONE = 48


@dataclass
class Shrinking:
    evaluator: Evaluator
    provider: Provider
    feed: Mapping[str, Any]
    anchors: Collection[Value]
    limit: float

    def smallest(self) -> Failure | None:
        """The earliest end, then the latest start, then without each node that is not needed."""
        nodes = self.evaluator.graph.nodes
        if (whole := self._worst(nodes)) is None or whole[0] <= self.limit:
            return None
        # Halfway to the fault, on a log scale: an inner value may honestly be further off than the outputs.
        self.limit = math.sqrt(self.limit * min(whole[0], 1.0))
        end = bisect.bisect(range(len(nodes)), False, key=lambda at: self._failure(nodes[: at + 1]) is not None)
        best = self._failure(nodes[: end + 1]) or whole[1]
        best = self._failure(leading_to([best.result], list(best.part.nodes)), best.result) or best
        nodes, result = list(best.part.nodes), best.result
        start = bisect.bisect(range(len(nodes)), False, key=lambda at: self._failure(nodes[at:], result) is None)
        best = self._failure(leading_to([result], nodes[max(start - 1, 0) :]), result) or best
        for node in list(best.part.nodes)[:-1] if len(best.part.nodes) <= _TRIED_ONE_BY_ONE else ():
            if node in best.part.nodes:
                rest = leading_to([result], [other for other in best.part.nodes if other is not node])
                best = self._failure(rest, result) or best
        return best

    def name(self, failure: Failure) -> str:
        part = failure.part
        labels = [part.graph.label(node) for node in part.nodes]
        found = replace(part, is_optimized=False).run([failure.result], self.provider)[failure.result]
        if error(found, failure.expected, _makes_codes(failure.result)) > self.limit:
            return labels[0]
        fused = self._fused(failure)
        return f"the fusion of {listing(labels)}" + f" into {listing(fused)}" * bool(fused)

    def _failure(self, nodes: Sequence[Node], result: Value | None = None) -> Failure | None:
        found = self._worst(nodes, result)
        return found[1] if found and found[0] > self.limit else None

    def _worst(self, nodes: Sequence[Node], result: Value | None = None) -> tuple[float, Failure] | None:
        """Of the values that leave these nodes. A cut may part what the runtime can only run together."""
        graph, inside = self.evaluator.graph, set(nodes)
        leaving = {*graph.outputs, *(value for node in graph.nodes if node not in inside for value in reads(node))}
        made = [value for node in nodes for value in results_of(node)]
        judged = [result] if result else [value for value in made if value in leaving or value in self.anchors]
        shown = list(dict.fromkeys((*judged, *(value for value in made if value in self.anchors))))
        try:
            part = Part.of(graph, nodes, self.feed, self.provider)
            found = part.run(shown, self.provider)
        except Exception:
            return None
        anchored = {str(value.name): found[value] for value in shown if value in self.anchors}
        exact = self.evaluator.following(nodes, judged, part.given, anchored, self.limit)
        errors = {value: self._error(value, found[value], exact[value], value in graph.outputs) for value in judged}
        worst = max(errors, key=errors.__getitem__)
        return errors[worst], Failure(part, worst, exact[worst], self.limit)

    def _error(self, value: Value, found: Any, exact: Any, is_an_output: bool) -> float:
        """An inner value may be a mask that overflows, or too small to matter."""
        maker = value.producer()
        if maker and is_float(found) and not is_an_output:
            exact = kinds.as_near_as_allowed(maker, [exact], exact, found) if maker.op_type != "TopK" else exact
        return error(found, exact, _makes_codes(value))

    def _fused(self, failure: Failure) -> list[str]:
        """The operators that the optimizer leaves. A provider that compiles its nodes does not say."""
        with tempfile.TemporaryDirectory(prefix="zoo-") as folder, suppress(ZooError):
            options = onnxruntime.SessionOptions()
            options.optimized_model_filepath = path = f"{folder}/optimized.onnx"
            self.provider.session(failure.part.model([failure.result]), failure.part.graph.path, options)
            operators = (node.op_type for node in read_graph(Path(path)).graph.node)
            return [name for name in operators if not name.startswith(("Reorder", "Memcpy"))]
        return []


def _makes_codes(value: Value) -> bool:
    return bool((maker := value.producer()) and kinds.rounds_to_codes(maker))
