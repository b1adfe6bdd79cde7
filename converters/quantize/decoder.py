"""The forward pass of the architectures, in the steps that a quantizer needs. Tests hold it to transformers."""

from collections.abc import Mapping

import torch
from torch.nn import functional

from zoo.checkpoints.tensor import Tensor
from zoo.models.gguf.architectures import HEAD, POSITIONS, TOKENS
from zoo.models.gguf.settings import Settings
from zoo.models.torch_state import to_torch

_WIDENED_UP_TO = 1 << 28  # values. A larger model stays in its stored type, and is widened as it is used.
_ROWS_AT_ONCE = 4096


class Decoder:
    """Batches are [texts, tokens, width]. What it has read stays in `loaded`, where a caller may replace or drop it."""

    def __init__(self, settings: Settings, tensors: Mapping[str, Tensor], device: torch.device | str = "cpu") -> None:
        self.settings, self.tensors, self.device = settings, tensors, device
        self.head = HEAD if f"{HEAD}.weight" in tensors else TOKENS
        self.loaded: dict[str, torch.Tensor] = {}
        self.kv_cache: dict[str, torch.Tensor] | None = None  # With one, it takes a token at a time.
        self.cache_length = 0
        self._widens = sum(tensor.size for tensor in tensors.values()) <= _WIDENED_UP_TO

    def stored(self, name: str) -> torch.Tensor:
        if name not in self.loaded:
            tensor = to_torch(self.tensors[name]).to(self.device)
            self.loaded[name] = tensor.float() if self._widens else tensor
        return self.loaded[name]

    def last_states(self, ids: torch.Tensor, start: int = 0) -> torch.Tensor:
        """What the head is applied to."""
        stream = self.embedded(ids, start)
        for block in (f"blk.{index}." for index in range(self.settings.blocks)):
            stream = stream + self.linear(f"{block}attn_output", self.attended(block, stream, start))
            stream = stream + self.linear(f"{block}ffn_down", self.activated(block, stream))
        return self.normed("output_norm", stream)

    def embedded(self, ids: torch.Tensor, start: int = 0) -> torch.Tensor:
        stream = self.stored(f"{TOKENS}.weight")[ids].float()
        if self.settings.rotary is None:
            stream = stream + self.stored(f"{POSITIONS}.weight")[start : start + ids.shape[1]]
        return stream

    def normed(self, layer: str, values: torch.Tensor) -> torch.Tensor:
        if self.settings.architecture.centres:
            values = values - values.mean(-1, keepdim=True)
        values = values * (values.square().mean(-1, keepdim=True) + self.settings.epsilon) ** -0.5
        return values * self.stored(f"{layer}.weight").float() + self.bias(layer)

    def linear(self, layer: str, values: torch.Tensor) -> torch.Tensor:
        matrix = self.stored(f"{layer}.weight")
        if matrix.dtype == torch.float32:
            return values @ matrix.T + self.bias(layer)
        return torch.cat([values @ rows.float().T for rows in matrix.split(_ROWS_AT_ONCE)], -1) + self.bias(layer)

    def bias(self, layer: str) -> torch.Tensor | float:
        return self.stored(f"{layer}.bias").float() if f"{layer}.bias" in self.tensors else 0.0

    def attended(self, block: str, stream: torch.Tensor, start: int = 0) -> torch.Tensor:
        """What the attention's last matrix takes."""
        values, (texts, count, _) = self.normed(f"{block}attn_norm", stream), stream.shape
        if f"{block}attn_qkv.weight" in self.tensors:
            parts = list(self.linear(f"{block}attn_qkv", values).chunk(3, -1))
        else:
            parts = [self.linear(f"{block}attn_{part}", values) for part in "qkv"]
        query, key, value = (part.reshape(texts, count, -1, self.settings.head_size).swapaxes(1, 2) for part in parts)
        if f"{block}attn_q_norm.weight" in self.tensors:
            query, key = self.normed(f"{block}attn_q_norm", query), self.normed(f"{block}attn_k_norm", key)
        if self.settings.rotary:
            turns = self.settings.rotary.turns(self.settings.head_size, start, count)
            cosines, sines = (torch.from_numpy(part).to(self.device) for part in turns)
            query, key = _rotated(query, cosines, sines), _rotated(key, cosines, sines)
        return self._attention(block, query, key, value, start).swapaxes(1, 2).reshape(texts, count, -1)

    def activated(self, block: str, stream: torch.Tensor) -> torch.Tensor:
        """What the MLP's last matrix takes."""
        values = self.normed(f"{block}ffn_norm", stream)
        up = self.linear(f"{block}ffn_up", values)
        if f"{block}ffn_gate.weight" in self.tensors:
            return functional.silu(self.linear(f"{block}ffn_gate", values)) * up
        return functional.gelu(up, approximate="tanh")

    def _attention(
        self, block: str, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, start: int
    ) -> torch.Tensor:
        if self.kv_cache is None:
            return functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        if block not in self.kv_cache:
            self.kv_cache[block] = key.new_empty(2, *key.shape[:2], self.cache_length, key.shape[-1])
        keys, values = self.kv_cache[block][..., : start + 1, :]
        keys[:, :, start:], values[:, :, start:] = key, value
        shared = query.reshape(*key.shape[:2], -1, key.shape[-1])  # The heads that share keys stand for positions.
        return functional.scaled_dot_product_attention(shared, keys, values).reshape(query.shape)


def _rotated(values: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor) -> torch.Tensor:
    left, right = values.chunk(2, -1)
    return torch.cat([left * cosines - right * sines, right * cosines + left * sines], -1)
