"""Scales faint channels up between convolutions, so that one range for a whole tensor serves them too.

The convolutions that read a channel are scaled down to match, so the float graph computes what it did.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx

from zoo.converters.onnx.plan import Plan, attributes
from zoo.converters.onnx.stepping import Stepper, Values

_SCALE_PASSES_THROUGH = ("Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Add")
STRENGTH = 0.6  # Going all the way would leave no room for inputs unlike the calibration's.
_FAINTEST = 0.02
_ENOUGH_DRAWS = 12_000  # of one channel, to trust its extremes


@dataclass
class _Stream:
    """Values that must share each channel's scale, such as all those along a residual connection."""

    values: set[str]
    writers: list[onnx.NodeProto] = field(default_factory=list)
    readers: list[onnx.NodeProto] = field(default_factory=list)


def equalize(stepper: Stepper, plan: Plan, samples: Values) -> None:
    streams = list(_streams(stepper.model.graph, plan))
    if not streams:
        return
    values, reach = dict(samples), {}
    for node in stepper.walk("measuring channels", values):
        values |= stepper.compute(node, values)
        value = values[node.output[0]] if node.output[0] in plan.stored else None
        if value is not None and value.ndim == 4 and value[:, 0].size >= _ENOUGH_DRAWS:
            largest = np.maximum(value.max((0, 2, 3)), -value.min((0, 2, 3)))
            reach[node.output[0]] = largest / max(largest.max(), 1e-20)
    for stream in streams:
        shares = [reach[name] for name in stream.values if name in reach]
        if len({share.shape for share in shares}) == 1:
            _rescale(stream, np.max(shares, 0).clip(_FAINTEST) ** np.float32(STRENGTH), stepper.constants)


def _rescale(stream: _Stream, factors: np.ndarray, constants: Values) -> None:
    if any(len(constants[node.input[1]]) != len(factors) for node in stream.writers):  # An addition broadcasts.
        return
    for name in (name for node in stream.writers for name in node.input[1:] if name):
        constants[name] = (constants[name].T / factors).T.copy()
    for node in stream.readers:
        weights, groups = constants[node.input[1]], attributes(node).get("group", 1)
        grouped = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
        constants[node.input[1]] = (grouped * factors.reshape(groups, 1, -1, 1)).reshape(weights.shape)


def _streams(graph: onnx.GraphProto, plan: Plan) -> Iterator[_Stream]:
    """Only those that nothing but quantized convolutions write and read."""
    uses = Counter(name for node in graph.node for name in node.input)
    fixed = {item.name for item in (*graph.input, *graph.output, *graph.initializer)}
    streams: dict[str, _Stream] = {}
    for node in graph.node:
        own_weights = all(uses[name] == 1 for name in node.input[1:])
        if node.op_type == "Conv" and node.name in plan.weighted and own_weights:
            streams.setdefault(node.input[0], _Stream({node.input[0]})).readers.append(node)
            streams[node.output[0]] = _Stream({node.output[0]}, [node])
        elif node.op_type in _SCALE_PASSES_THROUGH:
            joined = _Stream({*node.input, node.output[0]})
            for stream in {id(streams[name]): streams[name] for name in node.input if name in streams}.values():
                joined.values |= stream.values
                joined.writers += stream.writers
                joined.readers += stream.readers
            streams |= dict.fromkeys(joined.values, joined)
        else:
            fixed |= {*node.input, *node.output}
    distinct = {id(stream): stream for stream in streams.values()}.values()
    return (stream for stream in distinct if not stream.values & fixed)
