"""torch's global flags, which decide a run's arithmetic and its kernels."""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from zoo.validate.devices.accelerators import ACCELERATORS, api_of, is_gpu

CUDNN = "the algorithm that cuDNN or fused attention chose"
FUSED_ENCODER = "nn.TransformerEncoderLayer's fused kernel, whose GELU is the tanh form on CUDA,"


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
        if is_gpu(device):
            undo.enter_context(api_of(device).device(device))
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
        if is_gpu(device):
            ACCELERATORS[device.type].check_flags(
                [name for name, (got, wanted) in flags.items() if got != wanted], tf32
            )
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
