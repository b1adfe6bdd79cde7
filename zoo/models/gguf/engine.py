"""llama.cpp, in a process of its own: it aborts on much that it does not expect."""

import os
import pickle
import re
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from zoo.checkpoints.checkpoint import Checkpoint
from zoo.child import Child, Ended
from zoo.errors import CheckFailed, Unavailable, install_hint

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

    def __init__(self, path: Path, exact: bool, gelu_by_erf: bool = False) -> None:
        self.path, self.exact, self.gelu_by_erf = path, exact, gelu_by_erf
        self._child: Child | None = None

    def start(self) -> None:
        """Raises Unavailable if the library itself does not load."""
        if self._child:
            return
        self._child = Child("zoo.models.gguf.worker:serve", {"GGML_NO_BACKTRACE": "1"})  # It would start a debugger.
        if why := self._exchange():
            self.close()
            raise Unavailable(f"llama-cpp-python is installed, and does not load: {why}")
        threads = os.environ.get("OMP_NUM_THREADS", "")
        count = int(threads) if threads.isdecimal() else min(os.cpu_count() or 1, _MOST_THREADS)
        self._exchange("load", os.fsencode(self.path), self.exact, self.gelu_by_erf, max(count, 1))

    def token_ids(self, text: str, adds_special: bool = False) -> list[int]:
        """Special tokens in the text are read as such."""
        return list(self._call("token_ids", text.encode(), adds_special))

    def ends_a_text(self, token: int) -> bool:
        return bool(self._call("ends_a_text", token))

    def window(self) -> int | None:
        """The sliding window that it applies, which may not be the file's."""
        return int(self._call("window")) or None

    def forget(self, tokens: int, texts: int) -> None:
        """Empties the cache, and makes room in it."""
        self._call("start", tokens, texts)

    def encode(self, tokens: np.ndarray, positions: np.ndarray, texts: np.ndarray) -> None:
        self._call("encode", tokens, positions, texts)

    def logits(
        self, tokens: np.ndarray, positions: np.ndarray, texts: np.ndarray
    ) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        """And each token's experts, by block. `texts` says, in order, to which text in the cache each belongs."""
        return self._call("decode", tokens, positions, texts)

    def embedding(self, tokens: np.ndarray, is_pooled: bool) -> np.ndarray | None:
        return self._call("embed", tokens, is_pooled)

    def inner_values(self, size: int, work: Callable[[], object]) -> list[np.ndarray]:
        """Each that has this many elements, flat."""
        self._call("watch", size)
        work()
        return list(self._call("watch", 0))

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = None

    def _call(self, *request: Any) -> Any:
        self.start()
        return self._exchange(*request)

    def _exchange(self, *request: Any) -> Any:
        assert self._child
        try:
            if request:
                self._child.send(pickle.dumps(request))
            return pickle.loads(self._child.receive())
        except Ended as ended:
            self.close()
            how, lines = ended.how if ended.status < 0 else "gave up", ended.log
        cause = next(filter(_TELLING.search, lines), "".join(lines[-1:]) or "its log is empty")
        raise Crashed("\n".join([f"llama.cpp {how}: {cause}", *(lines if lines[1:] else ())]))
