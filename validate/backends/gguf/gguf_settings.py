"""A GGUF file's settings, as llama.cpp takes them, against the model's config."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from zoo.errors import BadInput
from zoo.models.gguf import rotary
from zoo.models.gguf.settings import WINDOW, NotComputed, Settings, of_config, of_metadata, own_keys, window_of
from zoo.tasks.media.text import most_positions
from zoo.validate.backends.gguf.runtime import GgufFile
from zoo.validate.core.findings import Fault, Finding, Gap, Measurement
from zoo.validate.core.metrics import Errors, broken, fault
from zoo.validate.settings.config import differing, flattened, of_the_context

_LENGTH = "context_length"
# Keys that a file may lack, with the value that llama.cpp then takes.
_NEUTRAL = {"attention.causal": True, "expert_count": 0, "expert_used_count": 0, "final_logit_softcapping": 0.0}
_UNSTATED = {"rope.freq_base_swa": 10000.0, "residual_scale": 1.0, "embedding_scale": 1.0}
_WITHOUT_EFFECT = ("rope.scaling.finetuned",)
# In any architecture: a key that must have one of the values of the config's settings with such a name.
_COMMON = {
    r"attention\.layer_norm(_rms)?_epsilon": "(^|_)eps",
    r"rope\.freq_base(_swa)?": "rope.*theta|rope_local_base_freq",
    "expert_used_count": "num_experts_per_tok$",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    r"attention\.clamp_kqv": "clip_qkv",
}
_FREQUENCIES = 1e-6  # The file has float32.


def check(config: Any, file: GgufFile) -> Iterator[Finding]:
    metadata = file.metadata.values
    try:
        ours = of_config(config.to_dict(), [])
    except NotComputed as error:
        yield Fault("weights", "settings", str(error).rstrip("."))
        return
    except BadInput as error:
        yield from _of_any_architecture(config.get_text_config(), file)
        yield Gap.of("the file's other settings", [""] * (not file.engine), str(error).rstrip("."))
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
    wanted, found = _NEUTRAL | _plain(ours), _NEUTRAL | _UNSTATED | _plain(theirs) | own
    errors = {key: differing(value, found.get(key)) for key, value in wanted.items() if key != _LENGTH}
    errors |= ({} if WINDOW in wanted else _of_the_window(ours, theirs, own)) | _of_the_rotation(ours, theirs)
    named = {key if key in rotary.TENSORS else f"{name}.{key}": error for key, error in errors.items()}
    yield Measurement("weights", "settings", named)
    unknown = own.keys() - {*wanted, *rotary.FILE_KEYS, *_WITHOUT_EFFECT, WINDOW}
    if not file.engine:  # Otherwise they show in its run.
        yield Gap.of("settings", sorted(f"{name}.{key}" for key in unknown), "zoo does not know what they do")
    # Past a window that llama.cpp ignores, the file would not be the model.
    yield from of_the_context(f"{name}.{_LENGTH}", min(ours.context, ours.window or ours.context), theirs.context)


def _of_any_architecture(config: Any, file: GgufFile) -> Iterator[Finding]:
    """Those that a short text may not show. llama.cpp's run judges the others."""
    name, own = file.metadata.values["general.architecture"], own_keys(file.metadata.values)
    stated, errors = dict(flattened(settings := config.to_dict())), {}
    if stated.get("rope_parameters.rope_type") == "dynamic":  # Converters work that into the base.
        stated = {key: value for key, value in stated.items() if "theta" not in key}
    for pattern, names in _COMMON.items():
        values = [value for key, value in stated.items() if re.search(names, key) and type(value) in (int, float)]
        for key in (key for key in own if values and re.fullmatch(pattern, key)):
            errors[f"{name}.{key}"] = min(differing(value, own[key]) for value in values)
    for tensor, key in ((rotary.SHORT, "short_factor"), (rotary.LONG, "long_factor")):
        if factors := stated.get(f"rope_parameters.{key}"):
            errors[tensor] = differing(list(factors), list(file.slowdowns.get(tensor, ())))
    is_two_way = settings.get("use_bidirectional_attention")  # The two count such a window differently.
    length, longest, window = own.get(_LENGTH), most_positions(config), window_of(settings)
    if file.engine and isinstance(length, int) and window and window < length and not is_two_way:
        applied, ignored = file.engine.window(), f"llama.cpp ignores the model's sliding window of {window} tokens"
        errors[f"{name}.{WINDOW}"] = differing(window, applied) if applied else broken(ignored)
    yield from [Measurement("weights", "settings", errors)] * bool(errors)
    if longest and isinstance(length, int):
        yield from of_the_context(f"{name}.{_LENGTH}", longest, length)


def _plain(settings: Settings) -> dict[str, Any]:
    return own_keys(replace(settings, rotary=None).metadata() | {"general.architecture": settings.architecture.name})


def _of_the_window(ours: Settings, theirs: Settings, own: Mapping[str, Any]) -> Errors:
    stated = own.get(WINDOW) or None
    if (
        stated is not None
        and stated != ours.window
        and (ours.window or not isinstance(stated, int) or stated < ours.context)
    ):
        return {WINDOW: differing(ours.window, stated)}
    ignored = (
        f"it is {theirs.context}, but the model has a sliding window of {ours.window} tokens, "
        f"which llama.cpp's {ours.architecture.name} ignores"
    )
    return {_LENGTH: fault(ignored if ours.window and theirs.context > ours.window else None)}


def _of_the_rotation(ours: Settings, theirs: Settings) -> Errors:
    """The frequencies decide, as there are several ways to say the same. The settings explain."""
    wanted, found, size = ours.rotary, theirs.rotary, ours.turned
    if wanted is None or found is None:
        return {}
    for name, values in found.slowdowns.items():
        if len(values) != size // 2 or not all(0 < value < math.inf for value in values):
            return {name: broken(f"it is not {size // 2} positive numbers")}
    ranges = [(wanted.frequencies(size, one), found.frequencies(size, one)) for one in (rotary.SHORT, rotary.LONG)]
    switches_alike = rotary.LONG not in wanted.slowdowns or wanted.original_length == found.original_length
    if switches_alike and all(all(map(_are_close, *pair)) for pair in ranges):
        return {"rope": 0.0}
    errors = {
        "rope.freq_base": differing(wanted.base, found.base),
        "rope.scaling.type": differing(wanted.scaling, found.scaling),
        "rope.scaling.factor": differing(wanted.factor, found.factor),
        "rope.scaling.attn_factor": differing(wanted.gain, found.gain),
    }
    if wanted.has_two_ranges:
        errors["rope.scaling.original_context_length"] = differing(wanted.original_length, found.original_length)
    if not any(errors.values()):
        errors[next(iter({**wanted.slowdowns, **found.slowdowns}), rotary.FACTORS)] = broken(
            "they are not the model's rotary factors" if found.slowdowns else "the model's rotary factors are left out"
        )
    return errors


def _are_close(one: Any, other: Any) -> bool:
    return bool(np.allclose(one, other, rtol=_FREQUENCIES, atol=0))
