"""Runs a graph one node at a time, so that its values can be seen and changed on the way."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper

from zoo.errors import BadInput
from zoo.progress import progress

Values = dict[str, Any]


class Stepper:
    def __init__(self, model: onnx.ModelProto) -> None:
        if any(item.type == item.GRAPH for node in model.graph.node for item in node.attribute):
            raise BadInput("int8-static can't calibrate a graph with branches or loops. Try int8-dynamic.")
        self.model = model
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}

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
        feed = {name: values[name] if name in values else self.constants[name] for name in node.input if name}
        outputs = [name for name in node.output if name]
        declared = [_declared(name, value) for name, value in feed.items()]
        graph = helper.make_graph([node], "node", declared, [onnx.ValueInfoProto(name=name) for name in outputs])
        model = helper.make_model(graph, opset_imports=self.model.opset_import, ir_version=self.model.ir_version)
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.enable_cpu_mem_arena = 4, False
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return dict(zip(outputs, session.run(None, feed), strict=True))


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(value[0].dtype), None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)
