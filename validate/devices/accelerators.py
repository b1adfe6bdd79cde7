"""The table of accelerators, and the choice of a device. Each is driven through torch's module of its name."""

import platform
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch

import zoo
from zoo.errors import GpuUnavailable, Unavailable, brief, of_the_machine, warn
from zoo.flags import one_device
from zoo.validate.devices import cuda

CPU = torch.device("cpu")
T = TypeVar("T")


class Accelerator(Protocol):
    ONNX_PROVIDER: str

    def why_unavailable(self) -> str | None: ...

    def start(self, device: torch.device) -> None:
        """Raises RuntimeError if a card that is listed can't be used."""

    def has_tf32(self, device: torch.device) -> bool: ...

    def check_flags(self, stuck: list[str], tf32: bool) -> None:
        """Raises Unavailable if something outside torch overrides its flags."""

    def versions(self) -> dict[str, Any]: ...


ACCELERATORS: dict[str, Accelerator] = {"cuda": cuda}


def is_gpu(device: torch.device) -> bool:
    return device.type != CPU.type


def api_of(device: torch.device) -> Any:
    return torch.get_device_module(device.type)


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
    kind = next(kind for kind, row in ACCELERATORS.items() if not row.why_unavailable())
    index, count = int(name.partition(":")[2] or 0), api_of(torch.device(kind)).device_count()
    if index >= count:
        raise Unavailable(
            f"there is no {kind}:{index}: this machine has {count} GPU{'s' * (count > 1)}, from {kind}:0."
        )
    device = torch.device(kind, index)
    try:  # That must not look like a fault in the model.
        ACCELERATORS[kind].start(device)
    except RuntimeError as error:
        raise GpuUnavailable(str(of_the_machine(error) or f"{device} can't be used: {brief(error)}")) from error
    return device


def why_no_gpu() -> str | None:
    if not all(reasons := [row.why_unavailable() for row in ACCELERATORS.values()]):
        return None
    if (found := torch.accelerator.current_accelerator()) and found.type not in ACCELERATORS:
        return f"zoo can't use this torch's accelerator, {found.type}"
    return reasons[0]


def gpu_count() -> int:
    return sum(api_of(torch.device(kind)).device_count() for kind in ACCELERATORS)


def check_precision(device: torch.device, precision: str) -> None:
    if precision == "tf32" and not (is_gpu(device) and ACCELERATORS[device.type].has_tf32(device)):
        raise Unavailable("--precision tf32 needs an NVIDIA GPU of the Ampere generation or later.")


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """The caller's random state comes back afterwards."""
    with (
        torch.random.fork_rng([device.index], device_type=device.type) if is_gpu(device) else torch.random.fork_rng([])
    ):
        torch.default_generator.manual_seed(seed)
        if is_gpu(device):
            api_of(device).manual_seed(seed)
        yield


def environment(device: torch.device) -> dict[str, Any]:
    found: dict[str, Any] = {"cpu": _cpu_name(), "threads": torch.get_num_threads()}
    if is_gpu(device):
        found |= {"gpu": api_of(device).get_device_name(device)} | ACCELERATORS[device.type].versions()
    return found | versions()


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "zoo": zoo.__version__, "torch": str(torch.__version__)}
    for package in ("torchvision", "timm", "transformers", "onnxruntime", "onnxruntime-gpu"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def _cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()
