"""The forward pass of the architectures, on NumPy's arrays or torch's, in the steps that a quantizer needs.

Importing torch and transformers takes more memory than all the rest of a conversion. Tests hold this code to both
transformers and llama.cpp.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from zoo.checkpoints.encodings.rows import row_reader
from zoo.checkpoints.tensor import Tensor
from zoo.models.gguf.architectures import HEAD, POSITIONS, TOKENS
from zoo.models.gguf.settings import Settings

Array = Any
_VALUES_AT_ONCE = 1 << 21


class Decoder:
    """Streams each matrix when it is needed, so memory stays flat. Batches are [texts, tokens, width]."""

    def __init__(self, settings: Settings, tensors: Mapping[str, Tensor], rotates_pairs: bool = False) -> None:
        self.settings, self.tensors, self.rotates_pairs = settings, tensors, rotates_pairs
        self.head = HEAD if f"{HEAD}.weight" in tensors else TOKENS

    def last_states(self, ids: Array, advance: Callable[[float], None] = lambda count: None) -> Array:
        """What the head is applied to."""
        stream = self.embedded(ids)
        for block in range(self.settings.blocks):
            stream = self.block(f"blk.{block}.", stream)
            advance(len(ids))
        return self.normed("output_norm", stream)

    def embedded(self, ids: Array, start: int = 0) -> Array:
        stream = self.looked_up(TOKENS, ids)
        if self.settings.rotary is None:
            stream = stream + self.vector(f"{POSITIONS}.weight")[start : start + ids.shape[1]]
        return stream

    def block(self, block: str, stream: Array, start: int = 0) -> Array:
        attended = self.attended(block, self.normed(f"{block}attn_norm", stream), start)
        stream = stream + self.linear(f"{block}attn_output", attended)
        return stream + self.linear(f"{block}ffn_down", self.activated(block, self.normed(f"{block}ffn_norm", stream)))

    def normed(self, layer: str, values: Array) -> Array:
        if self.settings.architecture.centres:
            values = values - values.mean(-1)[..., None]
        values = values * ((values * values).mean(-1)[..., None] + self.settings.epsilon) ** -0.5
        return self._biased(layer, values * self.vector(f"{layer}.weight"))

    def linear(self, layer: str, values: Array) -> Array:
        flat = self.product(layer, values.reshape(-1, values.shape[-1]))
        return self._biased(layer, flat.reshape(*values.shape[:-1], -1))

    def attended(self, block: str, values: Array, start: int = 0) -> Array:
        texts, count, width = values.shape
        if f"{block}attn_qkv.weight" in self.tensors:
            joint = self.linear(f"{block}attn_qkv", values)
            parts = [joint[..., at * width : (at + 1) * width] for at in range(3)]
        else:
            parts = [self.linear(f"{block}attn_{part}", values) for part in "qkv"]
        query, key, value = (part.reshape(texts, count, -1, self.settings.head_size).swapaxes(1, 2) for part in parts)
        if f"{block}attn_q_norm.weight" in self.tensors:
            query, key = self.normed(f"{block}attn_q_norm", query), self.normed(f"{block}attn_k_norm", key)
        if self.settings.rotary:
            cosines, sines = map(self.array, self.settings.rotary.turns(self.settings.head_size, start, count))
            query, key = self._rotated(query, cosines, sines), self._rotated(key, cosines, sines)
        return self.attention(block, query, key, value, start).swapaxes(1, 2).reshape(texts, count, -1)

    def activated(self, block: str, values: Array) -> Array:
        up = self.linear(f"{block}ffn_up", values)
        if f"{block}ffn_gate.weight" in self.tensors:
            return self.silu(self.linear(f"{block}ffn_gate", values)) * up
        return self.gelu(up)

    def _biased(self, layer: str, values: Array) -> Array:
        return values + self.vector(f"{layer}.bias") if f"{layer}.bias" in self.tensors else values

    def _rotated(self, values: Array, cosines: Array, sines: Array) -> Array:
        half = self.settings.head_size // 2
        first, second = (
            (slice(0, None, 2), slice(1, None, 2)) if self.rotates_pairs else (slice(half), slice(half, None))
        )
        left, right = values[..., first], values[..., second]
        values[..., first], values[..., second] = left * cosines - right * sines, right * cosines + left * sines
        return values

    # A subclass replaces the rest, for another kind of array.

    def array(self, values: np.ndarray) -> Array:
        return values

    def vector(self, name: str) -> Array:
        return self.array(self.tensors[name].numpy().astype(np.float32))

    def product(self, layer: str, values: Array) -> Array:
        return np.concatenate([values @ rows.T for _, rows in self.rows_of(layer)], axis=1)

    def looked_up(self, layer: str, ids: Array) -> Array:
        found = np.empty((*ids.shape, self.settings.width), np.float32)
        for start, rows in self.rows_of(layer):
            here = (ids >= start) & (ids < start + len(rows))
            found[here] = rows[ids[here] - start]
        return found

    def rows_of(self, layer: str, most: int | None = None) -> Iterator[tuple[int, np.ndarray]]:
        tensor = self.tensors[f"{layer}.weight"]
        read, step = row_reader(tensor), most or max(1, _VALUES_AT_ONCE // tensor.shape[1])
        for start in range(0, tensor.shape[0], step):
            yield start, read(min(step, tensor.shape[0] - start)).astype(np.float32)

    def attention(self, block: str, query: Array, key: Array, value: Array, start: int) -> Array:
        heads, count, size = query.shape[1:]
        future = np.triu(np.full((count, count), -np.inf, np.float32), 1)
        found = np.empty_like(query)
        for head in range(heads):
            shared = head * key.shape[1] // heads
            scores = query[:, head] @ key[:, shared].swapaxes(1, 2) / math.sqrt(size) + future
            shares = np.exp(scores - scores.max(-1, keepdims=True))
            found[:, head] = shares / shares.sum(-1, keepdims=True) @ value[:, shared]
        return found

    def silu(self, values: Array) -> Array:
        return values * (1 + np.tanh(values / 2)) / 2

    def gelu(self, values: Array) -> Array:
        return values * (1 + np.tanh(math.sqrt(2 / math.pi) * (values + 0.044715 * values * values * values))) / 2
