"""Chooses the device, sets the flags that decide its arithmetic, and describes the machine."""

import os
import platform
import re
import subprocess
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import zoo
from zoo.errors import GpuUnavailable, Unavailable, brief, of_the_machine, warn
from zoo.flags import one_device
from zoo.validate.runtimes.capture import graph_of

CPU = torch.device("cpu")
_CUBLAS_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
T = TypeVar("T")

CUDNN = "the algorithm that cuDNN or fused attention chose"
FUSED_ENCODER = "nn.TransformerEncoderLayer's fused kernel, whose GELU is the tanh form on CUDA,"


def first_that_works(name: str, work: Callable[[str], T]) -> tuple[T, str | None]:
    """Calls `work` with a device's name. Only `auto` may take the CPU in a GPU's place, and then this says why."""
    if name != "auto":
        return work(name), None
    if not (why := why_no_gpu()):
        try:
            resolve("gpu")
            return work(name), None
        except GpuUnavailable as error:
            why = error.cause
    return work("cpu"), why


def wherever_it_works(name: str, work: Callable[[str], T]) -> T:
    """For work whose result has no place to say that a GPU was passed over."""
    result, why = first_that_works(name, work)
    if why and not why_no_gpu():
        warn(f"--device auto chose the CPU: {why}")
    return result


def resolve(name: str) -> torch.device:
    name = one_device(name)
    if name == "cpu" or (name == "auto" and why_no_gpu()):
        return CPU
    if reason := why_no_gpu():
        raise Unavailable(f"--device {name} needs a GPU, and {reason}. Use --device cpu to run on the CPU.")
    index, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count:
        raise Unavailable(f"there is no cuda:{index}: this machine has {count} GPU{'s' * (count > 1)}, from cuda:0.")
    os.environ.setdefault(_CUBLAS_WORKSPACE, ":4096:8")  # cuBLAS reads it once, before its first use.
    device = torch.device("cuda", index)
    try:  # A card that is listed may still be unusable, and that must not look like a fault in the model.
        torch.zeros(1, device=device).add(1).item()  # Zeros alone need no kernel.
        torch.backends.cudnn.version()
    except RuntimeError as error:
        raise GpuUnavailable(str(of_the_machine(error) or f"{device} can't be used: {brief(error)}")) from error
    return device


def why_no_gpu() -> str | None:
    if not torch.backends.cuda.is_built():
        return "this torch was built without CUDA"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return None
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every one"
    return f"CUDA can't start ({str(caught[0].message)[:200]})" if caught else "CUDA finds no NVIDIA driver or card"


