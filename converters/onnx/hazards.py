"""Decides which nodes of a float16 graph stay in float32, and why."""

from collections.abc import Iterable

from onnx_ir import DataType, Graph, Node, Value

from zoo.converters.onnx.survey import LARGEST, MOVERS, SMALLEST_NORMAL, Survey, constant_of, is_matrix
from zoo.converters.weights.cast import FEW_STEPS

OVERFLOW, UNDERFLOW, DIGITS = "values near overflow", "values near underflow", "too few digits"
MASK, EPSILON, COUNT = "a mask or another huge constant", "a tiny epsilon", "arithmetic on positions and counts"
SUM, UNSEEN = "a long sum, or one of squares", "no sample runs them"

PRODUCTS = {"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "LSTM", "GRU", "RNN", "Attention"}
# How much larger than on the samples a value may grow. Products are what float16 speeds up, so they give way last.
_ROOM, _ROOM_OF_PRODUCTS = 16, 4
_LEAST_EPSILON, _STEP_AT_ONE = FEW_STEPS * 2.0**-24, 2.0**-11
_MOST_TERMS = 512  # A float16 accumulator stops growing at 2,048 equal terms.
_BOUNDS = {"Add", "Sub", "Clip", "Max", "Min"}
_CARRY_A_MASK = MOVERS | _BOUNDS | {"Cast", "Mul", "Neg"}
_CARRY_AN_EPSILON = MOVERS | _BOUNDS | {"Cast", "Sqrt", "Reciprocal", "Pow"}
_SUMS = {"ReduceSum", "ReduceMean", "ReduceL1", "ReduceLogSum", "GlobalAveragePool"}
_CARRY_TINY_VALUES = MOVERS | _BOUNDS | _SUMS | {"Cast", "Sqrt", "Abs", "Neg", "Relu"}
# No sample shows what these hold inside. Layer norms are not here: ONNX has them compute in float32.
_HIDDEN_SUMS = {"ReduceL2", "ReduceSumSquare", "ReduceLogSumExp", "ReduceProd", "CumSum", "LpNormalization", "LRN"}
_HIDDEN_SUMS |= {"InstanceNormalization", "GroupNormalization", "MeanVarianceNormalization", "LpPool", "GlobalLpPool"}
_STEEP_AT_ZERO = {"Sqrt": 0, "Log": 0, "Reciprocal": 0, "Div": 1}  # in this operand
_BOUNDED = {"Sin", "Cos", "Tanh", "Sigmoid", "Softmax"}


class Hazards:
    """A value that float16 can't hold keeps the node that makes it in float32, and all that read it."""

    def __init__(self, graph: Graph, survey: Survey) -> None:
        self._survey, self._spans, self._nodes = survey, survey.spans, list(graph.all_nodes())
        self.values: dict[Value, str] = {}
        self.nodes = {node: UNSEEN for node in self._nodes if node not in survey.seen}
        self._precise: set[Value] = set()
        self._follow_constants()
        self._follow_counts(graph)
        for node in self._nodes:
            if node in survey.seen:
                self._weigh(node)
        for node in self._nodes:
            for value in (value for value in (*node.inputs, *node.outputs) if value in self.values):
                self.nodes.setdefault(node, self.values[value])

    def _follow_constants(self) -> None:
        """Samples without padding never show a mask, nor those without an empty row an epsilon."""
        for value, span in self._spans.items():
            if constant_of(value) is None or (is_matrix(value) and span.largest <= LARGEST):
                continue
            if span.largest * _ROOM_OF_PRODUCTS > LARGEST:
                self._forwards(value, MASK, _CARRY_A_MASK)
            elif span.size == 1 and span.least < _LEAST_EPSILON:
                self._forwards(value, EPSILON, _CARRY_AN_EPSILON)
            elif span.size == 1 and 0 < abs(span.largest - 1) < _STEP_AT_ONE:  # as 1 - 1e-6, which guards a pole
                self._forwards(value, EPSILON, _CARRY_AN_EPSILON | {"Mul"})
        for node in (node for node in self._nodes if node.op_type == "ConstantOfShape"):
            if (filled := self._spans.get(node.outputs[0])) and filled.largest * _ROOM_OF_PRODUCTS > LARGEST:
                self._forwards(node.outputs[0], MASK, _CARRY_A_MASK)

    def _follow_counts(self, graph: Graph) -> None:
        """float16 can't count past 2,048, and short samples don't show that."""
        data = {value for value in graph.inputs if value in self._spans}
        data |= {value for value in self._spans if is_matrix(value)}
        counts: set[Value] = set()
        for node in self._nodes:
            floats = self._floats(node.inputs)
            if data.intersection(floats) or node.op_type in ("If", "Loop", "Scan"):
                data.update(node.outputs)
            elif _starts_a_count(node) or counts.intersection(floats):
                made = [] if node.op_type in _BOUNDED else self._floats(node.outputs)
                counts.update(made)
                self._keep_digits(floats, COUNT)
                # One that meets weights, as pixels do, is left to the samples.
                self._mark((one for one in made if not any(use.op_type in PRODUCTS for use in one.consumers())), COUNT)

    def _weigh(self, node: Node) -> None:
        operands, is_product = self._floats(node.inputs), node.op_type in PRODUCTS
        for value in (*operands, *self._floats(node.outputs)):
            span, is_stored = self._spans[value], constant_of(value) is not None
            room = 1 if is_stored else _ROOM_OF_PRODUCTS if is_product or node.op_type in MOVERS else _ROOM
            if span.largest * room > LARGEST:
                self.nodes.setdefault(node, self.values.get(value, OVERFLOW))
            is_offset = is_stored and (value in node.inputs[2:] if is_product else span.size == 1)
            if span.faintest_run < SMALLEST_NORMAL and not (is_offset and node.op_type in _BOUNDS | PRODUCTS):
                self._mark([value], UNDERFLOW)
        if node in self._survey.cancelling:
            self._keep_digits(operands, DIGITS)
        if node in self._survey.flushing:
            self._keep_tiny_values(operands)
        if (at := 0 if _is_a_root(node) else _STEEP_AT_ZERO.get(node.op_type)) is not None:
            self._keep_tiny_values(self._floats([node.inputs[at]]))
        if node.op_type in _HIDDEN_SUMS or (node.op_type in _SUMS and operands and self._is_long(node, operands[0])):
            self.nodes.setdefault(node, SUM)
        if node.op_type in ("CumSum", "ReduceSum", "ReduceL1") and _sums_a_free_axis(node):
            self._mark(self._floats(node.outputs), SUM)

    def _is_long(self, node: Node, operand: Value) -> bool:
        result = self._spans[node.outputs[0]]
        terms = self._spans[operand].size / max(result.size, 1)
        return terms > _MOST_TERMS or terms * result.largest * _ROOM_OF_PRODUCTS > LARGEST or _sums_a_free_axis(node)

    def _keep_digits(self, values: Iterable[Value], why: str) -> None:
        """A rounding anywhere since the last matrix product would lose them. Matrices there may still be rounded."""
        waiting = list(values)
        while waiting:
            if (value := waiting.pop()) not in self._precise:
                self._precise.add(value)
                if not (is_matrix(value) and all(use.op_type in PRODUCTS for use in value.consumers())):
                    self._mark([value], why)
                if (maker := value.producer()) and (why == COUNT or maker.op_type not in PRODUCTS):
                    waiting += self._floats(maker.inputs)

    def _keep_tiny_values(self, values: Iterable[Value]) -> None:
        """Back to the node that made them of ordinary ones, as a square does."""
        waiting, done = list(values), set[Value]()
        while waiting:
            if (value := waiting.pop()) not in done and self._spans[value].least < SMALLEST_NORMAL:
                done.add(value)
                self._mark([value], UNDERFLOW)
                maker = value.producer()
                waiting += self._floats(maker.inputs) if maker and maker.op_type in _CARRY_TINY_VALUES else []

    def _forwards(self, start: Value, why: str, carriers: set[str]) -> None:
        waiting = [start]
        while waiting:
            if self.values.get(value := waiting.pop()) != why:
                self.values[value] = why
                readers = (node for node in value.consumers() if node.op_type in carriers)
                waiting += [made for node in readers for made in self._floats(node.outputs)]

    def _mark(self, values: Iterable[Value], why: str) -> None:
        for value in values:
            self.values.setdefault(value, why)

    def _floats(self, values: Iterable[Value | None]) -> list[Value]:
        return [value for value in values if value is not None and value in self._spans]


def _starts_a_count(node: Node) -> bool:
    from_integers = node.op_type == "Cast" and node.inputs[0].dtype in (DataType.INT64, DataType.INT32, None)  # type: ignore[union-attr]
    return from_integers or node.op_type in ("Range", "CumSum")


def _is_a_root(node: Node) -> bool:
    """Or a negative power."""
    power = constant_of(node.inputs[1]) if node.op_type == "Pow" else None  # type: ignore[arg-type]
    return power is not None and bool((power.numpy() < 1).any())


def _sums_a_free_axis(node: Node) -> bool:
    before, after = (value.shape if value else None for value in (node.inputs[0], node.outputs[0]))
    if before is None or after is None or node.op_type == "CumSum":
        return True
    return sum(not isinstance(size, int) for size in before) > sum(not isinstance(size, int) for size in after)
