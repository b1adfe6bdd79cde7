"""Which settings a library can read, by the names in its source. One run would show only the branches that it took."""

import inspect
import re
import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

# Every model leans on these. They name every setting of every model, so only what they take from a config counts.
_SHARED = ("masking_utils", "cache_utils", "modeling_rope_utils", "modeling_layers", "generation.utils")
_FROM_A_CONFIG = re.compile(r"""(?<!generation_)config(?:\.|[\w.()=]*, ["'])(\w+)""")
_OF_GENERATING = ("utils", "logits_process", "stopping_criteria", "candidate_generator")
_FROM_A_GENERATION_CONFIG = re.compile(r"""generat(?:e|ion)_config(?:\.|, ["'])(\w+)""")
_ATTRIBUTE, _WORD = re.compile(r"""[."'](\w+)"""), re.compile(r"\w+")


def read_by_model(module: Any) -> frozenset[str]:
    layers = list(module.modules())
    configs = {type(layer.config) for layer in layers if hasattr(vars(layer).get("config"), "to_dict")}
    own = [kind for kind in {base for layer in layers for base in type(layer).__mro__} if not _is_shared(kind)]
    found = {*read_by(own, _ATTRIBUTE), "is_encoder_decoder", "return_dict"}
    for name in filter(sys.modules.__contains__, (f"transformers.{name}" for name in _SHARED)):
        found |= _names(sys.modules[name], _FROM_A_CONFIG) or set()
    for kind in (base for config in configs for base in config.__mro__ if not _is_shared(base)):
        for getter in (member.fget for member in vars(kind).values() if isinstance(member, property)):
            found |= _names(getter, _ATTRIBUTE) or set()
    if any(_names(inspect.getmodule(kind), _ATTRIBUTE) is None for kind in own):  # Without source, all may be read.
        found |= {name for layer in layers for name in getattr(vars(layer).get("config"), "__dict__", ())}
    return frozenset(found)


def read_in_generating(module: Any) -> frozenset[str]:
    """Of a generation config: by the model's own `generate`, wherever that is written, and by what it calls."""
    kinds = type(module).__mro__
    found = {*read_by(kind for kind in kinds if ".generation_" in kind.__module__)}
    found |= read_by((kind for kind in kinds if not _is_shared(kind)), _FROM_A_GENERATION_CONFIG)
    for name in filter(sys.modules.__contains__, (f"transformers.generation.{name}" for name in _OF_GENERATING)):
        found |= _names(sys.modules[name], _FROM_A_GENERATION_CONFIG) or set()
    return frozenset(found)


def read_by(classes: Iterable[type], pattern: re.Pattern[str] = _WORD) -> frozenset[str]:
    """A processor gets its settings as arguments, so any word may be one."""
    return frozenset(name for kind in classes for name in _names(inspect.getmodule(kind), pattern) or ())


def _is_shared(kind: type) -> bool:
    package, *inner = kind.__module__.split(".")
    return package in ("torch", "builtins", "abc", "typing") or (package == "transformers" and inner[:1] != ["models"])


@cache
def _names(code: Any, pattern: re.Pattern[str]) -> set[str] | None:
    try:
        return set(pattern.findall(inspect.getsource(code)))
    except (OSError, TypeError):
        return None
