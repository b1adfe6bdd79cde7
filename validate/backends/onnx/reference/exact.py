"""A graph in float64, as a runtime."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch

from zoo.models.onnx.graph import Graph
from zoo.models.paging import return_free_memory
from zoo.validate.backends.onnx.kernels import Kernels
from zoo.validate.backends.onnx.noise import PREFIX
from zoo.validate.backends.onnx.reference.evaluator import Evaluator
from zoo.validate.backends.onnx.reference.rounding import Rounding
from zoo.validate.backends.onnx.session import OnnxRuntime, in_piece, observed, running
from zoo.validate.backends.onnx.values import is_float
from zoo.validate.core.findings import Gap
from zoo.validate.core.runtime import Observation, Runtime, Setup, Tensors, widened
from zoo.validate.weights.assignment import FEWEST_VALUES

_LACKING = "zoo has no float64 form of them, so the runtime's own results stand"


class ExactRuntime(Runtime):
    """`plain` is the same graph in ONNX Runtime."""

    executor = OnnxRuntime.executor

    def __init__(self, plain: OnnxRuntime) -> None:
        super().__init__()
        self.plain, self.graph = plain, Graph(plain.model(), plain.path)
        return_free_memory()  # The message that it was made from is as large as the weights.
        self.gaps = plain.gaps
        self.kernels = Kernels(self.graph, plain.provider)
        self.known: tuple[Any, Observation] | None = None  # a batch that has been through it, and the result

    @cached_property
    def weights(self) -> Tensors:
        """They share the graph's memory. Its few single numbers are code."""
        return {
            str(value.name): torch.from_numpy(
                held if issubclass(held.dtype.type, np.floating) else held.astype(np.float32)
            )
            for value, held in self.graph.constants.items()
            if is_float(held) and held.size >= FEWEST_VALUES and value.uses() and not str(value.name).startswith(PREFIX)
        }

    @cached_property
    def unrounded(self) -> "ExactRuntime":
        """The standard for a candidate that does not round its activations as this graph does."""
        if not (copy := self.plain.arithmetic == "int8" and self.plain.float_copy()):
            return self
        copy.gaps = self.gaps
        return ExactRuntime(copy)

    def changed_in(self, weights: Tensors) -> dict[Any, np.ndarray]:
        names = {name for name, held in weights.items() if held is not self.weights.get(name, held)}
        return {one: widened(weights[str(one.name)]).numpy() for one in self.graph.constants if one.name in names}

    def evaluator(self, weights: Tensors, kind: type[Evaluator] = Evaluator) -> Evaluator:
        return kind(self.graph, self.kernels, self.changed_in(weights))

    def run(self, setup: Setup) -> Observation:
        return self.following(setup, {}, 0.0)

    def following(self, setup: Setup, inner: Tensors, reach: float) -> Observation:
        if self.known and self.known[0] is setup.batch and not (inner or self.changed_in(setup.weights)):
            return self.known[1]
        return self._through(self.evaluator(setup.weights), setup, inner, reach)

    def rounded(self, setup: Setup, inner: Tensors, reach: float, arithmetic: str) -> Observation:
        evaluator: Any = self.evaluator(setup.weights, Rounding)
        evaluator.arithmetic, evaluator.chance = arithmetic, np.random.default_rng(setup.seed)
        return self._through(evaluator, setup, inner, reach)

    def note_lacking(self, evaluator: Evaluator) -> None:
        names = sorted({".".join(filter(None, (node.domain, node.op_type))) for node in evaluator.lacking})
        self.gap(Gap.of("operators", names, _LACKING))

    def _through(
        self, evaluator: Evaluator, setup: Setup, inner: Mapping[str, torch.Tensor], reach: float
    ) -> Observation:
        graph, pieces, own = self.graph, [], dict[str, Any]()
        for at, feed in enumerate(self.plain.feeds(setup.batch)):
            found = {name: inner[key].numpy() for name in graph.by_name if (key := in_piece(name, at)) in inner}
            with running(f"fails in {graph.path.name} on a batch of shape {setup.batch.shape}"):
                given = {value: feed[str(value.name)] for value in graph.inputs}
                results = evaluator.following(graph.nodes, graph.outputs, given, found, reach)
            pieces.append({str(value.name): results[value] for value in graph.outputs})
            own |= {in_piece(name, at): results[graph.by_name[name]] for name in found}
        self.note_lacking(evaluator)
        return observed(pieces, own)
