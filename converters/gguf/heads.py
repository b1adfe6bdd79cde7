"""llama.cpp rounds a K type's inputs to 8 bits in runs of 256, and one outlier then wipes out its whole run."""

from collections.abc import Mapping

import numpy as np
import torch

from zoo.converters.gguf.storage import block_length, head_in
from zoo.converters.quantize.language_model import LanguageModel, Matrix
from zoo.tasks.figures import KL
from zoo.tasks.tokens import token_scores

_INSTEAD, _TOKENS = "Q8_0", 64
_WORTH_ITS_SIZE = 0.05  # nats. Four bits in all other matrices lose about as much.


@torch.no_grad()
def type_for_outliers(
    model: LanguageModel, types: Mapping[str, str], ids: np.ndarray, notes: list[str]
) -> dict[str, str]:
    """Another type for the head, where the model's last states have such outliers, as GPT-2's do."""
    name, head = head_in(types), Matrix(model, model.head)
    if not types[name].endswith("_K"):
        return {}
    states = model.last_states(torch.from_numpy(ids[:, :_TOKENS]))
    exact, everywhere = model.product(head, states), torch.ones(states.shape[:2], dtype=torch.bool)
    rounded = (model.product(head, _in_8_bits(states, block_length(kind))) for kind in (types[name], _INSTEAD))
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
