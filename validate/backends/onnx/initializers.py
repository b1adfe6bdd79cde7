"""The tensors that a graph's nodes use, and which of them are whose biases."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from onnx import numpy_helper

from zoo.checkpoints.arrays import from_array
from zoo.checkpoints.encodings.onnx_graph import original_name
from zoo.checkpoints.reading import open_source
from zoo.errors import BadInput
from zoo.models.onnx.graph import read_outline
from zoo.validate.backends.onnx.structure import HALVES, nodes_of, used_names
from zoo.validate.core.findings import Gap
from zoo.validate.core.stored import Weight, declares_compensation, decoded, made_from

_MATRIX_AND_BIAS = {"Conv": (1, 2), "ConvTranspose": (1, 2), "Gemm": (1, 2), "QLinearConv": (3, 8), "QGemm": (3, 6)}
_MATRIX_AND_BIAS |= {f"{kind}Normalization": (1, 2) for kind in ("Layer", "Instance", "Batch", "Group")}
_PASS_ON = ("DequantizeLinear", "QuantizeLinear", "Cast", "Identity", "Transpose")
_KIND = "tensors of the graph"


class Initializers(NamedTuple):
    weights: tuple[Weight, ...]
    gap: Gap
    declares_compensation: bool = False
    made_from: Mapping[str, Any] = {}


def weights_of(path: Path, counterparts: Callable[[Iterable[str]], dict[str, str]]) -> Initializers:
    model = read_outline(path)
    read, biases, numbers = list(used_names(model)), list(_biases(model)), list(_narrow_numbers(model))
    try:
        with open_source(path) as file:
            names = {name: name if name in file else original_name(name) for name in read}
            used, paired = set(names.values()), counterparts(file)
            owners = {names[bias]: names[matrix] for bias, matrix in biases}
            held = [
                replace(decoded(name, file[name], paired.get(name)), bias_of=owners.get(name), may_be_constant=True)
                for name in file
                if name in used or name.rpartition("/")[2] in used  # A branch's own may have its place before its name.
            ]
            taken = {weight.name for weight in held}
            unused = Gap.of(_KIND, [name for name in file if name not in taken], "no node uses them", applies=False)
            held += [weight for weight in numbers if weight.name not in taken]
            return Initializers(tuple(held), unused, declares_compensation(file), made_from(file))
    except BadInput as error:
        return Initializers((), Gap.whole(_KIND, str(error).replace(str(path), path.name)))


def _biases(model: onnx.ModelProto) -> Iterator[tuple[str, str]]:
    nodes = nodes_of(model)
    makers = {name: node for node in nodes for name in node.output if node.op_type != "Constant"}

    def source(name: str) -> str:
        return source(makers[name].input[0]) if name in makers and makers[name].op_type in _PASS_ON else name

    products: dict[str, str] = {}  # the matrix that each value is a product of
    for node in nodes:
        inputs = list(map(source, node.input))
        matrix, bias = _MATRIX_AND_BIAS.get(node.op_type, (0, len(inputs)))
        if any(inputs[bias : bias + 1]):
            yield inputs[bias], inputs[matrix]
        elif node.op_type in ("MatMul", "QLinearMatMul"):
            products[node.output[0]] = inputs[1 if node.op_type == "MatMul" else 3]
        elif node.op_type in ("Add", "QLinearAdd"):
            pair = inputs if node.op_type == "Add" else inputs[0:4:3]
            for product, added in (pair, pair[::-1]):
                if product in products and added not in makers:
                    products[node.output[0]] = products[product]
                    yield added, products[product]


def _narrow_numbers(model: onnx.ModelProto) -> Iterator[Weight]:
    """The numbers in the model's code are rounded too."""
    for node in (node for node in nodes_of(model) if node.op_type == "Constant"):
        if (held := node.attribute[0].t).data_type in HALVES and not held.dims:
            yield replace(decoded(node.output[0], from_array(numpy_helper.to_array(held))), may_be_constant=True)
