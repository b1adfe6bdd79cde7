"""Runs a graph a node at a time on its provider, and judges each against float64 on the same operands.

Beside that runs the whole graph in float64. Where a node decides, quantizes, or amplifies earlier rounding, that run
goes on from the provider's values. Those become anchors, which the optimized graph then has to show.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from onnx_ir import Node, Value

from zoo.errors import is_out_of_memory
from zoo.models.onnx.graph import bodies_of, reads, results_of
from zoo.models.onnx.walking import Values, Walker, in_turn
from zoo.progress import progress
from zoo.validate.backends.onnx import kinds
from zoo.validate.backends.onnx.nodes.part import Failure, Part
from zoo.validate.backends.onnx.reference.evaluator import Evaluator
from zoo.validate.backends.onnx.reference.rounding import EPSILONS, disturbed
from zoo.validate.backends.onnx.values import error, floats_as, is_float
from zoo.validate.core.report import LayerResult
from zoo.validate.policy import limits
from zoo.validate.policy.allowances import DERIVED

_KEPT_FAILURES, _DISTURBANCES = 16, 3
_FEW_SETTINGS = 8  # A constant with fewer values is a scale or a bound, which every kernel has exactly.


class Lockstep(Walker):
    def __init__(self, evaluator: Evaluator, precision: str, is_narrow: bool) -> None:
        """In a graph that `is_narrow`, amplified rounding is the graph's own fault, and nothing is anchored for it."""
        super().__init__(evaluator.graph.constants)
        self.evaluator, self.graph, self.precision = evaluator, evaluator.graph, precision
        self.drift = math.inf if is_narrow else limits.of("outputs", precision).most / DERIVED.times
        self.results: dict[Node, LayerResult] = {}
        self.arithmetics: dict[str, str] = {}
        self.failures: dict[str, Failure] = {}  # the first nodes that are beyond their least limit
        self.not_alone: dict[Node, None] = {}
        self.overflowing: list[Node] = []
        self.decided: dict[Value, None] = {}
        self.amplified: dict[Value, Node] = {}
        self._adrift: set[Value] = set()  # far from float64, for no honest reason
        self._exact: list[Any] | None = None  # of the last node, on the provider's operands

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        """The outputs in float64."""
        graph, given = self.graph, {value: feed[str(value.name)] for value in self.graph.inputs}
        own, exact = self.scope(given), self.evaluator.scope(given)
        with progress("checking each node", len(graph.nodes)) as advance:
            for node in in_turn(graph.nodes, set(graph.outputs), own, exact):
                self.step(node, own)
                if bodies_of(node):
                    self.evaluator.step(node, exact)
                else:
                    self._keep_up(node, own, exact)
                advance(1)
        return [floats_as(np.float64, exact[one]) for one in graph.outputs]

    def compute(self, node: Node, operands: list[Any], values: Values) -> Sequence[Any]:
        given = {value: values[value] for value in reads(node) if value not in self.constants}
        self._exact = exact = self.evaluator.exactly(node, operands)
        try:
            found = self.evaluator.kernels.run(node, given)
        except Exception as failure:
            if exact is None or is_out_of_memory(failure):
                raise
            self.not_alone[node] = None
            kind = next((held.dtype for held in operands if is_float(held)), np.float32)
            return [
                floats_as(one.dtype.numpy() if one.dtype else kind, held)
                for one, held in zip(node.outputs, exact, strict=False)
            ]
        if exact is not None:
            self._judge(node, operands, given, found, exact)
        return found

    def _judge(
        self, node: Node, operands: list[Any], given: dict[Value, Any], found: list[Any], exact: list[Any]
    ) -> None:
        label, arithmetic = self.graph.label(node), kinds.arithmetic_of(node, [*operands, *found], self.precision)
        places = [at for at, held in enumerate(found) if held is not None]
        wanted = {at: kinds.as_near_as_allowed(node, operands, exact[at], found[at]) for at in places}
        errors = {at: error(found[at], wanted[at], arithmetic == "int8") for at in places}
        for at in (at for at in places if errors[at] == math.inf and is_float(found[at])):
            # To overflow is right for the kernel. Whether it harms the graph shows in the outputs.
            stored = floats_as(found[at].dtype, wanted[at])
            if np.isinf(stored).sum() > np.isinf(wanted[at]).sum():
                self.overflowing.append(node)
                errors[at] = error(found[at], np.where(np.isinf(stored), stored, wanted[at]))
        at = max(errors, key=errors.__getitem__)
        result = LayerResult("inference", label, node.op_type, errors[at])
        if errors[at] > (least := limits.of("nodes", arithmetic).least):
            if is_float(found[at]) and arithmetic != "int8" and not kinds.decides(node, found):
                result.in_order = EPSILONS[arithmetic] / 2 * kinds.terms_of(node, operands, found[at]) ** 0.5
                result.disturbed = self._sensitivity(node, operands, at, exact[at], EPSILONS[arithmetic])
            if len(self.failures) < _KEPT_FAILURES or errors[at] > 10 * max(result.in_order, result.disturbed):
                part = Part(self.graph, [node], given, is_optimized=False)
                self.failures.setdefault(label, Failure(part, node.outputs[at], wanted[at], least))
        if node not in self.results or result.error > self.results[node].error:  # A loop runs it again.
            self.results[node], self.arithmetics[label] = result, arithmetic

    def _sensitivity(self, node: Node, operands: list[Any], at: int, exact: np.ndarray, epsilon: float) -> float:
        chance, moves = np.random.default_rng(0), [0.0]
        fixed = [
            one in self.constants and held.size < _FEW_SETTINGS for one, held in zip(node.inputs, operands, strict=True)
        ]
        for _ in range(_DISTURBANCES):
            moved = [
                held if stays else disturbed(held, epsilon, chance) for held, stays in zip(operands, fixed, strict=True)
            ]
            with suppress(TypeError):
                moves.append(error(self.evaluator.exactly(node, moved)[at], exact))  # type: ignore[index]
        return max(move for move in moves if move < math.inf)

    def _keep_up(self, node: Node, own: Values, exact: Values) -> None:
        """Takes the whole run in float64 past a node that the provider has just run."""
        on_its_own, made = self._exact, results_of(node)
        inexact = [value for value in reads(node) if own[value] is not exact[value]]
        is_honest = self._adrift.isdisjoint(inexact)
        if inexact and is_honest and kinds.decides(node, [own[value] for value in made]):
            self.decided |= dict.fromkeys((*self._floats(node, own), *made * (node.op_type == "TopK")))
            inexact = []
        if on_its_own is not None and not inexact:
            exact.update(zip(node.outputs, on_its_own, strict=False))
        else:
            self.evaluator.step(node, exact)
        if kinds.rounds_to_codes(node) and any(value not in self.constants for value in reads(node)):
            self.decided |= dict.fromkeys(made)
        for value in made:
            if value in self.decided or not (distance := error(own[value], exact[value])):
                exact[value] = own[value]  # Then its readers need not be computed twice.
                continue
            if node in self.results:
                self.results[node].accumulated = float(distance)
            if distance > self.drift and not (is_honest and self._anchor(node, value, own, exact)):
                self._adrift.add(value)

    def _anchor(self, node: Node, value: Value, own: Values, exact: Values) -> bool:
        """Only if the node itself is right."""
        if self._exact is None or node in self.not_alone:
            return False
        wanted, operands = self._exact[node.outputs.index(value)], [own[one] for one in reads(node)]
        if error(own[value], kinds.as_near_as_allowed(node, operands, wanted, own[value])) > self.drift:
            return False
        exact[value], is_near = wanted, error(own[value], wanted) <= self.drift
        for one in (*self._floats(node, own), *[value] * (not is_near)):
            self.amplified.setdefault(one, node)
            exact[one] = own[one]
        return True

    def _floats(self, node: Node, own: Values) -> list[Value]:
        return [value for value in reads(node) if value.producer() and is_float(own[value])]
