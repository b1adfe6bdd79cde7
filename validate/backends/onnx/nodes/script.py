"""`--repro DIR` for a graph: the nodes that fail, their inputs, and a script that needs only ONNX Runtime."""

import io
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from zoo.checkpoints.io import atomic
from zoo.errors import BadInput
from zoo.validate.backends.onnx.nodes.part import Failure
from zoo.validate.backends.onnx.providers import Provider
from zoo.validate.backends.onnx.structure import bodies_of
from zoo.validate.backends.onnx.true_float16 import has_float16, rounding_each_node
from zoo.validate.backends.onnx.values import floats_as
from zoo.validate.devices import accelerators

SCRIPT, GRAPH, INPUTS, EXPECTED = FILES = "repro.py", "repro.onnx", "inputs.npz", "expected.npy"
FIRST_LINE = "# Runs repro.onnx, and exits 1 if it is further from float64 than rounding explains. It needs no zoo."
_TEXT = """{first_line}
import importlib
import sys
from pathlib import Path

import numpy as np
import onnxruntime

PROVIDER, PLUG_IN, OPTIMIZED, LIMIT = {provider!a}, {package!a}, {is_optimized}, {limit!r}
SEEN_WITH = {seen_with!a}

here, options, providers = Path(__file__).parent, onnxruntime.SessionOptions(), [PROVIDER]
if not OPTIMIZED:
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
if PLUG_IN:
    onnxruntime.register_execution_provider_library(PLUG_IN, importlib.import_module(PLUG_IN).get_library_path())
    options.add_provider_for_devices([one for one in onnxruntime.get_ep_devices() if one.ep_name == PROVIDER][:1], {{}})
    providers = None
elif PROVIDER == "CUDAExecutionProvider":
    onnxruntime.preload_dlls()
    providers = [(PROVIDER, {{"use_tf32": {tf32}}})]
session = onnxruntime.InferenceSession(str(here / {graph!a}), options, providers)
if session.get_providers()[0] != PROVIDER:
    print(f"{{PROVIDER}} did not start")
    sys.exit(3)
found = session.run(None, dict(np.load(here / {inputs!a})))[0].astype(np.float64)
wanted = np.load(here / {expected!a}).astype(np.float64)
if found.shape != wanted.shape:
    print(f"the result's shape is {{found.shape}}, and not {{wanted.shape}}")
    sys.exit(1)
with np.errstate(all="ignore"):
    difference = np.where(found == wanted, 0, np.abs(found - wanted))
    sizes = np.abs(np.nan_to_num(wanted, posinf=0, neginf=0))
    error = np.max([np.linalg.norm(difference) / np.linalg.norm(sizes), difference.max() / sizes.max()])
print(f"the result is off by {{error:.1e}}, and the limit is {{LIMIT:.1e}}")
sys.exit(int(not error <= LIMIT))
"""


def write(folder: Path, failure: Failure, provider: Provider) -> list[Path]:
    part, model = failure.part, failure.part.model([failure.result])
    if not all(isinstance(held, np.ndarray) for held in (failure.expected, *part.given.values())):
        raise BadInput("the nodes that fail take or give a sequence")
    found = part.run([failure.result], provider)[failure.result]
    kind = onnx.helper.np_dtype_to_tensor_dtype(found.dtype)
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info(str(failure.result.name), kind, found.shape))
    is_emulated = provider.is_cpu and has_float16(model) and len(part.nodes) > 1
    _inline_weights(model, failure)
    settings = {"provider": provider.name, "package": provider.package, "limit": float(failure.limit)}
    settings |= {"is_optimized": part.is_optimized and not is_emulated, "tf32": int(provider.precision == "tf32")}
    names = {"graph": GRAPH, "inputs": INPUTS, "expected": EXPECTED, "first_line": FIRST_LINE}
    contents = {
        GRAPH: (rounding_each_node(model) if is_emulated else model).SerializeToString(),
        INPUTS: _npz(part.feed),
        EXPECTED: _npy(floats_as(np.float64, failure.expected)),
        SCRIPT: _TEXT.format(seen_with=accelerators.versions(), **settings, **names).encode(),
    }
    folder.mkdir(parents=True, exist_ok=True)
    with atomic.staging(folder / SCRIPT) as staged:
        for name, data in contents.items():
            (staged / name).write_bytes(data)
        for name in contents:
            atomic.publish(staged / name, folder / name)
    return [folder / name for name in FILES]


def _inline_weights(model: onnx.ModelProto, failure: Failure) -> None:
    arrays = {value.name: held for value, held in failure.part.graph.constants.items()}
    for stored in (stored for body in bodies_of(model) for stored in body.initializer if stored.external_data):
        stored.CopyFrom(numpy_helper.from_array(arrays[stored.name], stored.name))


def _npy(array: np.ndarray) -> bytes:
    np.save(data := io.BytesIO(), array, allow_pickle=False)
    return data.getvalue()


def _npz(arrays: dict[str, Any]) -> bytes:
    """`np.savez` takes names as keywords, and an input may be called `file`."""
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, array in arrays.items():
            archive.writestr(f"{name}.npy", _npy(array))
    return data.getvalue()
