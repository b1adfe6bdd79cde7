"""Keeps the float32 copies of a large model's weights in TMPDIR, mapped, so that only those in use take memory."""

import ctypes
import mmap
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch.utils.weak import WeakIdKeyDictionary

LARGE_MODEL = 50_000_000  # weights. Below this, the copies fit in 2 GiB beside torch and the runs.
COPIES = 4  # at most: the model's, the candidate's, its own library's, and one in the model's layout
_LEAST_VALUES = 1 << 16
_SECONDS = 0.02  # in which a run touches about 100 MB
_PAGEOUT = 21  # Linux's MADV_PAGEOUT, which unlike MADV_DONTNEED keeps the values of any memory
_madvise = ctypes.PyDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


@dataclass
class _Pages:
    addresses: WeakKeyDictionary[torch.UntypedStorage, int] = field(default_factory=WeakKeyDictionary)
    wide: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    lock: threading.Lock = field(default_factory=threading.Lock)
    is_over: threading.Event = field(default_factory=threading.Event)

    def give_back(self) -> None:
        """The system would reclaim them only under pressure. The files are shared, so nothing is lost."""
        while not self.is_over.wait(_SECONDS):
            with self.lock:
                held = list(self.addresses.items())  # so that none is unmapped meanwhile
            for storage, address in held:
                if storage.data_ptr() == address:  # torch may move one, as to shared memory.
                    _madvise(address, storage.nbytes(), mmap.MADV_DONTNEED)


_pages: ContextVar[_Pages | None] = ContextVar("pages", default=None)


def applies_to(weights: int) -> bool:
    return weights >= LARGE_MODEL and COPIES * 4 * weights <= shutil.disk_usage(tempfile.gettempdir()).free


@contextmanager
def for_a_model_of(weights: int) -> Iterator[None]:
    if _pages.get() or not applies_to(weights):
        yield
        return
    token = _pages.set(pages := _Pages())
    (thread := threading.Thread(target=pages.give_back, daemon=True)).start()
    try:
        yield
    finally:
        pages.is_over.set()
        thread.join()
        _pages.reset(token)


def paged(tensor: torch.Tensor) -> torch.Tensor:
    """For a copy that will be kept. Outside `for_a_model_of`, or if it is small or paged already, it is itself."""
    pages = _pages.get()
    if not pages or tensor.numel() < _LEAST_VALUES or tensor.untyped_storage() in pages.addresses:
        return tensor
    with tempfile.NamedTemporaryFile(prefix="zoo-") as file:
        for part in tensor.detach().reshape(-1).split(1 << 22):  # Unlike the mapping, a write reports a full disk.
            file.write(part.view(torch.uint8).numpy())
        file.flush()
        copy = torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=tensor.dtype)
    with pages.lock:
        pages.addresses[copy.untyped_storage()] = copy.data_ptr()
    return copy.view(tensor.shape)


def in_float32(tensor: torch.Tensor) -> torch.Tensor:
    """Of a narrower float. All who ask get the same copy."""
    if not tensor.is_floating_point() or tensor.element_size() >= 4:
        return tensor
    if not (pages := _pages.get()):
        return tensor.float()
    if tensor not in pages.wide:
        pages.wide[tensor] = paged(tensor.float())
    page_out(tensor)  # The copy is read in its place, and a run since may have brought it back.
    return torch.as_tensor(pages.wide[tensor])


def page_out(tensor: torch.Tensor) -> None:
    """For a weight that is mapped from its file, and is not needed for a while."""
    if tensor.device.type == "cpu" and tensor.numel() >= _LEAST_VALUES:
        slack = tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() - slack, slack + tensor.nbytes, _PAGEOUT)


def return_free_memory() -> None:
    """glibc keeps what a run has freed, and the next run's large tensors come on top of that."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
