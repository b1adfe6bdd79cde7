"""Tells whether memory, or the number of live tensors, keeps growing once training has warmed up."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import median

import psutil
import torch

from zoo.models.paging import return_free_memory
from zoo.plain import human_size
from zoo.validate.devices.accelerators import api_of, is_gpu

_WARM_UP = 0.2  # of the steps
_SAMPLES = 9
_ALLOCATOR_NOISE = 4_000_000


@dataclass
class Trend:
    name: str
    grows: bool
    detail: str


class Watch:
    def __init__(self, steps: int, device: torch.device) -> None:
        first = max(2, round(_WARM_UP * steps))
        self.steps = {first + (steps - first) * at // (_SAMPLES - 1) for at in range(_SAMPLES)}
        self.device = device
        self.samples: dict[str, list[int]] = {}

    def after(self, step: int) -> None:
        if step not in self.steps:
            return
        gc.collect()
        # Tracing leaves tensors of other classes behind, with symbolic sizes and no memory.
        tensors = [held for held in gc.get_objects() if type(held) in (torch.Tensor, torch.nn.Parameter)]
        found = {
            "live tensors": len(tensors),
            "tensor memory": sum(held.numel() * held.element_size() for held in tensors),
        }
        del tensors
        return_free_memory()
        found["memory"] = psutil.Process().memory_info().rss
        if is_gpu(self.device):
            found["GPU memory"] = api_of(self.device).memory_allocated(self.device)
        for name, value in found.items():
            self.samples.setdefault(name, []).append(value)

    def trends(self) -> Iterator[Trend]:
        """A leak rises in each third of the run. A cache that fills once does not."""
        for name, values in self.samples.items():
            third, noise = len(values) // 3, _ALLOCATOR_NOISE if name == "memory" else 0
            early, middle, late = (median(part) for part in (values[:third], values[third:-third], values[-third:]))
            grows = middle > early + noise and late > middle + noise
            shown: Callable[[int], str] = str if name == "live tensors" else human_size
            detail = f"from {shown(values[0])} after the warm-up to {shown(values[-1])}"
            yield Trend(name, grows, detail + (", and still growing: a leak" if grows else ""))
