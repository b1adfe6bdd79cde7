"""Text that a model writes for its own calibration."""

from collections.abc import Callable

import torch

from zoo.converters.quantize.decoder import Decoder
from zoo.errors import CheckFailed

_CACHE_BYTES = 768 << 20


def sampled(
    model: Decoder, starts: torch.Tensor, length: int, generator: torch.Generator, advance: Callable[[float], None]
) -> torch.Tensor:
    """A text for each row of `starts`, at a temperature of 1."""
    settings = model.settings
    per_text = 8 * settings.blocks * settings.key_heads * settings.head_size * length
    texts = []
    for ids in starts.to(model.device).tensor_split(min(len(starts), -(-len(starts) * per_text // _CACHE_BYTES))):
        model.kv_cache, model.cache_length = {}, length
        for at in range(length - 1):
            states = model.last_states(ids[:, at : at + 1], at)
            if at + 1 == ids.shape[1]:
                logits = model.linear(model.head, states)[:, 0]
                sums = logits.softmax(-1).cumsum(-1)
                if not sums[:, -1].isfinite().all():
                    raise CheckFailed("the source's own logits are not finite, so it can't be calibrated")
                drawn = torch.searchsorted(
                    sums, torch.rand(len(ids), 1, generator=generator).to(sums.device) * sums[:, -1:]
                )
                ids = torch.cat([ids, drawn.clamp(max=settings.vocabulary - 1)], 1)
            advance(len(ids))
        texts.append(ids.cpu())
    model.kv_cache = None
    return torch.cat(texts)
