"""The decoder in torch, and text that a model writes for its own calibration."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch.nn import functional

from zoo.checkpoints.tensor import Tensor
from zoo.converters.language.decoder import Array, Decoder
from zoo.errors import CheckFailed
from zoo.models.gguf.settings import Settings
from zoo.models.torch_state import to_torch

_WIDENED_UP_TO = 1 << 28  # values. A larger model stays in its stored type, and is widened as it is used.
_CACHE_BYTES = 768 << 20
_ROWS_AT_ONCE = 4096


class TorchDecoder(Decoder):
    """Keeps each tensor that it has read in `held`, where a caller may replace or drop it."""

    def __init__(self, settings: Settings, tensors: Mapping[str, Tensor], device: torch.device | str = "cpu") -> None:
        super().__init__(settings, tensors)
        self.device = device
        self.held: dict[str, torch.Tensor] = {}
        self.cache: dict[str, torch.Tensor] | None = None
        self.cache_length = 0
        self._widens = sum(tensor.size for tensor in tensors.values()) <= _WIDENED_UP_TO

    def stored(self, name: str) -> torch.Tensor:
        if name not in self.held:
            tensor = to_torch(self.tensors[name]).to(self.device)
            self.held[name] = tensor.float() if self._widens else tensor
        return self.held[name]

    def array(self, values: np.ndarray) -> Array:
        return torch.from_numpy(values).to(self.device)

    def vector(self, name: str) -> Array:
        return self.stored(name).float()

    def product(self, layer: str, values: Array) -> Array:
        matrix = self.stored(f"{layer}.weight")
        if matrix.dtype == torch.float32:
            return values @ matrix.T
        return torch.cat([values @ rows.float().T for rows in matrix.split(_ROWS_AT_ONCE)], 1)

    def looked_up(self, layer: str, ids: Array) -> Array:
        return self.stored(f"{layer}.weight")[ids].float()

    def attention(self, block: str, query: Array, key: Array, value: Array, start: int) -> Array:
        """With a cache, one token at a time."""
        if self.cache is None:
            return functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        if block not in self.cache:
            self.cache[block] = key.new_empty(2, *key.shape[:2], self.cache_length, key.shape[-1])
        keys, values = self.cache[block][..., : start + 1, :]
        keys[:, :, start:], values[:, :, start:] = key, value
        shared = query.reshape(*key.shape[:2], -1, key.shape[-1])  # The heads that share keys stand for positions.
        return functional.scaled_dot_product_attention(shared, keys, values).reshape(query.shape)

    def silu(self, values: Array) -> Array:
        return functional.silu(values)

    def gelu(self, values: Array) -> Array:
        return functional.gelu(values, approximate="tanh")


def sampled(
    model: TorchDecoder, starts: torch.Tensor, length: int, generator: torch.Generator, advance: Callable[[float], None]
) -> torch.Tensor:
    """A text for each row of `starts`, at a temperature of 1."""
    settings = model.settings
    per_text = 8 * settings.blocks * settings.key_heads * settings.head_size * length
    texts = []
    for ids in starts.to(model.device).tensor_split(min(len(starts), -(-len(starts) * per_text // _CACHE_BYTES))):
        model.cache, model.cache_length = {}, length
        for at in range(length - 1):
            stream = model.embedded(ids[:, at : at + 1], at)
            for block in range(settings.blocks):
                stream = model.block(f"blk.{block}.", stream, at)
            if at + 1 == ids.shape[1]:
                logits = model.linear(model.head, model.normed("output_norm", stream))[:, 0]
                sums = logits.softmax(-1).cumsum(-1)
                if not sums[:, -1].isfinite().all():
                    raise CheckFailed("the source's own logits are not finite, so it can't be calibrated")
                drawn = torch.searchsorted(
                    sums, torch.rand(len(ids), 1, generator=generator).to(sums.device) * sums[:, -1:]
                )
                ids = torch.cat([ids, drawn.clamp(max=settings.vocabulary - 1)], 1)
            advance(len(ids))
        texts.append(ids.cpu())
    model.cache = None
    return torch.cat(texts)
