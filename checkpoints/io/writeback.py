"""Keeps the disk busy while a file is still being written, so that the final flush has little left to do."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO


@contextmanager
def flushing(file: BinaryIO) -> Iterator[None]:
    done = threading.Event()
    failures: list[OSError] = []

    def keep_flushing() -> None:
        try:
            while not done.wait(0.005):
                os.fsync(file.fileno())
        except OSError as error:  # The system reports a failed write once, so it must not be lost here.
            failures.append(error)

    thread = threading.Thread(target=keep_flushing, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    if failures:
        raise failures[0]
