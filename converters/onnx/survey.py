"""Runs a float32 graph on samples a node at a time, and notes what float16 would do to each value and node."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir
import torch
from onnx_ir import Graph, Node, Value

from zoo.converters.onnx.stepping import Kernels
from zoo.progress import progress

Feed = Mapping[str, np.ndarray]
LARGEST, SMALLEST_NORMAL = float(np.finfo(np.float16).max), float(np.finfo(np.float16).smallest_normal)
# These pass values on as they are.
MOVERS = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Concat", "Split"}
MOVERS |= {"Slice", "Gather", "GatherND", "GatherElements", "ScatterND", "Pad", "Trilu", "Where", "CastLike"}
_MOST_ERROR = 5e-3  # of a node's result, when its operands are rounded. That is about 20 times an ordinary node's.
_DROPPED_BITS = 13


@dataclass
class Span:
    """Of the magnitudes that are finite and not zero."""

    largest: float = 0.0
    least: float = np.inf
    faintest_run: float = np.inf  # the largest one in the run where that was least
    size: int = 0  # in the largest run

    def add(self, values: np.ndarray) -> None:
        self.size = max(self.size, values.size)
        sizes = torch.from_numpy(np.abs(values.ravel())).nan_to_num_(0, 0)
        if values.size and (largest := float(sizes.max())):
            least = float(sizes.min()) or float(sizes.masked_fill_(sizes == 0, np.inf).min())
            self.largest, self.least = max(self.largest, largest), min(self.least, least)
            self.faintest_run = min(self.faintest_run, largest)


class Survey:
    def __init__(self, model: onnx_ir.Model, source: onnx.ModelProto, feeds: Sequence[Feed]) -> None:
        self.spans: dict[Value, Span] = {}  # of each float32 value that was seen
        self.seen: set[Node] = set()
        self.cancelling: set[Node] = set()  # those that need more digits of their operands than float16 has
        self.flushing: set[Node] = set()  # those that need their operands' tiny values
        self._kernels, self._opset = Kernels(source), model.opset_imports[""]
        with progress("finding what float16 can't hold", len(feeds)) as advance:
            for feed in feeds:
                self._walk(model.graph, {}, [feed[str(value.name)] for value in model.graph.inputs])
                advance(1)

    def operands(self, node: Node) -> dict[int, Value]:
        """The float32 inputs that may be float16, by position."""
        if node.domain:
            return {}
        formal = onnx.defs.get_schema(node.op_type, self._opset).inputs
        return {
            at: value
            for at, value in enumerate(node.inputs)
            if value is not None and value in self.spans and "tensor(float16)" in formal[min(at, len(formal) - 1)].types
        }

    def _walk(self, graph: Graph, outer: Mapping[Value, Any], given: Sequence[Any]) -> list[Any]:
        values, uses = dict(outer), Counter(value for node in graph.all_nodes() for value in node.inputs)
        uses.update(graph.outputs)

        def note(value: Value, array: Any) -> None:
            values[value] = array
            is_new = value not in self.spans or constant_of(value) is None
            if is_new and isinstance(array, np.ndarray) and array.dtype == np.float32:
                self.spans.setdefault(value, Span()).add(array)

        def read(value: Value | None) -> Any:
            if value is not None and value not in values:
                note(value, constant_of(value).numpy())  # type: ignore[union-attr]
            return None if value is None else values[value]

        for value, array in zip(graph.inputs, given, strict=True):
            note(value, array)
        for node in (node for node in graph if constant_of(node.outputs[0]) is None):
            operands = list(map(read, node.inputs))
            for value, array in zip(node.outputs, self._run(node, operands, values, read), strict=True):
                note(value, array)
            self.seen.add(node)
            uses.subtract(node.inputs)
            for done in (value for value in (*node.inputs, *node.outputs) if value is not None and not uses[value]):
                values.pop(done, None)
        return list(map(read, graph.outputs))

    def _run(self, node: Node, operands: list[Any], values: Mapping[Value, Any], read: Callable[[Value], Any]) -> Any:
        bodies = {name: item.as_graph() for name, item in node.attributes.items() if item.type == item.type.GRAPH}
        if node.op_type == "If":
            return self._walk(bodies["then_branch" if operands[0] else "else_branch"], values, [])
        if node.op_type == "Loop":
            self._loop(bodies["body"], values, *operands)
        inner = [each for body in bodies.values() for each in body.all_nodes()]
        own = {*bodies.values(), *(each.graph for each in inner)}
        captured = {str(one.name): read(one) for each in inner for one in each.inputs if one and one.graph not in own}
        proto = onnx_ir.serde.serialize_node(node)
        results = self._kernels.run(proto, operands, captured)
        if not bodies:
            self._try_rounded(node, operands, results[0], lambda rounded: self._kernels.run(proto, rounded)[0])
        return results

    def _loop(self, body: Graph, values: Mapping[Value, Any], most: Any, goes_on: Any, *state: Any) -> None:
        carried = [np.array(True) if goes_on is None else goes_on, *state]
        for step in itertools.count() if most is None else range(most.item()):
            if goes_on is not None and not carried[0]:
                return
            carried = self._walk(body, values, [np.array(step), *carried])[: len(carried)]

    def _try_rounded(self, node: Node, operands: list[Any], exact: Any, run: Callable[[list[Any]], Any]) -> None:
        """Comparisons and ranks are left out: they differ at any near tie."""
        is_number = isinstance(exact, np.ndarray) and (exact.dtype == np.float32 or node.op_type == "Cast")
        places = [at for at, value in self.operands(node).items() if not is_matrix(value)]
        if not (is_number and places) or node.op_type in MOVERS or node.op_type.startswith(("Random", "Bernoulli")):
            return

        def differs(rounding: Callable[[np.ndarray], np.ndarray]) -> bool:
            return _differs(
                run([rounding(array) if at in places else array for at, array in enumerate(operands)]), exact
            )

        if node not in self.cancelling and differs(_rounded):
            (self.cancelling if differs(_shortened) else self.flushing).add(node)


def constant_of(value: Value) -> onnx_ir.TensorProtocol | None:
    return onnx_ir.convenience.get_const_tensor(value)


def is_matrix(value: Value) -> bool:
    return (array := constant_of(value)) is not None and sum(size > 1 for size in array.shape.numpy()) > 1


def _rounded(values: np.ndarray) -> np.ndarray:
    """To float16, except where that overflows."""
    exact = torch.tensor(values)
    return torch.where(exact.abs() > LARGEST, exact, exact.half().float()).numpy()


def _shortened(values: np.ndarray) -> np.ndarray:
    """To float16's digits, at any magnitude."""
    bits = torch.tensor(values).view(torch.int32)
    short = ((bits + (1 << _DROPPED_BITS - 1)) & -(1 << _DROPPED_BITS)).view(torch.float32)
    return np.where(np.abs(values) > LARGEST, values, short.numpy())


def _differs(found: np.ndarray, exact: np.ndarray) -> bool:
    ours, theirs = (torch.from_numpy(side).float() for side in (found, exact))
    counts = theirs.abs() <= LARGEST  # The rest are masks, or overflow anyway.
    error, size = (torch.where(counts, side, 0).norm() for side in (ours - theirs, theirs))
    return not error <= _MOST_ERROR * size
