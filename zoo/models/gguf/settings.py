"""A model's sizes and constants: from its config, to a GGUF file's metadata, and back."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from zoo.checkpoints.checkpoint import listing
from zoo.checkpoints.huggingface.configs import Config
from zoo.errors import BadInput, blaming
from zoo.models.gguf import rotary
from zoo.models.gguf.architectures import BIAS_SETTINGS, Architecture, architecture_of
from zoo.models.gguf.rotary import Rotary

_KEYS = {
    "blocks": "block_count",
    "context": "context_length",
    "width": "embedding_length",
    "inner_width": "feed_forward_length",
    "heads": "attention.head_count",
    "key_heads": "attention.head_count_kv",
    "head_size": "attention.key_length",
    "vocabulary": "vocab_size",
}
_TURNED, WINDOW = "rope.dimension_count", "attention.sliding_window"
# They are about training, loading or other heads, or are applied elsewhere.
_WITHOUT_EFFECT = re.compile(
    r"_.*|.*(dropout|pdrop|_token_id|dtype|_version|_config)|summary_.*|architectures|model_type|use_cache|n_ctx"
    r"|initializer_range|pretraining_tp|id2label|label2id|task_specific_params|reorder_and_upcast_attn"
    r"|rope_.*|partial_rotary_factor|original_max_position_embeddings|head_dim|num_experts|sliding_window_pattern"
)


class NotComputed(BadInput):
    """The config asks for something that no GGUF file of its architecture does."""


@dataclass(frozen=True)
class Settings:
    architecture: Architecture
    blocks: int
    context: int
    width: int
    inner_width: int
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int
    epsilon: float
    rotary: Rotary | None
    biased: tuple[str, ...]
    tied: bool
    window: int | None = None  # of attention, where it is shorter than the context. llama.cpp applies none here.
    turned: int = 0  # how many of a head's values
    more: Mapping[str, Any] = field(default_factory=dict)

    def metadata(self) -> dict[str, Any]:
        own = {key: getattr(self, name) for name, key in _KEYS.items()}
        own |= {"attention.value_length": self.head_size, _epsilon_key(self.architecture): self.epsilon}
        own |= (self.rotary.metadata() if self.rotary else {}) | ({_TURNED: self.turned} if self.turned else {})
        own |= self.more
        return {f"{self.architecture.name}.{key}": value for key, value in own.items()}


def own_keys(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The architecture's settings, without its name. Some may be given for each block."""
    prefix = f"{metadata['general.architecture']}."
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    return {
        key: value[0] if isinstance(value, list) and value and value.count(value[0]) == len(value) else value
        for key, value in own.items()
    }


def of_metadata(architecture: Architecture, metadata: Mapping[str, Any], slowdowns: Mapping[str, Any]) -> Settings:
    """As llama.cpp would take them. It finds biases and a head by their tensors."""
    own = own_keys(metadata)

    def number(key: str, otherwise: float | None = None) -> Any:
        value = own.get(key, otherwise)
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise BadInput(f"{architecture.name}.{key} is {'missing' if value is None else repr(value)[:60]}")
        return value

    heads, tokens = number(_KEYS["heads"]), metadata.get("tokenizer.ggml.tokens")
    defaults = {"key_heads": heads, "head_size": number(_KEYS["width"]) // (heads or 1)}
    defaults["vocabulary"] = len(tokens) if isinstance(tokens, list) else None
    sizes = {name: number(key, defaults.get(name)) for name, key in _KEYS.items()}
    turning = Rotary.of_metadata(own, number, sizes["context"], slowdowns) if architecture.rotations else None
    epsilon, turned = number(_epsilon_key(architecture)), number(_TURNED, sizes["head_size"]) if turning else 0
    return Settings(architecture, **sizes, epsilon=epsilon, rotary=turning, biased=(), tied=False, turned=turned)


def of_config(config: Config, notes: list[str]) -> Settings:
    row = architecture_of(config)
    given, known = _completed(config)
    given |= {usual: given[own] for usual, own in row.spellings.items()}

    def size(key: str, otherwise: int | None = None) -> int:
        value = otherwise if given.get(key) is None else given[key]
        if type(value) is not int or not 0 < value < 2**32:
            raise BadInput(f"the config's {row.spellings.get(key, key)} is {value!r}, and not a positive integer.")
        return value

    width, heads, context = size("hidden_size"), size("num_attention_heads"), size("max_position_embeddings")
    head_size, key_heads = size("head_dim", width // heads), size("num_key_value_heads", heads)
    for key, allowed in row.fixed.items():
        if given.get(key, allowed[0]) not in allowed:
            raise NotComputed(f"the config has {key}={given[key]!r}, which llama.cpp's {row.name} does not compute.")
    for key, value in row.assumed(given).items():
        if given.get(key) not in (None, value):
            raise BadInput(f"the config has {key}={given[key]!r}, where llama.cpp's {row.name} has {value!r}.")
    if heads % key_heads or (head_size % 2 if row.rotations else width % heads):
        raise BadInput(f"the config's {heads} heads of size {head_size}, with {key_heads} for keys, do not fit.")
    if not isinstance(given["rms_norm_eps"], int | float):
        raise BadInput(f"the config's norm epsilon is {given['rms_norm_eps']!r}, and not a number.")
    turning, turned = rotary.rotary_of(given, head_size, context, row.rotations) if row.rotations else (None, 0)
    more, biased = row.more(given), (layers for key, layers in BIAS_SETTINGS.items() if key in known and given[key])
    window = size("sliding_window", context) if "sliding_window" in known and window_of(given) else context
    if unused := [
        key
        for key, value in config.items()
        if value and key not in (*known, *row.fixed, *row.spellings) and not _WITHOUT_EFFECT.fullmatch(key)
    ]:
        notes.append(f"left out settings that {row.model_class} does not have: {listing(unused, 12)}")
    return Settings(
        row,
        size("num_hidden_layers"),
        context,
        width,
        size("intermediate_size", 4 * width),
        heads,
        key_heads,
        head_size,
        size("vocab_size"),
        float(given["rms_norm_eps"]),
        turning,
        (*row.biased, *(layer for layers in biased for layer in layers)),
        bool(given["tie_word_embeddings"]),
        window if window < context and WINDOW not in more else None,
        turned,
        more,
    )


def window_of(config: Config) -> int | None:
    """If some layer has one."""
    slides = "sliding_attention" in (config.get("layer_types") or ["sliding_attention"])
    return config.get("sliding_window") if slides and config.get("use_sliding_window", True) else None


def _completed(config: Config) -> tuple[Config, set[str]]:
    """With transformers' defaults and today's names, and the settings that its class has."""
    from zoo.models.transformers_models import quiet, transformers, without_kernels

    kind = transformers.CONFIG_MAPPING[config["model_type"]]
    with quiet(), blaming("transformers does not take the config"):
        return kind.from_dict(without_kernels(config)).to_dict(), set(kind().to_dict())


def _epsilon_key(architecture: Architecture) -> str:
    return "attention.layer_norm_epsilon" if architecture.centres else "attention.layer_norm_rms_epsilon"
