"""Holds one file in llama.cpp, and answers its parent's calls. `engine.py` starts it."""

import ctypes
import math
import os
import re
import sys
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

_FLOAT32 = 0  # ggml's number for the type
_WARNING_AND_ERROR = (3, 4)
_WATCHED = re.compile(r"(attn_norm|ffn_inp|ffn_norm|l_out)-\d+|result_norm")
_LEAST_CONTEXT, _ROOM_TO_GROW = 512, 64


class Server:
    """With `exact`, nothing is rounded to 16 bits on the way."""

    def __init__(self, library: Any, ggml: Any) -> None:
        self.llama, self.ggml = library, ggml
        ggml.ggml_get_name.restype, ggml.ggml_nbytes.restype = ctypes.c_char_p, ctypes.c_size_t
        ggml.ggml_get_name.argtypes = ggml.ggml_nbytes.argtypes = [ctypes.c_void_p]
        copying = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t]
        ggml.ggml_backend_tensor_get.argtypes = ggml.ggml_backend_tensor_set.argtypes = copying
        self.callback = library.ggml_backend_sched_eval_callback(self._at_node)
        self.context, self.room = None, (0, 0)
        self.seen: dict[str, np.ndarray] | None = None

    def load(self, path: bytes, exact: bool, threads: int) -> None:
        self.llama.llama_backend_init()
        wanted = self.llama.llama_model_default_params()
        wanted.n_gpu_layers = 0
        wanted.use_extra_bufts = False  # Built by GCC 12, its AMX kernels crash on any rounded file.
        self.model, self.exact, self.threads = self.llama.llama_model_load_from_file(path, wanted), exact, threads
        if not self.model:
            sys.exit("it can't load the file")
        self.vocabulary = self.llama.llama_model_get_vocab(self.model)

    def token_ids(self, text: bytes) -> list[int]:
        ids = (self.llama.llama_token * (3 * len(text) + 8))()
        return list(ids[: self.llama.llama_tokenize(self.vocabulary, text, len(text), ids, len(ids), False, True)])

    def ends_a_text(self, token: int) -> bool:
        return bool(self.llama.llama_vocab_is_eog(self.vocabulary, token))

    def decode(
        self, tokens: np.ndarray, positions: np.ndarray, texts: np.ndarray, anew: bool, watches: bool
    ) -> tuple[np.ndarray, dict[str, np.ndarray] | None]:
        """The logits of each token, and if it watches, what each block made of them."""
        count, self.seen = len(tokens), {} if watches else None
        if anew:
            self._start(count, int(texts.max()) + 1)
        batch = self.llama.llama_batch_init(count, 0, 1)
        batch.n_tokens = count
        for at, (token, position, text) in enumerate(np.stack([tokens, positions, texts], 1).tolist()):
            batch.token[at], batch.pos[at], batch.seq_id[at][0] = token, position, text
            batch.n_seq_id[at] = batch.logits[at] = 1
        if status := self.llama.llama_decode(self.context, batch):
            sys.exit(f"it can't decode {count} tokens (status {status})")
        self.llama.llama_batch_free(batch)
        shape = count, self.llama.llama_vocab_n_tokens(self.vocabulary)
        return np.ctypeslib.as_array(self.llama.llama_get_logits(self.context), shape), self.seen

    def _start(self, tokens: int, texts: int) -> None:
        tokens += _ROOM_TO_GROW * texts
        if tokens <= self.room[0] and texts <= self.room[1]:
            return self.llama.llama_memory_clear(self.llama.llama_get_memory(self.context), True)
        if self.context:
            self.llama.llama_free(self.context)
        wanted, self.room = self.llama.llama_context_default_params(), (max(tokens, _LEAST_CONTEXT), texts)
        wanted.n_ctx, wanted.n_seq_max = self.room
        wanted.n_batch, wanted.n_threads, wanted.n_threads_batch = wanted.n_ctx, self.threads, self.threads
        wanted.kv_unified, wanted.op_offload, wanted.cb_eval = True, False, self.callback
        if self.exact:
            wanted.type_k = wanted.type_v = _FLOAT32
            wanted.flash_attn_type = self.llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self.context = self.llama.llama_init_from_model(self.model, wanted)
        if not self.context:
            sys.exit("it can't make a context")

    def _at_node(self, tensor: int, asks: bool, unused: Any) -> bool:
        name = self.ggml.ggml_get_name(tensor).decode(errors="replace")
        is_watched = self.seen is not None and bool(_WATCHED.fullmatch(name))
        if asks:
            return is_watched or (self.exact and name.startswith(("ffn_up_b-", "ffn_gelu-")))
        values = np.empty(self.ggml.ggml_nbytes(tensor) // 4, np.float32)
        self.ggml.ggml_backend_tensor_get(tensor, values.ctypes.data, 0, values.nbytes)
        if self.seen is not None and is_watched:
            self.seen[name] = np.concatenate([self.seen.get(name, values[:0]), values])
        elif name.startswith("ffn_up_b-"):
            self.before_gelu = values
        else:
            values = _without_the_table(self.before_gelu, values)
            self.ggml.ggml_backend_tensor_set(tensor, values.ctypes.data, 0, values.nbytes)
        return True


def _without_the_table(given: np.ndarray, found: np.ndarray) -> np.ndarray:
    """llama.cpp looks GELU up in a table of float16. Only a value that such a table explains is made exact."""

    def gelu(values: np.ndarray) -> np.ndarray:
        values = values.astype(np.float32)
        return values * (1 + np.tanh(math.sqrt(2 / math.pi) * values * (1 + 0.044715 * values * values))) / 2

    with np.errstate(all="ignore"):
        is_explained = np.isclose(found, gelu(given.astype(np.float16)), rtol=1e-3, atol=1e-6)
        return np.where(is_explained, gelu(given), found)


def _log(level: int, text: bytes, unused: Any) -> None:
    if level in _WARNING_AND_ERROR:
        os.write(2, text)


def serve(parent: Connection) -> None:
    try:
        import llama_cpp
        from llama_cpp._ggml import libggml
    except (ImportError, OSError, RuntimeError) as error:
        return parent.send(str(error))
    logging = llama_cpp.llama_log_callback(_log)
    llama_cpp.llama_log_set(logging, None)
    server = Server(llama_cpp, libggml)
    parent.send(None)
    while True:
        name, *arguments = parent.recv()
        parent.send(getattr(server, name)(*arguments))
