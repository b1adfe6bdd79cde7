"""One random edit to a node of torch's own ONNX export. ONNX Runtime says whether the graph changed."""

import copy
import random
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper

from mutated import networks
from mutated.judging import verdict

MODELS = (
    "bert",
    "llama",
    "mobilenetv2",
    "roberta",
    "distilbert",
    "qwen2",
    "convnext",
    "deit",
    "shufflenet",
    "densenet",
)
DEVELOPED_ON = networks.DEVELOPED_ON
ALIKE = [
    ("Add", "Sub", "Mul", "Div", "Max"),
    ("Relu", "Elu", "Tanh", "Sigmoid", "Softplus", "HardSwish", "Erf", "Gelu"),
    ("Sin", "Cos", "Neg", "Sqrt", "Reciprocal"),
    ("ReduceMean", "ReduceSum", "ReduceMax"),
    ("Softmax", "LogSoftmax"),
    ("MaxPool", "AveragePool"),
    ("And", "Or"),
    ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"),
]
FEW = 8  # A constant with more values is a weight, and not a part of its node.


class Logits(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, inputs):
        if self.names == ["x"]:
            return self.model(*inputs)
        settings = {"use_cache": False} if hasattr(self.model, "generate") else {}
        return self.model(**dict(zip(self.names, inputs, strict=True)), **settings).logits


@cache
def original(name):
    network = networks.network(name)
    batch, free = network.batches[2], torch.export.Dim.DYNAMIC
    shapes = [next(iter(one.values())).shape for one in network.batches]
    axes = {axis: free for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1}
    graph = torch.onnx.export(
        Logits(network.model, list(batch)).eval(),
        (list(batch.values()),),
        input_names=list(batch),
        output_names=["logits"],
        dynamic_shapes=([axes] * len(batch),),
        verbose=False,
    ).model_proto
    del graph.graph.value_info[:]
    return graph, answers(graph, network.batches)


def answers(graph, batches):
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level, settings.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(graph.SerializeToString(), settings)

    def run(batch):
        (output,) = session.run(None, {name: held.numpy() for name, held in batch.items()})
        return networks.without_padding(torch.from_numpy(output), batch)

    return [networks.attempt(run, batch) for batch in batches]


def another(value, chance):
    if isinstance(value, float | np.floating):
        return value * chance.choice([0.5, 1.1, 2, 10]) or 0.1
    return not value if isinstance(value, np.bool_) else value + chance.choice([-1, 1])


def mutate(graph, at, chance):
    node, constants = graph.node[at], {held.name: held for held in graph.initializer}
    way = chance.choice(["operator", "attribute", "constant", "order", "rewired", "skipped"])
    slot = chance.randrange(len(node.input)) if node.input else None
    if way == "operator" and (alike := [kinds for kinds in ALIKE if node.op_type in kinds]):
        node.op_type = chance.choice([kind for kind in alike[0] if kind != node.op_type])
        return f"is now {node.op_type}"
    if way == "attribute" and node.attribute:
        attribute = chance.choice(node.attribute)
        if isinstance(value := helper.get_attribute_value(attribute), list):
            value[index] = another(value[index := chance.randrange(len(value))], chance)
        elif isinstance(value, int | float):
            value = another(value, chance)
        else:
            return None
        attribute.CopyFrom(helper.make_attribute(attribute.name, value))
        return f"has {attribute.name} = {value}"
    if slot is None:
        return None
    if way == "constant" and node.input[slot] in constants:
        values = numpy_helper.to_array(constants[node.input[slot]]).copy()
        if 0 < values.size <= FEW:
            values.flat[index] = another(values.flat[index := chance.randrange(values.size)], chance)
            graph.initializer.append(numpy_helper.from_array(values, "edited"))
            node.input[slot] = "edited"
            return f"has {values} as input {slot}"
    elif way == "order" and slot:
        node.input[0], node.input[slot] = node.input[slot], node.input[0]
        return f"has inputs 0 and {slot} swapped"
    elif way == "rewired" and at:
        node.input[slot] = chance.choice(graph.node[max(at - 8, 0) : at]).output[0]
        return f"has {node.input[slot]} as input {slot}"
    elif way == "skipped":
        node.CopyFrom(helper.make_node("Identity", [node.input[slot]], node.output[:1], node.name))
        return f"passes input {slot} on"
    return None


def rewrite(graph, at, chance):
    node = graph.node[at]
    if node.op_type in ("Add", "Mul"):
        node.input.reverse()
        return "has its inputs swapped"
    if node.op_type == "Relu":
        graph.initializer.append(numpy_helper.from_array(np.float32(0), "zero"))
        node.CopyFrom(helper.make_node("Max", [node.input[0], "zero"], node.output, node.name))
        return "is a Max with zero"
    if node.op_type in ("MatMul", "Conv", "Gemm", "LayerNormalization", "Softmax"):
        name, node.output[0], step = node.output[0], "before", chance.choice(["Neg", "Identity"])
        graph.node.insert(at + 1, helper.make_node(step, ["before"], ["between"]))
        graph.node.insert(at + 2, helper.make_node(step, ["between"], [name]))
        return f"is followed by {step}, twice"
    return None


def runs(model_name, seed, faulty):
    """An edit after which the graph doesn't load, or the first batch raises, is drawn again: anyone would see it."""
    network, (exported, wanted) = networks.network(model_name), original(model_name)
    chance = random.Random(f"{model_name} {seed} {faulty}")
    while True:
        graph = copy.deepcopy(exported)
        node = exported.graph.node[at := chance.randrange(len(graph.graph.node))]
        if edit := (mutate if faulty else rewrite)(graph.graph, at, chance):
            found = networks.attempt(answers, graph, network.batches)
            if not isinstance(found, Exception) and not isinstance(found[0], Exception):
                break
    with torch.no_grad():
        tolerance = networks.tolerance_needed(found[0], networks.output_of(network.model, network.batches[0]))
    seen = {"edit": f"{node.name} ({node.op_type}) {edit}", "changed": networks.differ(found, wanted)}
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(graph, file := Path(scratch, "graph.onnx"))
        return seen | {"tolerance": tolerance} | verdict(network.reference, file, inputs=network.inputs)
