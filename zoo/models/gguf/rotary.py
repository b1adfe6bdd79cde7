"""Rotary positions: their settings in a config and in a GGUF file, and the angles that follow."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from zoo.checkpoints.huggingface.configs import Config
from zoo.errors import BadInput

FACTORS, SHORT, LONG = TENSORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
_FACTOR, _OLD_FACTOR, _GAIN = "rope.scaling.factor", "rope.scale_linear", "rope.scaling.attn_factor"
_LENGTH = "rope.scaling.original_context_length"
FILE_KEYS = ("rope.freq_base", "rope.scaling.type", _FACTOR, _OLD_FACTOR, _LENGTH, _GAIN)
_ORIGINAL = "original_max_position_embeddings"
_PARAMETERS = {
    "default": (),
    "linear": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": (),
}
_OF_LONGROPE = ("short_factor", "long_factor", "factor", "attention_factor")
_FAST_TURNS, _SLOW_TURNS = 32, 1  # YaRN scales what turns less often than this within the original length.
_AS_LLAMA_CPP = {"partial_rotary_factor": 1, "beta_fast": _FAST_TURNS, "beta_slow": _SLOW_TURNS, "truncate": True}


@dataclass(frozen=True)
class Rotary:
    base: float
    scaling: str = "none"
    factor: float = 1.0
    original_length: int = 0
    slowdowns: Mapping[str, tuple[float, ...]] = field(default_factory=dict)  # by tensor, one for each frequency
    gain: float = 1.0

    def metadata(self) -> dict[str, Any]:
        scaled = {"rope.scaling.type": self.scaling, _FACTOR: self.factor}
        return (
            {"rope.freq_base": self.base}
            | (scaled if self.scaling != "none" else {})
            | ({_LENGTH: self.original_length} if self.has_two_ranges else {})
            | ({_GAIN: self.gain} if self.gain != 1 else {})
        )

    @property
    def has_two_ranges(self) -> bool:
        return self.scaling == "yarn" or LONG in self.slowdowns

    @classmethod
    def of_metadata(
        cls, own: Mapping[str, Any], number: Callable[..., Any], context: int, slowdowns: Mapping[str, Any]
    ) -> "Rotary":
        """With llama.cpp's defaults. `number` gives a key's value, or else its second argument."""
        kind, factor = own.get("rope.scaling.type", "linear"), number(_FACTOR, number(_OLD_FACTOR, 0)) or 1.0
        if kind not in ("none", "linear", "yarn", "longrope"):
            raise BadInput(f"its rotary scaling is {kind!r}")
        if not (base := number("rope.freq_base", 10000.0)) > 1:
            raise BadInput(f"its rotary base is {base}")
        kind, factor = ("none", 1.0) if kind == "none" or factor == 1 else (kind, factor)
        return cls(base, kind, factor, number(_LENGTH, 0) or context, slowdowns, number(_GAIN, 1.0))

    def frequencies(self, size: int, tensor: str) -> tuple[np.ndarray, float]:
        """In radians for each position, and the gain of the rotation. `tensor` is SHORT or LONG."""
        frequencies = _frequencies(self.base, size) / self.slowdowns.get(FACTORS, self.slowdowns.get(tensor, 1.0))
        scaled, gain = np.ones(size // 2), 1.0
        if self.scaling == "yarn":
            fast, slow = (
                size * math.log(self.original_length / (2 * math.pi * turns)) / (2 * math.log(self.base))
                for turns in (_FAST_TURNS, _SLOW_TURNS)
            )
            first, last = max(math.floor(fast), 0), min(math.ceil(slow), size - 1)
            scaled = np.clip((np.arange(size // 2) - first) / max(last - first, 1e-3), 0, 1)
            gain = 1 + 0.1 * math.log(self.factor)
        return frequencies * (1 - scaled + scaled / self.factor), gain * self.gain


def rotary_of(config: Config, size: int, length: int, allowed: Collection[str]) -> tuple[Rotary, int]:
    """Of a config as transformers completes it. And how many of a head's values turn."""
    table = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    given = {key: value for key, value in table.items() if value is not None}
    size = int(size * given.pop("partial_rotary_factor", 1)) if "partial" in allowed else size
    return _of_parameters(given, size, config.get(_ORIGINAL), length, set(allowed) - {"partial"}), size


def _of_parameters(given: Config, size: int, original: int | None, length: int, allowed: Collection[str]) -> Rotary:
    kind = given.get("rope_type", "default")
    if kind not in allowed:
        raise BadInput(
            f"zoo can't express the rotary scaling {kind!r} in this model's GGUF: only {', '.join(sorted(allowed))}."
        )
    known = {"rope_type", "type", "rope_theta", _ORIGINAL, *_PARAMETERS[kind], *_OF_LONGROPE * (kind == "longrope")}
    for key in given.keys() - known:
        if given[key] != _AS_LLAMA_CPP.get(key):
            raise BadInput(f"zoo can't express the rotary setting {key}={given[key]!r} in GGUF.")
    given = {_ORIGINAL: length} | given | ({_ORIGINAL: original} if original else {})
    for key in ("rope_theta", _ORIGINAL, *_PARAMETERS[kind]):
        if not isinstance(given.get(key), int | float) or not 0 < given[key] < math.inf:
            raise BadInput(f"the config's rotary setting {key} is {given.get(key)!r}, and not a positive number.")
    base = float(given["rope_theta"])
    if kind == "default":
        return Rotary(base)
    if kind == "longrope":
        growth = math.log(max(given.get("factor", length / given[_ORIGINAL]), 1)) / math.log(given[_ORIGINAL])
        slowdowns = {SHORT: tuple(given["short_factor"]), LONG: tuple(given["long_factor"])}
        return Rotary(
            base, "none", 1.0, given[_ORIGINAL], slowdowns, given.get("attention_factor", (1 + growth) ** 0.5)
        )
    if given["factor"] < 1:
        raise BadInput(f"zoo can't express the rotary setting factor={given['factor']!r} in GGUF.")
    if kind != "llama3":
        return Rotary(base, kind, float(given["factor"]), int(given[_ORIGINAL]))
    turns = _frequencies(base, size) * given[_ORIGINAL] / (2 * math.pi)
    kept = np.interp(turns, (given["low_freq_factor"], given["high_freq_factor"]), (0, 1))
    return Rotary(base, slowdowns={FACTORS: tuple(1 / (kept + (1 - kept) / given["factor"]))})


def _frequencies(base: float, size: int) -> np.ndarray:
    return base ** -(np.arange(0, size, 2) / size)
