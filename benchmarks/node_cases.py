"""zoo's float64 evaluator on the node cases that come with ONNX. It exits 1 if a result is wrong."""

import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.loader import load_model_tests

from zoo.models.onnx.graph import Graph
from zoo.validate.backends.onnx.reference.evaluator import Evaluator
from zoo.validate.backends.onnx.values import is_float, named_arrays

RIGHT, AT_A_TIE, LACKING, WRONG = "right", "one code apart, at a tie", "not evaluated", "wrong"
DISPUTED = "as in ONNX Runtime, which disagrees with the case"


class NoKernels:
    def run(self, node, given):
        raise NotImplementedError(node.op_type)


def plain(value):
    if isinstance(value, list):
        return list(map(plain, value))
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic | int | float) else value


def outcome(case):
    graph, (inputs, outputs) = Graph(case.model, Path(case.name)), case.data_sets[0]
    evaluator = Evaluator(graph, NoKernels())
    given = evaluator.scope(dict(zip(graph.inputs, map(plain, inputs), strict=True)))
    try:
        found = dict(named_arrays("", evaluator.walk(graph.nodes, graph.outputs, given)))
    except NotImplementedError:
        return LACKING
    if (result := _against(found, plain(list(outputs)), case)) != WRONG:
        return result
    session = onnxruntime.InferenceSession(case.model.SerializeToString(), providers=["CPUExecutionProvider"])
    theirs = session.run(None, {value.name: plain(held) for value, held in zip(graph.inputs, inputs, strict=True)})
    return DISPUTED if _against(found, theirs, case) == RIGHT else WRONG


def _against(found, outputs, case):
    wanted = dict(named_arrays("", outputs))
    if [held.shape for held in found.values()] != [held.shape for held in wanted.values()]:
        return WRONG
    return max(
        (_compared(*pair, case) for pair in zip(found.values(), wanted.values(), strict=True)), key=_rank, default=RIGHT
    )


def _compared(found, wanted, case):
    if is_float(wanted):  # The expected values were computed in their own type.
        rtol, atol = (2**-6, 1e-3) if wanted.itemsize == 2 else (case.rtol, max(case.atol, 1e-6))
        rounded = found.astype(wanted.dtype).astype(np.float64)
        return RIGHT if np.allclose(rounded, wanted.astype(np.float64), rtol, atol, equal_nan=True) else WRONG
    if found.dtype != wanted.dtype:
        return WRONG
    if np.array_equal(*(side.astype(np.complex128) for side in (found, wanted)), equal_nan=True):
        return RIGHT
    is_near = "quantizelinear" in case.name and np.abs(found.astype(int) - wanted.astype(int)).max() == 1
    return AT_A_TIE if is_near else WRONG


def _rank(kind):
    return (RIGHT, AT_A_TIE, WRONG).index(kind)


def outcomes():
    found = {kind: [] for kind in (RIGHT, AT_A_TIE, DISPUTED, LACKING, WRONG)}
    with warnings.catch_warnings(action="ignore"):
        for case in load_model_tests(kind="node"):
            found[outcome(case)].append(case.name)
    return found


if __name__ == "__main__":
    found = outcomes()
    print(f"ONNX {onnx.__version__}, {sum(map(len, found.values()))} cases")
    for kind, names in found.items():
        print(f"{kind}: {len(names)}", *names * (kind != RIGHT))
    sys.exit(int(bool(found[WRONG])))
