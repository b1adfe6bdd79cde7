"""Where ONNX Runtime runs a graph: on the CPU, on a GPU, or on any execution provider that is installed."""

import re
from dataclasses import dataclass
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper

from zoo.checkpoints.checkpoint import listing
from zoo.errors import BadInput, GpuUnavailable, Unavailable, blaming, brief
from zoo.validate.backends.onnx.true_float16 import has_float16, rounding_each_node
from zoo.validate.core.subject import Request
from zoo.validate.devices import accelerators
from zoo.validate.devices.accelerators import ACCELERATORS, is_gpu

CPU = "CPUExecutionProvider"
_CUDA = ACCELERATORS["cuda"].ONNX_PROVIDER
# The CUDA provider can't do without cuDNN. These choose its fallback engines, and attention that is not fused.
_PLAIN_KERNELS = {"cudnn_conv_algo_search": "DEFAULT", "sdpa_kernel": 16}
_SHAPE_BYTES = 256


@dataclass(frozen=True)
class Provider:
    name: str = CPU  # in full
    device: torch.device = accelerators.CPU  # a GPU only where --device chose it
    precision: str = "fp32"
    algorithms: str = "reproducible"
    plain_kernels: bool = False
    package: str | None = None  # of a plug-in

    @classmethod
    def of(cls, request: Request) -> "Provider":
        if request.precision not in ("fp32", "tf32"):
            raise BadInput(
                f"an ONNX graph has its own precision: convert it with --dtype, not --precision {request.precision}."
            )
        if request.provider:
            name, package = _installed(request.provider)
            return cls(name, accelerators.CPU, request.precision, request.algorithms, package=package)._started()
        device = accelerators.resolve(request.device)
        name = ACCELERATORS[device.type].ONNX_PROVIDER if is_gpu(device) else CPU
        if name not in onnxruntime.get_available_providers():
            raise GpuUnavailable(
                "this ONNX Runtime has no CUDA provider. Install onnxruntime-gpu, or use --device cpu."
            )
        return cls(name, device, request.precision, request.algorithms)

    @property
    def is_cpu(self) -> bool:
        return self.name == CPU

    @property
    def label(self) -> str:
        return str(self.device) if is_gpu(self.device) else _short(self.name)

    def session(
        self, model: onnx.ModelProto | None, path: Path, options: Any = None, is_optimized: bool = True
    ) -> onnxruntime.InferenceSession:
        """Of the file, or of a `model` that stands in its place and has the same side files."""
        options = options or onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # Many are open, and one runs.
        if model:
            folder = str(path.absolute().parent)
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        if not is_optimized:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        source = model.SerializeToString() if model else str(path)
        with blaming(f"ONNX Runtime can't load {path.name}" + f" on {self.label}" * (not self.is_cpu)):
            session = onnxruntime.InferenceSession(source, options, self._chosen(options), enable_fallback=False)
        if session.get_providers()[0] == self.name:
            return session
        if is_gpu(self.device):
            raise GpuUnavailable(
                "ONNX Runtime's CUDA provider did not start. It needs matching CUDA and cuDNN libraries."
            )
        raise Unavailable(
            f"ONNX Runtime's {self.label} provider did not start: its libraries or its device are missing."
        )

    def in_its_types(
        self, model: onnx.ModelProto, path: Path, is_optimized: bool = True
    ) -> onnxruntime.InferenceSession:
        """As `session`, and in true float16 on the CPU too."""
        if self.is_cpu and has_float16(model):
            return self.session(rounding_each_node(model), path, is_optimized=False)
        return self.session(model, path, is_optimized=is_optimized)

    def left_to_others(self, events: list[dict[str, Any]]) -> list[str]:
        """By a trace: the operators that another provider ran. Arithmetic on shapes is on the CPU by design."""
        ran = [details for event in events if "provider" in (details := event.get("args", {}))]
        least = _SHAPE_BYTES if is_gpu(self.device) else 0

        def is_work(details: dict[str, Any]) -> bool:
            has_floats = any("float" in kind for one in details.get("output_type_shape", ()) for kind in one)
            return int(details.get("output_size", 0)) > (least if has_floats else _SHAPE_BYTES)

        working = [one for one in ran if is_work(one) and not one["op_name"].startswith("Memcpy")]
        left = sorted({one["op_name"] for one in working if one["provider"] != self.name})
        if left and is_gpu(self.device):
            raise GpuUnavailable(f"ONNX Runtime would run {listing(left)} on the CPU, not the GPU. Use --device cpu.")
        if left and all(one["provider"] != self.name for one in working):
            raise Unavailable(f"the {self.label} provider runs none of this graph: {listing(left)} would fall back.")
        return left

    def _chosen(self, options: Any) -> list[Any] | None:
        if self.package:
            devices = [one for one in onnxruntime.get_ep_devices() if one.ep_name == self.name]
            options.add_provider_for_devices(devices[:1], {})
            return None
        if self.name != _CUDA and "tensorrt" not in self.name.lower():
            return [self.name]
        onnxruntime.preload_dlls()
        search = "HEURISTIC" if self.algorithms == "reproducible" else "EXHAUSTIVE"
        settings: dict[str, Any] = {"device_id": self.device.index or 0, "use_tf32": int(self.precision == "tf32")}
        settings |= _PLAIN_KERNELS if self.plain_kernels else {"cudnn_conv_algo_search": search}
        return [*[self.name] * (self.name != _CUDA), (_CUDA, settings)]

    def _started(self) -> "Provider":
        """With a graph of one node, so that a missing driver is not blamed on the user's."""
        x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [4]) for name in "xy")
        body = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "start", [x], [y])
        model = helper.make_model(body, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        try:
            with blaming("it can't run a graph"):
                self.session(model, Path("a graph")).run(None, {"x": np.ones(4, np.float32)})
        except BadInput as error:
            raise Unavailable(
                f"ONNX Runtime's {self.label} provider did not start: {brief(error.__cause__ or error)}"
            ) from error
        return self


def _short(name: str) -> str:
    return re.sub(r"[^a-z0-9]|executionprovider", "", name.lower())


def _installed(asked: str) -> tuple[str, str | None]:
    """Its full name, and the package that brings it if it is a plug-in."""
    found: dict[str, str | None] = dict.fromkeys(onnxruntime.get_available_providers())
    if _short(asked) not in map(_short, _built_in()):
        found |= _plug_ins()
    name = next((name for name in found if _short(name) == _short(asked)), None)
    if name is None:
        raise Unavailable(
            f"no provider {asked!r} is installed. This ONNX Runtime has {', '.join(map(_short, found))}. "
            "Others come with another build of it, or as a plug-in such as onnxruntime-ep-webgpu."
        )
    if found[name] and all(one.ep_name != name for one in onnxruntime.get_ep_devices()):
        raise Unavailable(f"the {_short(name)} provider is installed, and finds no device to run on.")
    return name, found[name]


@cache
def _built_in() -> list[str]:
    """Asked before any plug-in joins the list."""
    return list(onnxruntime.get_available_providers())


@cache
def _plug_ins() -> dict[str, str]:
    """Each is a package that is named after ONNX Runtime, and says where its library is."""
    onnxruntime.set_default_logger_severity(3)
    names = {re.sub(r"\W", "_", one.name or "").lower() for one in metadata.distributions()}
    found: dict[str, str] = {}
    for name in sorted(name for name in names if name.startswith("onnxruntime_")):
        try:
            package = import_module(name)
            library, providers = package.get_library_path(), package.get_ep_names()
        except (ImportError, AttributeError):  # It is a build of the runtime, or a tool.
            continue
        with blaming(f"can't load the plug-in {name}"):
            onnxruntime.register_execution_provider_library(name, library)
        found |= dict.fromkeys(providers, name)
    return found
