"""The card's state, and the ways in which a test can make it fail."""

import json
from collections import Counter
from dataclasses import dataclass, field, fields

NAME = "zoo stand-in (not a GPU)"
_ADVICE = (
    "\nCUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below might be "
    "incorrect.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
)


def driver_error(text: str) -> Exception:
    import torch

    return torch.AcceleratorError(f"CUDA error: {text}{_ADVICE}")


@dataclass(eq=False)
class Card:
    winograd: bool = False  # cuDNN picks F(4x4, 3x3) for the float32 convolutions that suit it
    busy: bool = False  # another process holds it in exclusive mode: it can be listed, but not used
    cudnn_mismatch: bool = False  # the cuDNN that is loaded is older than the one that torch was built with
    unsupported: bool = False  # older than this torch's kernels, which only memory's copies and fills don't need
    accumulators: int = 1  # in which a long product is summed. With 0 the CPU's library sums it, in short blocks.
    onnx_provider: bool = False  # ONNX Runtime has a CUDA provider
    onnx_lacks: str = ""  # an operator that this provider leaves to the CPU
    memory: int | None = None  # in bytes
    allocations_left: int | None = None  # before memory runs out, to reach any point of a run
    count: int = 1

    failures: dict[str, Exception] = field(init=False, default_factory=dict)  # by operator, such as "addmm"
    operators: Counter[str] = field(init=False, default_factory=Counter)  # how often each has run on the card
    allocations: int = field(init=False, default=0)
    held: int = field(init=False, default=0)
    peak: int = field(init=False, default=0)
    started: bool = field(init=False, default=False)
    current: int = field(init=False, default=0)
    sessions: list = field(init=False, default_factory=list)  # of ONNX Runtime

    def settings(self) -> str:
        return json.dumps({item.name: getattr(self, item.name) for item in fields(self) if item.init})

    def use(self) -> None:
        self.started = True
        if self.busy:
            raise driver_error("CUDA-capable device(s) is/are busy or unavailable")

    def allocate(self, index: int, size: int) -> None:
        import torch

        self.use()
        if self.allocations_left == 0 or (self.memory is not None and self.held + size > self.memory):
            total = self.held if self.memory is None else self.memory
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {size / 2**20:.2f} MiB. GPU {index} has a total capacity of "
                f"{total / 2**20:.2f} MiB of which {max(total - self.held, 0) / 2**20:.2f} MiB is free."
            )
        if self.allocations_left:
            self.allocations_left -= 1
        self.allocations += 1
        self.held += size
        self.peak = max(self.peak, self.held)
