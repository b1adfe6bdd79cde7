"""What is particular to NVIDIA's cards."""

import os
import subprocess
import warnings
from contextlib import suppress
from typing import Any

import torch

from zoo.errors import Unavailable

ONNX_PROVIDER = "CUDAExecutionProvider"


def why_unavailable() -> str | None:
    if not torch.backends.cuda.is_built():
        return "this torch was built without CUDA"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return None
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every one"
    return f"CUDA can't start ({str(caught[0].message)[:200]})" if caught else "CUDA finds no NVIDIA driver or card"


def start(device: torch.device) -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it once, before its first use.
    torch.zeros(1, device=device).add(1).item()  # Zeros alone need no kernel.
    torch.backends.cudnn.version()


def has_tf32(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


def check_flags(stuck: list[str], tf32: bool) -> None:
    if stuck:
        raise Unavailable(f"torch did not take {', '.join(stuck)}. Unset TORCH_ALLOW_TF32_CUBLAS_OVERRIDE.")
    if tf32 and os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        raise Unavailable("NVIDIA_TF32_OVERRIDE=0 switches TF32 off in the driver: unset it.")


def versions() -> dict[str, Any]:
    return {"driver": _driver_version(), "cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}


def _driver_version() -> str:
    with suppress(OSError, subprocess.SubprocessError, IndexError):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout.split()[0]
    return "unknown"
