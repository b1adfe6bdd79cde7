"""The candidate's own config against the model's. A wrong setting may move the outputs too little to be seen."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from zoo.validate.core.findings import Finding, Measurement, Note
from zoo.validate.core.metrics import Errors, broken, fault

# These change nothing that a loaded model computes in inference. Ties and sizes show in the weights.
_HARMLESS = re.compile(
    r"_\w*|\w*(dropout|pdrop|layerdrop|drop_path|_token_id|_token_ids|suppress_tokens|_loss_coef|_implementation)\w*"
    r"|(torch_)?dtype|transformers\w*_(version|config)|architectures|model_type|auto_map|use_cache|return_dict|output_\w+"
    r"|init\w*_(range|std|factor)|id2label|label2id|problem_type|finetuning_task|task_specific_params|tokenizer_class"
    r"|tie_word_embeddings|quantization_config|chunk_size_feed_forward|pretraining_tp|gradient_checkpointing"
    r"|apply_spec_augment|mask_(time|feature)_\w+|forced_decoder_ids|max_window_layers|use_sliding_window|is_llama_config"
)
_LENGTHS = ("max_position_embeddings", "n_positions")
_SAME_FUNCTION = dict.fromkeys(("gelu_new", "gelu_fast", "gelu_python_tanh", "gelu_accurate"), "gelu_pytorch_tanh")
_SAME_FUNCTION |= {"swish": "silu", "gelu_python": "gelu"}


def check(module: Any, candidate: Any, is_a_folder: bool = False) -> Iterator[Finding]:
    if not hasattr(reference := getattr(module, "config", None), "to_dict"):
        return
    yield Measurement("weights", "settings", compared(reference, candidate, is_a_folder) or {"config": 0.0})
    ours, theirs = _settings(reference), _settings(candidate)
    for name in (name for name in sorted(ours.keys() & theirs.keys()) if name.endswith(_LENGTHS)):
        yield from of_the_context(name, ours[name] or 0, theirs[name] or 0)


def of_the_context(name: str, wanted: int, found: int) -> Iterator[Finding]:
    """A longer one changes no text that the model takes."""
    if found < wanted:
        yield Measurement("weights", "context length", {name: differing(wanted, found)})
    elif found > wanted:
        yield Note(f"the candidate takes longer texts: {name} is {found:,}, and the model's is {wanted:,}")


def compared(reference: Any, candidate: Any, is_a_folder: bool = False) -> Errors:
    """By setting. A module's own code says which count, and a folder's is chosen by its model_type."""
    ours, theirs = _settings(reference), _settings(candidate)
    scales = any(name.endswith("rope_type") and kind != "default" for name, kind in (ours | theirs).items())
    is_another_class = is_a_folder and type(reference) is not type(candidate)
    errors: Errors = {}
    for name in sorted(ours.keys() | theirs.keys()):
        one, other = ours.get(name), theirs.get(name)
        counts = (
            (name in ours and name in theirs) or "rope_parameters." in name or (is_another_class and (one or other))
        )
        if counts and (scales or not name.endswith(_LENGTHS)):
            errors[name] = differing(one, other)
    if is_a_folder and (named := next(iter(getattr(candidate, "architectures", None) or ()), None)):
        from zoo.models.transformers_models import transformers

        its_config = getattr(getattr(transformers, str(named), None), "config_class", None)
        fits = its_config is type(candidate) or [named] == getattr(reference, "architectures", None)
        errors["architectures"] = fault(
            None if fits else f"{named} is no class of the model_type {candidate.model_type}"
        )
    return errors


def differing(wanted: Any, found: Any) -> float:
    return 0.0 if _same(wanted, found) else broken(f"it is {_shown(found)}, and the model's is {_shown(wanted)}")


def _settings(config: Any) -> dict[str, Any]:
    known, flat = _declared(config), dict[str, Any]()
    for name, value in config.to_dict().items():
        if hasattr(inner := getattr(config, name, None), "to_dict") and not _HARMLESS.fullmatch(name):
            flat |= {f"{name}.{key}": held for key, held in _settings(inner).items()}
        elif (name in known or name == "rope_parameters") and not _HARMLESS.fullmatch(name):
            flat |= dict(_flattened(name, value))
    if (flat.get("sliding_window") or 0) >= (getattr(config, "max_position_embeddings", None) or math.inf):
        flat["sliding_window"] = None
    return flat


def _declared(config: Any) -> set[str]:
    try:
        return set(type(config)().to_dict()) | set(getattr(config, "__dataclass_fields__", ()))
    except (TypeError, ValueError):  # It has no defaults, as when it joins two other configs.
        return set(config.to_dict())


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, Mapping):
        yield name, _SAME_FUNCTION.get(value, value) if isinstance(value, str) else value
        return
    for key, member in value.items():
        if key != "type" and (key, member) != ("partial_rotary_factor", 1):  # an older name, and a default
            yield from _flattened(f"{name}.{key}", member)


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, int | float) and isinstance(other, int | float):
        return one == other or (float in (type(one), type(other)) and math.isclose(one, other, rel_tol=2e-7))
    return bool(one == other)


def _shown(value: Any) -> str:
    return "not set" if value is None else repr(float(f"{value:.7g}") if isinstance(value, float) else value)[:60]
