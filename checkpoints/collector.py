"""Python's cycle collector walks all objects again and again as more are made. A table of tensors has no cycles."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused() -> Iterator[None]:
    """For work that makes many small objects and keeps them."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


@contextmanager
def for_good() -> Iterator[None]:
    """For work whose objects last as long as the process, such as a large import. They are never walked."""
    with paused():
        yield
        gc.freeze()
