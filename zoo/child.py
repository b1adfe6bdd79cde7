"""A function in a process of its own, so that a crash, a kill or an endless loop costs only that call.

Messages are bytes. Each caller chooses their encoding, by how far it trusts what its child works on.
"""

import faulthandler
import os
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from pkgutil import resolve_name
from typing import IO, NoReturn

from zoo.errors import CheckFailed

_HOME = str(Path(__file__).parents[1])  # A bare checkout is not on a new process's path.
_START = f"import sys; sys.path.append({_HOME!r}); from {__name__} import _main; _main(*sys.argv[1:])"
_LOG_BYTES, _LOG_LINES, _LONGEST_LINE = 1 << 16, 12, 300


class Ended(CheckFailed):
    """The child ended without an answer. `status` is negative for a signal, and `log` holds its last lines."""

    def __init__(self, status: int, log: list[str]) -> None:
        self.status, self.log = status, log
        if status == -signal.SIGKILL:
            self.how = "was killed, perhaps for lack of memory"
        else:
            self.how = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
        super().__init__(": ".join([f"its process {self.how}", *log[-1:]]))


class Child:
    """It lives until it is closed or forgotten, and never longer than this process."""

    def __init__(
        self,
        function: str | Callable[[Connection], None],
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        with_descendants: bool = False,
    ) -> None:
        """The function is called with its end of the connection.

        MODULE:FUNCTION runs in a new Python, which imports only that. A callable runs in a fork, which is quick and
        shares the open files, but takes no other argument here and must use no threads, as torch does.
        `with_descendants` ends whatever the child has started along with it.
        """
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        (self.connection, theirs), (lifeline, kept_open) = Pipe(), Pipe(duplex=False)
        with theirs, lifeline:
            if isinstance(function, str):
                descriptors = theirs.fileno(), lifeline.fileno()
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _START, function, *map(str, descriptors)],
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                    pass_fds=descriptors,
                    env={**os.environ, **(env or {})},
                    cwd=cwd,
                    start_new_session=with_descendants,
                )
                pid, wait = process.pid, partial(process.wait)
            else:
                # Python warns of forking beside threads, whose locks the child never takes.
                with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                    pid = os.fork()
                if not pid:
                    _in_a_fork(function, theirs, lifeline, kept_open)
                wait = partial(_exit_status, pid)
        target = -pid if with_descendants else pid
        self._stop = weakref.finalize(self, _stop, target, wait, self.connection, kept_open, self._log)

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def send(self, message: bytes) -> None:
        with suppress(ConnectionError):  # Its end is reported when its answer is awaited.
            self.connection.send_bytes(message)

    def receive(self, timeout: float | None = None) -> bytes:
        """Raises Ended, or TimeoutError, after which it may be asked again."""
        if not self.connection.poll(timeout):
            raise TimeoutError
        with suppress(EOFError, OSError):
            return self.connection.recv_bytes()
        start = max(0, os.fstat(self._log.fileno()).st_size - _LOG_BYTES)
        text = os.pread(self._log.fileno(), _LOG_BYTES, start).decode(errors="replace")
        lines = [line[:_LONGEST_LINE] for line in text.splitlines() if line.strip()]
        raise Ended(self._stop() or 0, lines[-_LOG_LINES:])

    def close(self) -> None:
        self._stop()


def _stop(target: int, wait: Callable[[], int], *files: Connection | IO[bytes]) -> int:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(target, signal.SIGKILL)
    for file in files:
        file.close()
    return wait()


def _exit_status(pid: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _main(function: str, connection: str, lifeline: str) -> None:
    """The connection ends exactly when this process does: Python closes only a copy, and descendants get none."""
    parent = Connection(os.dup(int(connection)))
    os.set_inheritable(int(connection), False)
    os.register_at_fork(after_in_child=partial(_let_go, parent, int(connection)))
    _die_with_parent(int(lifeline))
    resolve_name(function)(parent)


def _let_go(parent: Connection, original: int) -> None:
    if not parent.closed:
        parent.close()
        os.close(original)


def _in_a_fork(
    function: Callable[[Connection], None], parent: Connection, lifeline: Connection, kept_open: Connection
) -> NoReturn:
    try:
        kept_open.close()
        faulthandler.disable()
        _die_with_parent(lifeline.fileno())
        function(parent)
    finally:
        os._exit(1)  # It is killed once it has answered.


def _die_with_parent(lifeline: int) -> None:
    """The parent holds the pipe open and never writes, so it ends when the parent does, however that happens."""

    def watch() -> None:
        os.read(lifeline, 1)
        os.kill(0 if os.getpgrp() == os.getpid() else os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
