"""Runs a float32 graph on samples a node at a time, and notes what float16 would do to each value and node."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir
import torch
from onnx_ir import Node, Value

from zoo.converters.onnx.stepping import Kernels
from zoo.models.onnx.graph import bodies_of, reads
from zoo.models.onnx.walking import Values, Walker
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


class Survey(Walker):
    def __init__(self, model: onnx_ir.Model, source: onnx.ModelProto, feeds: Sequence[Feed]) -> None:
        stored = (value for body in model.graphs() for value in body.initializers.values())
        super().__init__({value: value.const_value.numpy() for value in stored if value.const_value is not None})
        self.spans: dict[Value, Span] = {}  # of each float32 value that was seen
        self.seen: set[Node] = set()
        self.cancelling: set[Node] = set()  # those that need more digits of their operands than float16 has
        self.flushing: set[Node] = set()  # those that need their operands' tiny values
        self._kernels, self._opset = Kernels(source), model.opset_imports[""]
        with progress("finding what float16 can't hold", len(feeds)) as advance:
            for feed in feeds:
                given = {value: feed[str(value.name)] for value in model.graph.inputs if value not in self.constants}
                self.walk(list(model.graph), model.graph.outputs, self.scope(given))
                advance(1)

    def operands(self, node: Node) -> dict[int, Value]:
        """The float32 inputs that may be float16, by position."""
        if node.domain or not onnx.defs.has(node.op_type):
            return {}
        formal = onnx.defs.get_schema(node.op_type, self._opset).inputs
        return {
            at: value
            for at, value in enumerate(node.inputs)
            if value is not None and value in self.spans and "tensor(float16)" in formal[min(at, len(formal) - 1)].types
        }

    def step(self, node: Node, values: Values) -> None:
        for value in (value for value in node.inputs if value is not None and not value.producer()):
            self._note(value, values[value])
        if node.op_type == "Scan":  # Its body stays as it is.
            values.update(
                zip(node.outputs, self.compute(node, [one and values[one] for one in node.inputs], values), strict=True)
            )
        else:
            super().step(node, values)
        for value in node.outputs:
            self._note(value, values.get(value))
        self.seen.add(node)

    def compute(self, node: Node, operands: list[Any], values: Values) -> Sequence[Any]:
        if (constant := constant_of(node.outputs[0])) is not None:
            return [constant.numpy()]
        captured = (value for value in reads(node) if value not in node.inputs or _is_read_inside(value, node))
        proto = onnx_ir.serde.serialize_node(node)
        results = self._kernels.run(proto, operands, {str(value.name): values[value] for value in captured})
        if not bodies_of(node):
            self._try_rounded(node, operands, results[0], lambda rounded: self._kernels.run(proto, rounded)[0])
        return results

    def _note(self, value: Value, array: Any) -> None:
        is_new = value not in self.spans or constant_of(value) is None
        if is_new and isinstance(array, np.ndarray) and array.dtype == np.float32:
            self.spans.setdefault(value, Span()).add(array)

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


def _is_read_inside(value: Value, node: Node) -> bool:
    return any(value in reads(inner) for body in bodies_of(node).values() for inner in body)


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
