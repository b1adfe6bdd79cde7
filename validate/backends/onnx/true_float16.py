"""Makes ONNX Runtime's CPU provider round each float16 result, as a device with that type does.

Left alone, it computes a run of float16 nodes in float32, and so hides every overflow inside the run.
"""

import copy

import onnx
from onnx import TensorProto, helper

from zoo.validate.backends.onnx.structure import bodies_of, declared_types

# Their results are rounded already, or may be no tensors.
_COMPUTE_NOTHING = ("Constant", "Shape", "Identity", "If", "Loop", "Scan", "ZipMap")
_CONTAINERS = ("Sequence", "Optional")


def has_float16(model: onnx.ModelProto) -> bool:
    return TensorProto.FLOAT16 in declared_types(model)


def rounding_each_node(model: onnx.ModelProto) -> onnx.ModelProto:
    """To be run with the optimizer off. Sums inside one node stay in float32, as in most kernels.

    Each result passes through two Identity nodes. The provider has a float16 kernel for those, so it must store the
    value in its declared type. One alone it would widen with its neighbours. Other types pass unchanged, so no type
    needs to be inferred, which ONNX can't do for a runtime's own operators.
    """
    model = copy.deepcopy(model)
    for body in list(bodies_of(model)):
        nodes = [copy.deepcopy(node) for node in body.node]
        del body.node[:], body.value_info[:]  # Converters leave stale types.
        for node in nodes:
            barriers = []
            if node.op_type not in _COMPUTE_NOTHING and not any(word in node.op_type for word in _CONTAINERS):
                for at, name in (pair for pair in enumerate(node.output) if pair[1]):
                    node.output[at], stored = f"{name}.computed", f"{name}.stored"
                    barriers.append(helper.make_node("Identity", [node.output[at]], [stored]))
                    barriers.append(helper.make_node("Identity", [stored], [name]))
            body.node.extend([node, *barriers])
    return model
