"""Which kernels a piece of work spends its time in, and how much memory it holds."""

import json
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from zoo.validate.core.runtime import Profile, Runtime, Setup
from zoo.validate.devices.accelerators import api_of, is_gpu


def profile_of(runtime: Runtime, setup: Setup) -> Profile:
    if own := runtime.profile(setup):
        return own
    with runtime.repeating(setup) as work:
        return profile_torch(work, runtime.device)


def profile_torch(work: Callable[[], object], device: torch.device) -> Profile:
    kinds = [getattr(torch.profiler.ProfilerActivity, kind.upper()) for kind in {"cpu", device.type}]
    work()
    with torch.profiler.profile(activities=kinds) as trace:
        work()
    seconds = seconds_by_kernel(trace.key_averages(), device)
    with tempfile.TemporaryDirectory(prefix="zoo-") as folder:
        trace.export_chrome_trace(f"{folder}/trace.json")
        return Profile(seconds, json.loads(Path(folder, "trace.json").read_bytes())["traceEvents"])


def seconds_by_kernel(rows: Iterable[Any], device: torch.device) -> dict[str, float]:
    """On a GPU, operators and annotations repeat their kernels' time. They get none, but can still be found by name."""
    seconds: dict[str, float] = defaultdict(float)
    for row in rows:
        is_kernel = row.device_type != torch.autograd.DeviceType.CPU and not row.is_user_annotation
        on_gpu = row.self_device_time_total if is_kernel else 0
        seconds[row.key] += (on_gpu if is_gpu(device) else row.self_cpu_time_total) / 1e6
    return dict(seconds)


def resident_bytes(processes: list[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


@dataclass
class Peak:
    resident: int = 0
    gpu: int | None = None  # as torch's allocator counts it


@contextmanager
def peak_memory(device: torch.device, with_children: bool = False) -> Iterator[Callable[[], Peak]]:
    """Yields a function that gives the peak since the block began."""
    own = psutil.Process()
    processes = [own, *own.children(recursive=True)] if with_children else [own]
    highest, done = resident_bytes(processes), threading.Event()

    def sample() -> None:
        nonlocal highest
        while not done.wait(0.002):
            highest = max(highest, resident_bytes(processes))

    if is_gpu(device):
        api_of(device).reset_peak_memory_stats(device)
    thread = threading.Thread(target=sample, daemon=True)
    thread.start()
    try:
        yield lambda: Peak(highest, api_of(device).max_memory_allocated(device) if is_gpu(device) else None)
    finally:
        done.set()
        thread.join()
