"""Runs a graph one node at a time, so that its values can be seen and changed on the way."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper

from zoo.errors import BadInput
from zoo.progress import progress

Values = dict[str, Any]


class Kernels:
    """Runs single nodes of a model. Nodes that differ only in their names share a session."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, self._sessions = model, dict[bytes, Any]()

    def run(self, node: onnx.NodeProto, operands: Sequence[Any], captured: Values | None = None) -> list[Any]:
        """None stands for an operand or a result that is left out. `captured` is what the node's bodies read."""
        inputs = ["" if array is None else f"operand {at}" for at, array in enumerate(operands)]
        outputs = [name and f"result {at}" for at, name in enumerate(node.output)]
        feed = {name: array for name, array in zip(inputs, operands, strict=True) if name} | (captured or {})
        alone = helper.make_node(node.op_type, inputs, outputs, domain=node.domain)
        alone.attribute.extend(node.attribute)
        declared = [_declared(name, value) for name, value in feed.items()]
        graph = helper.make_graph([alone], "node", declared, [onnx.ValueInfoProto(name=one) for one in outputs if one])
        if (key := graph.SerializeToString()) not in self._sessions:
            self._sessions[key] = self._session(graph)
        results = iter(self._sessions[key].run(None, feed))
        return [next(results) if name else None for name in outputs]

    def _session(self, graph: onnx.GraphProto) -> Any:
        whole = self._model
        model = helper.make_model(
            graph, opset_imports=whole.opset_import, ir_version=whole.ir_version, functions=whole.functions
        )
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.enable_cpu_mem_arena = 4, False
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # Many are open, and one runs.
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def has_bodies(model: onnx.ModelProto) -> bool:
    return any(item.type == item.GRAPH for node in model.graph.node for item in node.attribute)


class Stepper:
    """A graph of a fixed batch size has several `feeds`. Each value then holds all their results, end to end."""

    def __init__(self, model: onnx.ModelProto, feeds: Sequence[Mapping[str, np.ndarray]]) -> None:
        if has_bodies(model):
            raise BadInput("int8-static can't calibrate a graph with branches or loops. Try int8-dynamic.")
        self.model, self._kernels, self._feeds = model, Kernels(model), feeds
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        self._made = {*feeds[0], *(name for node in model.graph.node for name in node.output)}
        self._scalars: set[str] = set()

    def given(self) -> Values:
        return {name: self._joined(name, [feed[name] for feed in self._feeds]) for name in self._feeds[0]}

    def walk(self, label: str, *tables: Values) -> Iterator[onnx.NodeProto]:
        """A copy of each node. Values leave the tables after their last use."""
        uses = Counter(name for node in self.model.graph.node for name in node.input)
        with progress(label, len(self.model.graph.node)) as advance:
            for node in self.model.graph.node:
                yield onnx.NodeProto.FromString(node.SerializeToString())
                uses.subtract(node.input)
                for table in tables:
                    for name in (name for name in node.input if not uses[name]):
                        table.pop(name, None)
                advance(1)

    def compute(self, node: onnx.NodeProto, values: Mapping[str, Any]) -> Values:
        operands = [(values[name] if name in values else self.constants[name]) if name else None for name in node.input]
        is_a_layer = node.op_type in ("Conv", "Gemm", "MatMul") and self._made.isdisjoint(node.input[1:])
        if is_a_layer or len(self._feeds) == 1:
            return {
                name: held for name, held in zip(node.output, self._kernels.run(node, operands), strict=True) if name
            }
        columns = [self._apart(name, held) for name, held in zip(node.input, operands, strict=True)]
        runs = [self._kernels.run(node, [column[at] for column in columns]) for at in range(len(self._feeds))]
        return {name: self._joined(name, [run[at] for run in runs]) for at, name in enumerate(node.output) if name}

    def _joined(self, name: str, parts: list[Any]) -> Any:
        if len(parts) == 1:
            return parts[0]
        self._scalars.update([name] * (not parts[0].ndim))
        return np.concatenate(parts) if parts[0].ndim else np.stack(parts)

    def _apart(self, name: str, held: Any) -> list[Any]:
        if not name or name not in self._made:
            return [held] * len(self._feeds)
        return [part.reshape(()) if name in self._scalars else part for part in np.split(held, len(self._feeds))]


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(value[0].dtype), None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)
