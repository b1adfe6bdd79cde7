"""Small ONNX graphs, written as text."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper, parser

HEAD = '<ir_version: 10, opset_import: ["": {}, "com.microsoft": 1, "ai.onnx.ml": 3, "local": 1]>'


def noise(*shape, seed=0, kind=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(kind)


def written(text, path="a.onnx", opset=18, **weights):
    """Each node is named after its first result."""
    model = parser.parse_model(HEAD.format(opset) + text)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(held), name) for name, held in weights.items())
    for node in every_node(model.graph):
        node.name = f"make_{node.output[0]}"
    onnx.save(model, path)
    return path


def every_node(graph):
    for node in graph.node:
        yield node
        yield from (inner for item in node.attribute for inner in every_node(item.g))


def of_one_node(kind, operands, results=1, opset=21, domain="", constants=(), **settings):
    """The graph, and its feed. `constants` are the places of the operands that are initializers."""
    names = ["" if held is None else f"x{at}" for at, held in enumerate(operands)]
    outputs = [f"y{at}" for at in range(results)] if isinstance(results, int) else results
    arrays = {name: np.asarray(held) for name, held in zip(names, operands, strict=True) if name}
    stored = [numpy_helper.from_array(arrays.pop(names[at]), names[at]) for at in constants if names[at]]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(held.dtype), held.shape)
        for name, held in arrays.items()
    ]
    node = helper.make_node(
        kind,
        names,
        outputs,
        domain=domain,
        **{key.removesuffix("_attribute"): value for key, value in settings.items()},
    )
    graph = helper.make_graph([node], kind, inputs, [onnx.ValueInfoProto(name=one) for one in outputs if one], stored)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), arrays


def in_onnx_runtime(model, feed):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"]).run(None, feed)


def with_a_fault(source, dest, place, factor=1.02):
    """The result of the node at this place, or of this name, is too large. Returns that node's name."""
    model = onnx.load(source)
    bodies = [model.graph, *(item.g for node in every_node(model.graph) for item in node.attribute)]
    places = [
        (body, at) for body in bodies for at, node in enumerate(body.node) if place in (node.name, node.output[0])
    ]
    body, at = places[0]
    result, body.node[at].output[0] = body.node[at].output[0], "before the fault"
    size = helper.make_node("Constant", [], ["factor"], value=numpy_helper.from_array(np.float32(factor)))
    body.node.insert(at + 1, helper.make_node("Mul", ["before the fault", "factor"], [result], "planted"))
    body.node.insert(at + 1, size)
    onnx.save(model, dest)
    return dest
