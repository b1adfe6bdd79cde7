"""llama.cpp rounds a K type's inputs to 8 bits in runs of 256, and one outlier then wipes out its whole run."""

from collections.abc import Mapping

import numpy as np
import torch

from zoo.converters.gguf.storage import block_length
from zoo.converters.quantize.decoder import Decoder
from zoo.tasks.figures import KL
from zoo.tasks.tokens import token_scores

_INSTEAD, _TOKENS = "Q8_0", 64
_WORTH_ITS_SIZE = 0.05  # nats. Four bits in all other matrices lose about as much.


def type_for_outliers(source: Decoder, types: Mapping[str, str], ids: np.ndarray, notes: list[str]) -> dict[str, str]:
    """Another type for the head, where the model's last states have such outliers, as GPT-2's do."""
    name = f"{source.head}.weight"
    if not types[name].endswith("_K"):
        return {}
    states = source.last_states(torch.from_numpy(ids[:, :_TOKENS]))
    exact, everywhere = source.linear(source.head, states), torch.ones(states.shape[:2], dtype=torch.bool)
    rounded = (source.linear(source.head, _in_8_bits(states, block_length(kind))) for kind in (types[name], _INSTEAD))
    lost, instead = (float(token_scores(logits, exact, everywhere, None)[KL].mean()) for logits in rounded)
    if not lost - instead > _WORTH_ITS_SIZE:
        return {}
    notes.append(
        f"{name} is {_INSTEAD}: llama.cpp's rounding of its inputs adds a KL of {instead:.2g}, "
        f"and in {types[name]} it would add {lost:.2g}"
    )
    return {name: _INSTEAD}


def _in_8_bits(states: torch.Tensor, run: int) -> torch.Tensor:
    runs = states.reshape(-1, run)
    steps = runs.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
    return ((runs / steps).round() * steps).reshape(states.shape)
