"""torch.cuda and cuDNN, as they answer with a card."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch

from stand_in.card import NAME, Card
from stand_in.placement import HOST, Placement

_CUDNN = (9, 99, 0)  # no real release
_OLD_CUDNN = (8, 0, 0)
_UNLIMITED = 2**40


def replacements(placement: Placement) -> dict[str, object]:
    card = placement.card

    def answer(read):
        def query(*args, **kwargs):
            card.started = True
            return read()

        return query

    def set_device(device):
        if device is not None and device != HOST and (place := placement.named(device)) != HOST:
            card.started, card.current = True, place

    @contextmanager
    def on_device(device):
        before = card.current
        set_device(device)
        try:
            yield
        finally:
            card.current = before

    def reset_peak(device=None):
        if device is not None and not card.started:  # torch does not start CUDA for this one.
            raise RuntimeError("Invalid device argument : did you call init?")
        card.peak = card.held

    def total():
        return _UNLIMITED if card.memory is None else card.memory

    def free_and_total(device=None):
        card.use()
        return total() - card.held, total()

    def nothing(*args, **kwargs):
        return None

    return {
        "is_available": lambda: True,
        "device_count": lambda: card.count,
        "is_initialized": lambda: card.started,
        "init": answer(nothing),
        "_lazy_init": answer(nothing),
        "current_device": answer(lambda: card.current),
        "set_device": set_device,
        "device": on_device,
        "synchronize": lambda device=None: card.use(),
        "get_device_name": answer(lambda: NAME),
        "get_device_capability": answer(lambda: (9, 0)),
        "get_device_properties": answer(lambda: SimpleNamespace(name=NAME, major=9, minor=0, total_memory=total())),
        "is_bf16_supported": answer(lambda: True),
        "is_current_stream_capturing": lambda: False,
        "get_rng_state": answer(placement.generator.get_state),
        "set_rng_state": lambda state, device=None: placement.generator.set_state(state),
        "manual_seed": placement.seed,
        "manual_seed_all": placement.seed,
        "empty_cache": nothing,
        "mem_get_info": free_and_total,
        "memory_allocated": lambda device=None: card.held,
        "max_memory_allocated": lambda device=None: card.peak,
        "reset_peak_memory_stats": reset_peak,
    }


def cudnn_replacements(card: Card) -> dict[str, object]:
    def version():
        if card.cudnn_mismatch:
            raise RuntimeError(
                f"cuDNN version incompatibility: PyTorch was compiled  against {_CUDNN} but found runtime version "
                f"{_OLD_CUDNN}. PyTorch already comes bundled with cuDNN. One option to resolving this error is to "
                "ensure PyTorch can find the bundled cuDNN. "
            )
        return _CUDNN[0] * 10000 + _CUDNN[1] * 100

    def is_acceptable(tensor):
        if tensor.is_cuda and torch.backends.cudnn.enabled:
            version()
        return False  # or an RNN would hand its weights to the real library

    return {"version": version, "is_acceptable": is_acceptable}