def check_precision(device: torch.device, precision: str) -> None:
    if precision == "tf32" and (device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0)):
        raise Unavailable("--precision tf32 needs an NVIDIA GPU of the Ampere generation or later.")


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@contextmanager
def arithmetic(
    device: torch.device, precision: str, algorithms: str, lenient: bool = True
) -> Iterator[dict[str, bool]]:
    """Set torch's global flags, yield them as read back, and restore them.

    When `lenient`, a kernel that has no deterministic form warns. Otherwise it raises.
    """
    backends: Any = torch.backends
    tf32, reproducible = precision == "tf32", algorithms == "reproducible"
    with ExitStack() as undo:
        for owner in (backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn):
            if owner.fp32_precision not in ("none", "ieee"):
                _set(undo, owner, "fp32_precision", "ieee")
        if device.type == "cuda":
            undo.enter_context(torch.cuda.device(device))
        _set_tf32(undo, tf32)
        _set(undo, backends.cudnn, "benchmark", not reproducible)
        _set(undo, backends.cudnn, "deterministic", reproducible)
        _set(undo, torch.utils.deterministic, "fill_uninitialized_memory", False)
        was_on, only_warned = (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        # The public setter would import Inductor, which takes seconds.
        undo.callback(torch._C._set_deterministic_algorithms, was_on, warn_only=only_warned)
        torch._C._set_deterministic_algorithms(reproducible, warn_only=lenient)
        if hasattr(inductor := sys.modules.get("torch._inductor.config"), "deterministic"):
            _set(undo, inductor, "deterministic", reproducible)
        if reproducible:  # cuDNN's attention has no deterministic backward pass, and the other kernels do.
            undo.callback(backends.cuda.enable_cudnn_sdp, backends.cuda.cudnn_sdp_enabled())
            backends.cuda.enable_cudnn_sdp(False)
        flags = {
            "matmul.allow_tf32": (backends.cuda.matmul.allow_tf32, tf32),
            "cudnn.allow_tf32": (backends.cudnn.allow_tf32, tf32),
            "cudnn.benchmark": (backends.cudnn.benchmark, not reproducible),
            "cudnn.deterministic": (backends.cudnn.deterministic, reproducible),
            "deterministic_algorithms": (torch.are_deterministic_algorithms_enabled(), reproducible),
        }
        if device.type == "cuda":
            if stuck := [name for name, (found, wanted) in flags.items() if found != wanted]:
                raise Unavailable(f"torch did not take {', '.join(stuck)}. Unset TORCH_ALLOW_TF32_CUBLAS_OVERRIDE.")
            if tf32 and os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
                raise Unavailable("NVIDIA_TF32_OVERRIDE=0 switches TF32 off in the driver: unset it.")
        yield {name: found for name, (found, _) in flags.items()}


@contextmanager
def without(kernels: Collection[str]) -> Iterator[None]:
    with ExitStack() as undo:
        if CUDNN in kernels:
            _set(undo, torch.backends.cudnn, "enabled", False)
            undo.enter_context(sdpa_kernel(SDPBackend.MATH))
        if FUSED_ENCODER in kernels:
            undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
        yield


def backward(loss: torch.Tensor) -> None:
    """Where torch only warns, attention keeps its faster algorithm. So it is not lenient during those nodes."""
    if torch.are_deterministic_algorithms_enabled() and torch.is_deterministic_algorithms_warn_only_enabled():
        for node in (node for node in graph_of(loss) if "Attention" in node.name()):
            node.register_prehook(lambda *_: torch._C._set_deterministic_algorithms(True, warn_only=False))
            node.register_hook(lambda *_: torch._C._set_deterministic_algorithms(True, warn_only=True))
    loss.backward()


def environment(device: torch.device) -> dict[str, Any]:
    found: dict[str, Any] = {"cpu": _cpu_name(), "threads": torch.get_num_threads()}
    if device.type == "cuda":
        found |= {"gpu": torch.cuda.get_device_name(device), "driver": _driver_version()}
        found |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
    found |= {"python": platform.python_version(), "zoo": zoo.__version__, "torch": str(torch.__version__)}
    for package in ("torchvision", "timm", "transformers", "onnxruntime", "onnxruntime-gpu"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def _set(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    undo.callback(_write, owner, name, getattr(owner, name))
    _write(owner, name, value)


def _write(owner: Any, name: str, value: Any) -> None:
    with torch.backends.__allow_nonbracketed_mutation():  # torch's test helpers forbid it, for fear that it stays.
        setattr(owner, name, value)


def _set_tf32(undo: ExitStack, allowed: bool) -> None:
    """Export needs the older flags. They write through to the newer ones, so those are restored last."""
    backends: Any = torch.backends
    newer = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul)
    for owner in newer:
        undo.callback(_write, owner, "fp32_precision", owner.fp32_precision)
    older: list[tuple[Callable[[], Any], Callable[[Any], None], Any]] = [
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"),
        (lambda: backends.cudnn.allow_tf32, partial(_write, backends.cudnn, "allow_tf32"), True),
    ]
    for read, write, default in older:
        try:
            undo.callback(write, read())
        except RuntimeError:  # The caller used the newer flags, and torch then refuses to read the older.
            undo.callback(write, default)
    torch.set_float32_matmul_precision("highest")
    for owner in (backends.cuda.matmul, backends.cudnn):
        _write(owner, "allow_tf32", allowed)
    if not allowed:
        for owner in newer[:3]:
            if owner.fp32_precision == "tf32":  # inherited from torch.backends.fp32_precision
                _write(owner, "fp32_precision", "ieee")


def _cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()


def _driver_version() -> str:
    with suppress(OSError, subprocess.SubprocessError, IndexError):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout.split()[0]
    return "unknown"
