"""Text that a model writes for its own calibration."""

from collections.abc import Callable

import torch

from zoo.converters.quantize.language_model import LanguageModel
from zoo.errors import CheckFailed
from zoo.models.gguf.settings import Settings
from zoo.tasks.decoding import cache_keyword

_CACHE_BYTES = 512 << 20


def sampled(
    model: LanguageModel,
    settings: Settings,
    starts: torch.Tensor,
    length: int,
    generator: torch.Generator,
    advance: Callable[[float], None],
) -> torch.Tensor:
    """A text for each row of `starts`, at a temperature of 1."""
    per_text = 8 * settings.blocks * settings.key_heads * settings.head_size * length
    texts, keyword = [], str(cache_keyword(model.module))
    for ids in starts.to(model.device).tensor_split(min(len(starts), -(-len(starts) * per_text // _CACHE_BYTES))):
        cache, new = None, ids
        while ids.shape[1] < length:
            result = model.module(input_ids=new, use_cache=True, logits_to_keep=1, **{keyword: cache})
            cache, sums = (
                result[keyword if keyword in result else "past_key_values"],
                result.logits[:, -1].softmax(-1).cumsum(-1),
            )
            if not sums[:, -1].isfinite().all():
                raise CheckFailed("the source's own logits are not finite, so it can't be calibrated")
            drawn = torch.searchsorted(
                sums, torch.rand(len(ids), 1, generator=generator).to(sums.device) * sums[:, -1:]
            )
            new = drawn.clamp(max=settings.vocabulary - 1)
            ids = torch.cat([ids, new], 1)
            advance(len(ids))
        texts.append(ids.cpu())
    return torch.cat(texts)
