"""A GGUF file's settings, as llama.cpp takes them, against the model's config."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from zoo.errors import BadInput
from zoo.models.gguf import rotary
from zoo.models.gguf.settings import NotComputed, Settings, of_config, of_metadata, own_keys
from zoo.validate.backends.gguf.runtime import GgufFile
from zoo.validate.core.findings import Fault, Finding, Gap, Measurement
from zoo.validate.core.metrics import Errors, broken, fault
from zoo.validate.settings.config import differing, of_the_context

_WINDOW, _LENGTH = "attention.sliding_window", "context_length"
# Keys that zoo does not write, with the value at which they change nothing.
_NEUTRAL = {"attention.causal": True, "rope.scaling.attn_factor": 1.0, "expert_count": 0, "expert_used_count": 0}
_WITHOUT_EFFECT = ("rope.scaling.finetuned",)
_FREQUENCIES = 1e-6  # The file has float32.


def check(config: Any, file: GgufFile) -> Iterator[Finding]:
    metadata = file.metadata.values
    try:
        ours = of_config(config.to_dict(), [])
    except NotComputed as error:
        yield Fault("weights", "settings", str(error).rstrip("."))
        return
    except BadInput as error:
        yield Gap.whole("the file's settings", str(error).rstrip("."))
        return
    name = ours.architecture.name
    if error_of_name := differing(name, metadata["general.architecture"]):
        yield Measurement("weights", "settings", {"general.architecture": error_of_name})
        return
    try:
        theirs = of_metadata(ours.architecture, metadata, file.slowdowns)
    except BadInput as error:
        yield Fault("weights", "settings", str(error))
        return
    own = own_keys(metadata)
    wanted, found = _plain(ours) | _NEUTRAL, _plain(theirs) | _NEUTRAL
    if ours.rotary:
        wanted["rope.dimension_count"], found["rope.dimension_count"] = ours.head_size, theirs.head_size
    errors = {key: differing(value, own.get(key, found[key])) for key, value in wanted.items() if key != _LENGTH}
    errors |= _of_the_window(ours, theirs, own) | _of_the_rotation(ours, theirs)
    named = {key if key == rotary.FACTORS else f"{name}.{key}": error for key, error in errors.items()}
    yield Measurement("weights", "settings", named)
    unknown = own.keys() - {*wanted, *rotary.FILE_KEYS, *_WITHOUT_EFFECT, _WINDOW}
    yield Gap.of("settings", sorted(f"{name}.{key}" for key in unknown), "zoo does not know what they do")
    # Past a window that llama.cpp ignores, the file would not be the model.
    yield from of_the_context(f"{name}.{_LENGTH}", min(ours.context, ours.window or ours.context), theirs.context)


def _plain(settings: Settings) -> dict[str, Any]:
    return own_keys(replace(settings, rotary=None).metadata() | {"general.architecture": settings.architecture.name})


def _of_the_window(ours: Settings, theirs: Settings, own: Mapping[str, Any]) -> Errors:
    stated = own.get(_WINDOW) or None
    if (
        stated is not None
        and stated != ours.window
        and (ours.window or not isinstance(stated, int) or stated < ours.context)
    ):
        return {_WINDOW: differing(ours.window, stated)}
    ignored = (
        f"it is {theirs.context}, but the model has a sliding window of {ours.window} tokens, "
        f"which llama.cpp's {ours.architecture.name} ignores"
    )
    return {_LENGTH: fault(ignored if ours.window and theirs.context > ours.window else None)}


def _of_the_rotation(ours: Settings, theirs: Settings) -> Errors:
    """The frequencies decide, as there are several ways to say the same. The settings explain."""
    wanted, found, size = ours.rotary, theirs.rotary, ours.head_size
    if wanted is None or found is None:
        return {}
    if len(found.slowdowns) not in (0, size // 2) or not all(0 < value < math.inf for value in found.slowdowns):
        return {rotary.FACTORS: broken(f"it is not {size // 2} positive numbers")}
    if all(map(_are_close, wanted.frequencies(size), found.frequencies(size))):
        return {"rope": 0.0}
    errors = {
        "rope.freq_base": differing(wanted.base, found.base),
        "rope.scaling.type": differing(wanted.scaling, found.scaling),
        "rope.scaling.factor": differing(wanted.factor, found.factor),
    }
    if wanted.scaling == "yarn":
        errors["rope.scaling.original_context_length"] = differing(wanted.original_length, found.original_length)
    if not any(errors.values()):
        errors[rotary.FACTORS] = broken(
            "they are not the model's rotary factors" if found.slowdowns else "the model's rotary factors are left out"
        )
    return errors


def _are_close(one: Any, other: Any) -> bool:
    return bool(np.allclose(one, other, rtol=_FREQUENCIES, atol=0))
