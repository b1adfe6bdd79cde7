"""Holds one file in llama.cpp, and answers its parent's calls. `engine.py` starts it."""

import ctypes
import os
import sys
from collections import defaultdict
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from zoo.models.gguf.nodes import FLOAT32, Gelu, Node

_WARNING_AND_ERROR = (3, 4)
_ROUTES = b"ffn_moe_topk-"
_LEAST_CONTEXT, _ROOM_TO_GROW = 256, 64


class Worker:
    """With `exact`, nothing is rounded to 16 bits on the way."""

    def __init__(self, library: Any, ggml: Any) -> None:
        self.llama, self.ggml = library, ggml
        ggml.ggml_get_name.restype, ggml.ggml_op_desc.restype = ctypes.c_void_p, ctypes.c_char_p
        ggml.ggml_get_name.argtypes = ggml.ggml_op_desc.argtypes = [ctypes.c_void_p]
        self.callback = library.ggml_backend_sched_eval_callback(self._at_node)
        self.context, self.room = None, (0, 0)
        self.pooling: int | None = None
        self.watched_size, self.seen = 0, list[np.ndarray]()
        self.routes: dict[int, list[np.ndarray]] = defaultdict(list)
        self.gelu: Gelu | None = None

    def load(self, path: bytes, exact: bool, gelu_by_erf: bool, threads: int) -> None:
        self.llama.llama_backend_init()
        wanted = self.llama.llama_model_default_params()
        wanted.n_gpu_layers = 0
        wanted.use_extra_bufts = False  # Built by GCC 12, its AMX kernels crash on any rounded file.
        self.exact, self.gelu_by_erf, self.threads = exact, gelu_by_erf, threads
        self.model = self.llama.llama_model_load_from_file(path, wanted)
        if not self.model:
            sys.exit("it can't load the file")
        self.vocabulary = self.llama.llama_model_get_vocab(self.model)

    def window(self) -> int:
        return int(self.llama.llama_model_n_swa(self.model))

    def token_ids(self, text: bytes, adds_special: bool) -> list[int]:
        ids = (self.llama.llama_token * (3 * len(text) + 8))()
        count = self.llama.llama_tokenize(self.vocabulary, text, len(text), ids, len(ids), adds_special, True)
        return list(ids[:count])

    def ends_a_text(self, token: int) -> bool:
        return bool(self.llama.llama_vocab_is_eog(self.vocabulary, token))

    def watch(self, size: int) -> list[np.ndarray]:
        """Gives the values kept so far, and from now on keeps those of this size."""
        seen, self.seen, self.watched_size = self.seen, [], size
        return seen

    def start(self, tokens: int, texts: int, pooling: int | None = None) -> None:
        """With an empty cache. With a `pooling`, it gives embeddings and not logits."""
        tokens += _ROOM_TO_GROW * texts
        if tokens <= self.room[0] and texts <= self.room[1] and pooling == self.pooling:
            return self.llama.llama_memory_clear(self.llama.llama_get_memory(self.context), True)
        if self.context:
            self.llama.llama_free(self.context)
        wanted, self.room = self.llama.llama_context_default_params(), (max(tokens, _LEAST_CONTEXT), texts)
        wanted.n_ctx, wanted.n_seq_max = self.room
        wanted.n_batch, wanted.n_threads, wanted.n_threads_batch = wanted.n_ctx, self.threads, self.threads
        wanted.kv_unified, wanted.op_offload, wanted.cb_eval, self.pooling = True, False, self.callback, pooling
        if pooling is not None:
            wanted.embeddings, wanted.pooling_type = True, pooling
        if pooling is not None or self.llama.llama_model_has_encoder(self.model):
            wanted.n_ubatch = wanted.n_batch  # An encoder takes its text whole.
        if self.exact:
            wanted.type_k = wanted.type_v = FLOAT32
        if self.exact or self.llama.llama_model_has_encoder(self.model):  # T5 can't use it, and would abort.
            wanted.flash_attn_type = self.llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self.context = self.llama.llama_init_from_model(self.model, wanted)
        if not self.context:
            sys.exit("it can't make a context")

    def encode(self, tokens: np.ndarray, positions: np.ndarray, texts: np.ndarray) -> None:
        self._feed(self.llama.llama_encode, tokens, positions, texts)

    def decode(
        self, tokens: np.ndarray, positions: np.ndarray, texts: np.ndarray
    ) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        """Each token's logits, and by block its experts. Fed together, texts might be reordered on the way."""
        logits = np.empty((len(tokens), self.llama.llama_vocab_n_tokens(self.vocabulary)), np.float32)
        self.routes.clear()
        for own in (texts == text for text in np.unique(texts)):
            self._feed(self.llama.llama_decode, tokens[own], positions[own], texts[own])
            logits[own] = np.ctypeslib.as_array(self.llama.llama_get_logits(self.context), (own.sum(), logits.shape[1]))
        return logits, {block: np.concatenate(chosen) for block, chosen in self.routes.items()}

    def embed(self, tokens: np.ndarray, is_pooled: bool) -> np.ndarray | None:
        """None where it is to be pooled, and the file names no pooling."""
        none = self.llama.LLAMA_POOLING_TYPE_NONE
        self.start(len(tokens), 1, self.llama.LLAMA_POOLING_TYPE_UNSPECIFIED if is_pooled else none)
        if is_pooled and self.llama.llama_pooling_type(self.context) == none:
            return None
        self._feed(self.llama.llama_decode, tokens, np.arange(len(tokens)), np.zeros_like(tokens))
        width = self.llama.llama_model_n_embd_out(self.model)
        if is_pooled:
            return np.ctypeslib.as_array(self.llama.llama_get_embeddings_seq(self.context, 0), (width,))
        return np.ctypeslib.as_array(self.llama.llama_get_embeddings(self.context), (len(tokens), width))

    def _feed(self, run: Any, tokens: np.ndarray, positions: np.ndarray, texts: np.ndarray) -> None:
        batch = self.llama.llama_batch_init(len(tokens), 0, 1)
        batch.n_tokens = len(tokens)
        for at, (token, position, text) in enumerate(np.stack([tokens, positions, texts], 1).tolist()):
            batch.token[at], batch.pos[at], batch.seq_id[at][0] = token, position, text
            batch.n_seq_id[at] = batch.logits[at] = 1
        if status := run(self.context, batch):
            sys.exit(f"it can't decode {len(tokens)} tokens (status {status})")
        self.llama.llama_batch_free(batch)

    def _at_node(self, address: int, asks: bool, unused: Any) -> bool:
        """It asks before a node is computed. The operands are ready then only if each earlier node was asked for."""
        node = Node.at(address, self.ggml)
        is_a_route = node.name.startswith(_ROUTES) and node.name[len(_ROUTES) :].isdigit()
        if asks:
            operator = self.ggml.ggml_op_desc(address) if self.exact and all(node.ne) else None
            self.gelu = Gelu(node, operator == b"GEGLU") if operator in (b"GELU", b"GEGLU") else None
            return bool(self.exact or self.watched_size or is_a_route)
        if self.gelu:
            self.gelu.make_exact(node.values, self.gelu_by_erf)
        if is_a_route and all(node.ne):
            self.routes[int(node.name[len(_ROUTES) :])].append(node.values.reshape(-1, node.ne[0]).copy())
        if self.watched_size and node.type == FLOAT32 and np.prod(node.ne) == self.watched_size:
            self.seen.append(node.values.flatten())
        return True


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
    worker = Worker(llama_cpp, libggml)
    parent.send(None)
    while True:
        name, *arguments = parent.recv()
        parent.send(getattr(worker, name)(*arguments))
