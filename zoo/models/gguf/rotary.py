"""Rotary positions: their settings in a config and in a GGUF file, and the angles that follow."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from zoo.checkpoints.huggingface.configs import Config
from zoo.errors import BadInput

KEYS = ("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor", "original_max_position_embeddings")
FACTORS = "rope_freqs.weight"
_FACTOR, _OLD_FACTOR = "rope.scaling.factor", "rope.scale_linear"
FILE_KEYS = ("rope.freq_base", "rope.scaling.type", _FACTOR, _OLD_FACTOR, "rope.scaling.original_context_length")
_ORIGINAL = "original_max_position_embeddings"
_PARAMETERS = {
    "default": (),
    "linear": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
}
_FAST_TURNS, _SLOW_TURNS = 32, 1  # YaRN scales what turns less often than this within the original length.
_AS_LLAMA_CPP = {"partial_rotary_factor": 1, "beta_fast": _FAST_TURNS, "beta_slow": _SLOW_TURNS, "truncate": True}


@dataclass(frozen=True)
class Rotary:
    base: float
    scaling: str = "none"
    factor: float = 1.0
    original_length: int = 0
    slowdowns: tuple[float, ...] = ()  # one for each frequency

    def metadata(self, size: int) -> dict[str, Any]:
        scaled = {"rope.scaling.type": self.scaling, _FACTOR: self.factor}
        return (
            {"rope.freq_base": self.base, "rope.dimension_count": size}
            | (scaled if self.scaling != "none" else {})
            | ({"rope.scaling.original_context_length": self.original_length} if self.scaling == "yarn" else {})
        )

    @classmethod
    def of_metadata(
        cls, own: Mapping[str, Any], number: Callable[..., Any], context: int, slowdowns: tuple[float, ...]
    ) -> "Rotary":
        """With llama.cpp's defaults. `number` gives a key's value, or else its second argument."""
        kind, factor = own.get("rope.scaling.type", "linear"), number(_FACTOR, number(_OLD_FACTOR, 0)) or 1.0
        if kind not in ("none", "linear", "yarn"):
            raise BadInput(f"its rotary scaling is {kind!r}")
        if not (base := number("rope.freq_base", 10000.0)) > 1:
            raise BadInput(f"its rotary base is {base}")
        if kind == "none" or factor == 1:
            return cls(base, slowdowns=slowdowns)
        return cls(base, kind, factor, number("rope.scaling.original_context_length", 0) or context, slowdowns)

    def frequencies(self, size: int) -> tuple[np.ndarray, float]:
        """In radians for each position, and the gain of the rotation."""
        frequencies = _frequencies(self.base, size) / (self.slowdowns or 1.0)
        scaled, gain = np.ones(size // 2), 1.0
        if self.scaling == "yarn":
            fast, slow = (
                size * math.log(self.original_length / (2 * math.pi * turns)) / (2 * math.log(self.base))
                for turns in (_FAST_TURNS, _SLOW_TURNS)
            )
            first, last = max(math.floor(fast), 0), min(math.ceil(slow), size - 1)
            scaled = np.clip((np.arange(size // 2) - first) / max(last - first, 1e-3), 0, 1)
            gain = 1 + 0.1 * math.log(self.factor)
        return frequencies * (1 - scaled + scaled / self.factor), gain

    def turns(self, size: int, start: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The cosines and sines, by position and frequency."""
        frequencies, gain = self.frequencies(size)
        angles = np.outer(np.arange(start, start + count), frequencies)
        return (gain * np.cos(angles)).astype(np.float32), (gain * np.sin(angles)).astype(np.float32)


def rotary_of(config: Config, size: int, length: int, allowed: Collection[str]) -> Rotary:
    table = config.get("rope_scaling") or config.get("rope_parameters") or {}
    outer = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key) is not None}
    given = outer | {key: value for key, value in table.items() if value is not None}
    kind = given.get("rope_type", given.get("type", "default"))
    if kind not in allowed:
        raise BadInput(
            f"zoo can't express the rotary scaling {kind!r} in this model's GGUF: only {', '.join(allowed)}."
        )
    for key in given.keys() - {"rope_type", "type", "rope_theta", _ORIGINAL, *_PARAMETERS[kind]}:
        if given[key] != _AS_LLAMA_CPP.get(key):
            raise BadInput(f"zoo can't express the rotary setting {key}={given[key]!r} in GGUF.")
    given = (
        {"rope_theta": 10000.0, _ORIGINAL: length}
        | given
        | {key: config[key] for key in [_ORIGINAL] if config.get(key)}
    )
    for key in ("rope_theta", _ORIGINAL, *_PARAMETERS[kind]):
        if not isinstance(given.get(key), int | float) or not 0 < given[key] < math.inf:
            raise BadInput(f"the config's rotary setting {key} is {given.get(key)!r}, and not a positive number.")
    base = float(given["rope_theta"])
    if kind == "default":
        return Rotary(base)
    if given["factor"] < 1:
        raise BadInput(f"zoo can't express the rotary setting factor={given['factor']!r} in GGUF.")
    if kind != "llama3":
        return Rotary(base, kind, float(given["factor"]), int(given[_ORIGINAL]))
    turns = _frequencies(base, size) * given[_ORIGINAL] / (2 * math.pi)
    kept = np.interp(turns, (given["low_freq_factor"], given["high_freq_factor"]), (0, 1))
    return Rotary(base, slowdowns=tuple(1 / (kept + (1 - kept) / given["factor"])))


def _frequencies(base: float, size: int) -> np.ndarray:
    return base ** -(np.arange(0, size, 2) / size)
