"""What zoo is busy with, on stderr. It shows only under the command line, on a terminal, and once work takes a while.

Work of a known size gets a bar. Any other shows its name and how long the command has run.
"""

import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from zoo.escaping import one_line
from zoo.plain import human_size

QUIET_SECONDS = 1.0  # since the start, or since anything was printed
_TICK_SECONDS, _BAR_WIDTH = 0.2, 24
_ERASE = "\r\x1b[K"
enabled = False


@dataclass(eq=False)
class _Work:
    label: str
    total: float | None = None
    in_bytes: bool = False
    done: float = 0.0
    started: float = field(default_factory=time.monotonic)

    def advance(self, amount: float) -> None:
        self.done += amount

    def __str__(self) -> str:
        done = human_size(int(self.done)) if self.in_bytes else f"{self.done:,.0f}"
        if not self.total:
            return self.label + f", {done}" * bool(self.done)
        share = min(self.done / self.total, 1)
        left = f", about {(time.monotonic() - self.started) * (1 / share - 1):.0f} s left" if share > 0.02 else ""
        return f"{self.label} [{'#' * round(share * _BAR_WIDTH):{_BAR_WIDTH}}] {share:.0%}{left}"


class _Line:
    """Only the thread of `showing` draws it."""

    def __init__(self) -> None:
        self.stack: list[_Work] = []
        self.lock = threading.RLock()
        self.is_drawn, self.quiet_since = False, 0.0

    def draw(self, started: float) -> None:
        with self.lock:
            now, stack = time.monotonic(), list(self.stack)
            if stack and now - self.quiet_since > QUIET_SECONDS:
                work = next((one for one in stack if one.total), stack[-1])  # The outermost bar says most.
                text = one_line(f"{now - started:.0f} s  {work}")[: shutil.get_terminal_size().columns - 1]
                print(_ERASE + text, end="", file=sys.stderr, flush=True)
                self.is_drawn = True

    def erase(self) -> None:
        if self.is_drawn:
            print(_ERASE, end="", file=sys.stderr, flush=True)
        self.is_drawn, self.quiet_since = False, time.monotonic()


_line = _Line()


def is_shown() -> bool:
    return enabled and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


@contextmanager
def progress(label: str, total: float | None = None, *, in_bytes: bool = False) -> Iterator[Callable[[float], None]]:
    """Yields a function that advances the bar. Without a total it only names the work, and may decorate a function."""
    work = _Work(label, total, in_bytes)
    _line.stack.append(work)
    try:
        yield work.advance
    finally:
        _line.stack.remove(work)


@contextmanager
def showing(label: str) -> Iterator[None]:
    """Around a whole command."""
    if not is_shown():
        yield
        return
    done, started = threading.Event(), time.monotonic()

    def keep_drawing() -> None:
        while not done.wait(_TICK_SECONDS):
            _line.draw(started)

    _line.erase()
    thread = threading.Thread(target=keep_drawing, daemon=True)
    thread.start()
    try:
        with progress(label):
            yield
    finally:
        done.set()
        thread.join()
        _line.erase()


@contextmanager
def out_of_the_way() -> Iterator[None]:
    """For whatever else writes to the terminal."""
    with _line.lock:
        _line.erase()
        yield
