"""llama.cpp, in a process of its own: it aborts on much that it does not expect."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import weakref
from importlib.util import find_spec
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

import numpy as np

from zoo.checkpoints.checkpoint import Checkpoint
from zoo.errors import CheckFailed, Unavailable, install_hint

_LOG_LINES, _LONGEST_LINE = 12, 300
_TELLING = re.compile("error|assert|invalid", re.I)
_MOST_THREADS = 16


class Crashed(CheckFailed):
    """llama.cpp ended. The message has the end of its log."""


def why_no_llama_cpp() -> str | None:
    return None if find_spec("llama_cpp") else f"llama-cpp-python is not installed: {install_hint('llama')}"


def arithmetic_of(checkpoint: Checkpoint) -> str:
    """llama.cpp rounds a layer's inputs to suit its matrix."""
    if any(tensor.coding for tensor in checkpoint.values()):
        return "int8"
    types = {tensor.dtype for tensor in checkpoint.values()}
    return "bf16" if "bfloat16" in types else "fp16" if "float16" in types else "fp32"


class Engine:
    """It starts with the first call, and again after a crash. With `exact`, its cache and attention are float32."""

    def __init__(self, path: Path, exact: bool) -> None:
        self.path, self.exact = path, exact
        self._stop: weakref.finalize[Any, Any] | None = None

    def start(self) -> None:
        """Raises Unavailable if the library itself does not load."""
        if self._stop and self._stop.alive:
            return
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._socket, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("server.py"), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"GGML_NO_BACKTRACE": "1"},  # It would start a debugger.
            )
        self._stop = weakref.finalize(self, _stop, self._process, self._socket, self._log)
        if why := self._exchange():
            self.close()
            raise Unavailable(f"llama-cpp-python is installed, and does not load: {why}")
        threads = os.environ.get("OMP_NUM_THREADS", "")
        count = int(threads) if threads.isdecimal() else min(os.cpu_count() or 1, _MOST_THREADS)
        self._exchange("load", os.fsencode(self.path), self.exact, max(count, 1))

    def token_ids(self, text: str) -> list[int]:
        """Special tokens in the text are read as such, and none is added."""
        return list(self._call("token_ids", text.encode()))

    def ends_a_text(self, token: int) -> bool:
        return bool(self._call("ends_a_text", token))

    def logits(self, tokens: np.ndarray, positions: np.ndarray, texts: np.ndarray, anew: bool = True) -> np.ndarray:
        """`texts` says to which each token belongs. Unless they start `anew`, they follow those in the cache."""
        return np.asarray(self._call("decode", tokens, positions, texts, anew, False)[0])

    def inner_values(self, tokens: np.ndarray) -> dict[str, np.ndarray]:
        """Of one text, flat, by llama.cpp's names such as l_out-3."""
        return dict(self._call("decode", tokens, np.arange(len(tokens)), np.zeros_like(tokens), True, True)[1])

    def close(self) -> None:
        if self._stop:
            self._stop()

    def _call(self, *request: Any) -> Any:
        self.start()
        return self._exchange(*request)

    def _exchange(self, *request: Any) -> Any:
        try:
            if request:
                self._socket.send(request)
            return self._socket.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            self._log.seek(0)
            lines = [line[:_LONGEST_LINE] for line in self._log.read().decode(errors="replace").splitlines() if line]
            self.close()
        how = f"crashed ({signal.strsignal(-status)})" if status < 0 else "gave up"
        cause = next(filter(_TELLING.search, lines[-_LOG_LINES:]), "".join(lines[-1:]) or "its log is empty")
        raise Crashed("\n".join([f"llama.cpp {how}: {cause}", *(lines[-_LOG_LINES:] if lines[1:] else ())]))


def _stop(process: subprocess.Popen[bytes], socket: Connection, log: IO[bytes]) -> None:
    process.kill()
    process.wait()
    socket.close()
    log.close()
