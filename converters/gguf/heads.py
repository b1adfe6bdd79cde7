"""llama.cpp rounds a K type's inputs to 8 bits in runs of 256, and one outlier then wipes out its whole run."""

from collections.abc import Mapping

import numpy as np

from zoo.converters.gguf.storage import block_length
from zoo.converters.language.comparing import distance
from zoo.converters.language.decoder import Decoder

_INSTEAD, _TOKENS = "Q8_0", 64
_WORTH_ITS_SIZE = 0.05  # nats. Four bits in all other matrices lose about as much.


def type_for_outliers(source: Decoder, types: Mapping[str, str], ids: np.ndarray, notes: list[str]) -> dict[str, str]:
    """Another type for the head, where the model's last states have such outliers, as GPT-2's do."""
    name, ids = f"{source.head}.weight", ids[:, :_TOKENS]
    if not types[name].endswith("_K"):
        return {}
    states = source.last_states(ids).reshape(ids.size, -1)
    lost, instead = (
        distance(source, source.linear(source.head, _in_8_bits(states, block_length(kind))), ids).kl
        for kind in (types[name], _INSTEAD)
    )
    if not lost - instead > _WORTH_ITS_SIZE:
        return {}
    notes.append(
        f"{name} is {_INSTEAD}: llama.cpp's rounding of its inputs adds a KL of {instead:.2g}, "
        f"and in {types[name]} it would add {lost:.2g}"
    )
    return {name: _INSTEAD}


def _in_8_bits(states: np.ndarray, run: int) -> np.ndarray:
    runs = states.reshape(-1, run)
    steps = np.abs(runs).max(1, keepdims=True).clip(1e-30) / 127
    return np.asarray(np.rint(runs / steps) * steps).reshape(states.shape)
