"""Where each tensor claims to be. The claim is on its storage, which views, `.data` and autograd all share."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch._C import DisableTorchFunction, TensorBase
from torch.utils._python_dispatch import _disable_current_modes

from stand_in.card import Card, driver_error

# Any other place is a card's index.
HOST = -1
# torch's C++ makes tensors "on the device of" another, which it sees as the CPU. They go wherever they are first used.
UNDECIDED = -2


def tensors_in(value) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """None for fake, sparse and other tensors that have no memory of their own."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    with DisableTorchFunction():
        return TensorBase.untyped_storage(tensor) if torch._C._has_storage(tensor) else None


class _Claim:
    def __init__(self, card: Card, place: int, size: int):
        self.card, self.place, self.size = card, place, size

    def __del__(self):
        self.card.held -= self.size


class Placement:
    def __init__(self, card: Card):
        self.card, self.generator, self._is_drawing = card, torch.Generator(), False
        self.seed(0)

    def seed(self, seed: int) -> None:
        self.generator.manual_seed((seed + 0xCA2D) % 2**64)  # The same seed gives other numbers than the CPU's.

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """Random numbers come from the card's generator, and the CPU's stays where it is."""
        if self._is_drawing:
            yield
            return
        host, self._is_drawing = torch.default_generator.clone_state(), True
        torch.default_generator.set_state(self.generator.get_state())
        try:
            yield
        finally:
            self.generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(host.get_state())
            self._is_drawing = False

    def of(self, tensor: torch.Tensor) -> int:
        claim = getattr(storage_of(tensor), "stand_in_claim", None)
        return claim.place if claim and claim.card is self.card else HOST

    def on_card(self, tensor: torch.Tensor) -> bool:
        return self.of(tensor) >= 0

    def first_card(self, value) -> int:
        return next((place for place in map(self.of, tensors_in(value)) if place >= 0), HOST)

    def named(self, device) -> int:
        if isinstance(device, int):
            kind, index = "cuda", device
        else:
            with DisableTorchFunction():
                device = torch.device(device)
            kind, index = device.type, device.index
        if kind != "cuda":
            return HOST
        if index is not None and index >= self.card.count:
            raise driver_error("invalid device ordinal")
        return self.card.current if index is None else index

    def assign(self, tensor: torch.Tensor, place: int) -> torch.Tensor:
        storage = storage_of(tensor)
        if storage is not None and self.of(tensor) != place:
            size = storage.nbytes() if place >= 0 else 0
            if place >= 0:
                self.card.allocate(place, size)
            storage.stand_in_claim = _Claim(self.card, place, size)
        return tensor

    def copied(self, tensor: torch.Tensor, place: int) -> torch.Tensor:
        with DisableTorchFunction():
            return _Transfer.apply(tensor, self, place)


class _Transfer(torch.autograd.Function):
    """A copy whose gradient goes back to where the original is."""

    @staticmethod
    def forward(context, tensor, placement, place):
        context.placement, context.origin = placement, max(placement.of(tensor), HOST)
        with _disable_current_modes():
            return placement.assign(tensor.clone(), place)

    @staticmethod
    def backward(context, gradient):
        return context.placement.copied(gradient, context.origin), None, None
