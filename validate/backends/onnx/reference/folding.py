"""What an optimizer may make of a graph's weights, and which of them a batch reaches."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from onnx_ir import Node, Value

from zoo.models.onnx.graph import leading_to, reads
from zoo.models.onnx.walking import Values
from zoo.validate.backends.onnx import kinds
from zoo.validate.backends.onnx.reference.evaluator import Evaluator
from zoo.validate.backends.onnx.reference.exact import ExactRuntime
from zoo.validate.backends.onnx.values import as_tensor, is_float
from zoo.validate.core import metrics
from zoo.validate.core.origins import Origin, Survey
from zoo.validate.core.runtime import Setup, Tensors

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


class _Surveying(Evaluator):
    """Follows each value that depends on no input, until it meets one that does."""

    def start(self, names: Collection[str]) -> None:
        self.found, self.rows = Survey(), dict[Value, list[np.ndarray]]()
        self.sources = {one: (str(one.name),) * (one.name in names) for one in self.constants}
        self.known = dict(self.constants)
        self.ran: dict[Node, None] = {}

    def compute(self, node: Node, operands: list[Any], values: Values) -> Sequence[Any]:
        results, given = super().compute(node, operands, values), reads(node)
        self.ran[node] = None
        sources = tuple(dict.fromkeys(name for value in given for name in self.sources.get(value, ())))
        self.found.used.update(sources)
        if all(value in self.sources for value in given) or node.op_type in kinds.READ_NO_VALUES:
            self.sources |= dict.fromkeys(node.outputs, sources * (node.op_type not in kinds.READ_NO_VALUES))
            self.known |= zip(node.outputs, results, strict=False)
        elif node.op_type in _PRODUCTS and (matrix := self.stored(node.inputs[1])) and is_float(operands[0]):
            self.found.input_sizes[matrix] = metrics.rms(as_tensor(operands[0]))
            self.found.groups[matrix] = node.attributes.get_int("group", 1)
        elif node.op_type == "Gather" and not node.attributes.get_int("axis") and self.stored(node.inputs[0]):
            self.rows.setdefault(given[0], []).append(operands[1].ravel())
        return results

    def stored(self, value: Value | None) -> str | None:
        return str(value.name) if value in self.constants and value and self.sources[value] else None


def _surveyed(exact: ExactRuntime, setup: Setup, names: Collection[str]) -> _Surveying:
    surveying, feed = _Surveying(exact.graph, exact.kernels), exact.plain.feeds(setup.batch)[0]
    surveying.start(names)
    given = {value: feed[str(value.name)] for value in exact.graph.inputs}
    surveying.walk(exact.graph.nodes, exact.graph.outputs, surveying.scope(given))
    return surveying


def survey(exact: ExactRuntime, setup: Setup, saved: Collection[str]) -> Survey:
    run = _surveyed(exact, setup, exact.weights.keys() & saved)
    for node in run.graph.model.graph.all_nodes():
        if node.op_type in _PRODUCTS and run.stored(node.inputs[1]):
            run.found.computed += _folded(run, node)
    for value, held in run.known.items():
        is_met = any(one.outputs[0] not in run.sources for one in value.consumers())
        if is_met and value not in run.constants and is_float(held) and (sources := run.sources[value]):
            name = max(sources, key=lambda source: exact.weights[source].numel())
            run.found.computed.append(Origin(name, as_tensor(held).float(), sources, is_computed=True))
    run.found.used.update(name for name in saved if name not in exact.weights)
    return run.found


def influence(exact: ExactRuntime, setup: Setup, names: Collection[str], outputs: Collection[str]) -> Tensors:
    """A batch reaches all of a weight whose node runs, but of a table only the rows that it looks up."""
    run, graph = _surveyed(exact, setup, exact.weights), exact.graph
    needed = leading_to([one for one in graph.outputs if one.name in outputs] or graph.outputs, graph.nodes)
    unneeded, found = set(graph.nodes) - set(needed), {}
    for name in (name for name in names if name not in exact.weights):
        found[name] = torch.ones_like(setup.weights[name], dtype=torch.bool)
    for value in (value for value in graph.constants if value.name in names and value.name in exact.weights):
        if users := [node for node in value.consumers() if node not in unneeded]:
            is_whole = sum(node in run.ran for node in users) > len(rows := run.rows.get(value, []))
            found[str(value.name)] = reached = torch.full(graph.constants[value].shape, is_whole)
            for some in rows:
                reached[some.astype(np.int64)] = True
    return found


def _folded(run: _Surveying, product: Node) -> Iterator[Origin]:
    """The weight and the bias, with more and more of the scales, shifts and batch norms that follow."""
    matrix, bias = str(run.stored(product.inputs[1])), product.inputs[2] if product.inputs[2:] else None
    weight = as_tensor(run.constants[product.inputs[1]]).double()  # type: ignore[index]
    outputs_first = product.op_type == "Conv" or product.attributes.get_int("transB")
    axis = 0 if outputs_first else 1 if product.op_type == "ConvTranspose" else weight.ndim - 1
    if bias is not None and bias not in run.known:
        return
    ones = torch.ones(weight.shape[axis], dtype=torch.float64)
    factor, shift = ones, torch.zeros(()) if bias is None else as_tensor(run.known[bias]).double().flatten()
    scaling, shifting = tuple[str, ...]([matrix]), run.sources[bias] if bias else ()
    node = product
    while len(after := node.outputs[0].consumers()) == 1 and (
        step := _affine(run, after[0], node.outputs[0], len(ones))
    ):
        node, (times, plus, of_scale, of_shift) = after[0], step
        if shift.numel() not in (1, len(ones)):
            return
        factor, shift = factor * times, shift * times + plus
        scaling, shifting = (*scaling, *of_scale), (*shifting, *of_shift)
        by_row, stage = factor.view(-1, *[1] * (weight.ndim - 1 - axis)), f"up to {node.name}"
        yield replace(
            Origin(matrix, (weight * by_row).float(), scaling, is_computed=True, norm=stage),
            solve=lambda other, by_row=by_row: (other / by_row).where(by_row.abs() > 1e-20, weight).float(),  # type: ignore[misc]
        )
        if shifting:
            last = of_shift[0] if of_shift and node.op_type != "Mul" else None
            own = as_tensor(run.constants[next(one for one in run.constants if one.name == last)]) if last else None
            origin = Origin(last or shifting[0], (shift * ones).float(), shifting, None, True, stage, matrix)
            if own is not None and own.numel() == len(ones):
                rest = shift - own.flatten()
                origin = replace(origin, solve=lambda other, rest=rest, own=own: (other - rest).float().view(own.shape))  # type: ignore[misc]
            yield origin


def _affine(
    run: _Surveying, node: Node, source: Value, channels: int
) -> tuple[Any, Any, tuple[str, ...], tuple[str, ...]] | None:
    """A factor and a shift for each channel, and the weights that go into each."""
    others = [value for value in reads(node) if value is not source]
    if not others or not all(value in run.known and run.known[value].size in (1, channels) for value in others):
        return None
    held, names = (
        [as_tensor(run.known[value]).double().flatten() for value in others],
        [run.sources[one] for one in others],
    )
    if node.op_type == "BatchNormalization" and len(held) == 4:
        factor = held[0] / (held[3] + node.attributes.get_float("epsilon", 1e-5)).sqrt()
        return factor, held[1] - held[2] * factor, (*names[0], *names[3]), (*names[1], *names[2])
    if node.op_type == "Mul" or (node.op_type == "Div" and node.inputs[0] is source):
        return held[0] if node.op_type == "Mul" else 1 / held[0], 0.0, names[0], ()
    return (1.0, held[0], (), names[0]) if node.op_type == "Add" else None
