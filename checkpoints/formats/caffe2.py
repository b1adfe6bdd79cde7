"""Caffe2's `init_net.pb`: a NetDef whose operators fill blobs with given values."""

import math
from functools import cache
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from zoo.checkpoints import limits
from zoo.checkpoints.arrays import computed
from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.dtypes import DTYPES
from zoo.checkpoints.io.regions import CUT_SHORT, FileRegion
from zoo.checkpoints.tensor import Quantization, Tensor, check_shape
from zoo.errors import BadInput

# The part of Caffe2's schema that weights need: field name, number, type, and whether it repeats.
_SCHEMA = {
    "Argument": [
        ("name", 1, "bytes", False),
        ("f", 2, "float", False),
        ("i", 3, "int64", False),
        ("s", 4, "bytes", False),
        ("floats", 5, "float", True),
        ("ints", 6, "int64", True),
        ("strings", 7, "bytes", True),
    ],
    "Operator": [
        ("input", 1, "bytes", True),
        ("output", 2, "bytes", True),
        ("type", 4, "bytes", False),
        ("arg", 5, "Argument", True),
    ],
    "Net": [("op", 2, "Operator", True)],
}
_GIVEN = {
    "GivenTensorFill": "float32",
    "GivenTensorDoubleFill": "float64",
    "GivenTensorIntFill": "int32",
    "GivenTensorInt64Fill": "int64",
    "GivenTensorInt16Fill": "int16",
    "GivenTensorBoolFill": "bool",
    "GivenTensorByteStringToUInt8Fill": "uint8",
    "Int8GivenTensorFill": "uint8",
    "Int8GivenIntTensorFill": "int32",
}
_DATA_TYPES = {1: "float32", 2: "int32", 5: "bool", 6: "uint8", 7: "int8", 8: "uint16", 9: "int16", 10: "int64"}
_DATA_TYPES |= {12: "float16", 13: "float64"}
_RANDOM_FILLS = ("Xavier", "MSRA", "Gaussian", "Uniform")


def read(region: FileRegion, key: str | None) -> Checkpoint:
    operators = read_operators(region)
    kinds = [operator.type.decode() for operator in operators]
    if random := [kind for kind in dict.fromkeys(kinds) if kind.startswith(_RANDOM_FILLS)]:
        raise BadInput(
            f"it is a Caffe2 initializer net: it draws random values ({listing(random)}) and holds no trained "
            "weights. Use the init_net.pb that was exported after training."
        )
    if not any(kind in _GIVEN for kind in kinds):
        raise BadInput(
            f"it is a Caffe2 graph ({listing(list(dict.fromkeys(kinds))) or 'empty'}) with no weights, such as a "
            "predict net. They are in the init_net.pb beside it."
        )
    tensors, skipped = {}, []
    for kind, operator in zip(kinds, operators, strict=True):
        name = operator.output[0].decode() if operator.output else kind
        if name in tensors:
            raise BadInput(f"the blob {name!r} is written twice, the second time by {kind}")
        if kind in _GIVEN or (kind == "ConstantFill" and not operator.input):
            tensors[name] = _filled(name, kind, arguments(operator))
        else:
            skipped.append(f"{name} ({kind})")
    checkpoint = Checkpoint(tensors)
    checkpoint.skip(skipped)
    return checkpoint


def read_operators(region: FileRegion) -> Any:
    if region.size >= 2**31:
        raise BadInput("it is larger than the 2 GB that a Caffe2 net can be")
    try:
        operators = _net_class().FromString(region.read(0, region.size)).op
    except DecodeError:
        raise BadInput(f"it starts like a Caffe2 net and does not parse as one: {CUT_SHORT}") from None
    limits.check_count(len(operators))
    return operators


def arguments(operator: Any) -> dict[str, Any]:
    return {argument.name.decode(): argument for argument in operator.arg}


def _filled(name: str, kind: str, given: dict[str, Any]) -> Tensor:
    shape = tuple(given["shape"].ints) if "shape" in given else ()
    check_shape(shape)
    dtype = _GIVEN.get(kind, "float32")
    if "dtype" in given and kind in ("GivenTensorFill", "ConstantFill"):
        if given["dtype"].i not in _DATA_TYPES:
            raise BadInput(f"the blob {name!r} has the unsupported type {given['dtype'].i}")
        dtype = _DATA_TYPES[given["dtype"].i]
    if kind == "ConstantFill":
        value = (given["value"].f or given["value"].i) if "value" in given else 0
        return computed(dtype, shape, lambda: np.full(shape, value).astype(dtype))
    values = given["values"]
    numbers, raw = values.floats or values.ints, values.s or b"".join(values.strings)
    if (len(numbers) or len(raw) / DTYPES[dtype].size) != math.prod(shape):
        raise BadInput(f"the values of the blob {name!r} do not fill its shape {shape}: the file is damaged")
    tensor = Tensor.of_bytes(dtype, shape, raw) if raw else computed(dtype, shape, lambda: np.array(numbers))
    if kind.startswith("Int8"):
        scale = given["Y_scale"].f if "Y_scale" in given else 1.0
        return tensor.quantized(
            Quantization.per_tensor(scale, given["Y_zero_point"].i if "Y_zero_point" in given else 0)
        )
    return tensor


@cache
def _net_class() -> Any:
    field = descriptor_pb2.FieldDescriptorProto
    schema = descriptor_pb2.FileDescriptorProto(name="net.proto", syntax="proto2")
    for message_name, fields in _SCHEMA.items():
        message = schema.message_type.add(name=message_name)
        for name, number, kind, repeats in fields:
            typed = {"type_name": f".{kind}"} if kind in _SCHEMA else {"type": getattr(field, f"TYPE_{kind.upper()}")}
            label = field.LABEL_REPEATED if repeats else field.LABEL_OPTIONAL
            message.field.add(name=name, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Net"))
