"""The candidate's own config against the model's. A wrong setting may move the outputs too little to be seen."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from zoo.checkpoints.checkpoint import listing
from zoo.validate.case import Case
from zoo.validate.ledger import Finding
from zoo.validate.metrics import Errors, broken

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


def check(case: Case) -> Iterator[Finding]:
    if case.candidate.config is None or not hasattr(case.task.config, "to_dict"):
        return
    errors, remarks = compared(case.task.config, case.candidate.config)
    yield Finding.measured("weights", "settings", errors, 0.0)
    if remarks:
        yield Finding(note=f"the candidate's config takes texts of another length: {listing(remarks)}")


def compared(reference: Any, candidate: Any) -> tuple[Errors, list[str]]:
    """By setting. Only those that both classes know count: a model reads no others."""
    ours, theirs = _settings(reference), _settings(candidate)
    scales = any(name.endswith("rope_type") and kind != "default" for name, kind in (ours | theirs).items())
    errors: Errors = {}
    remarks = []
    for name in ours.keys() | theirs.keys():
        one, other = ours.get(name), theirs.get(name)
        if not ((name in ours and name in theirs) or "rope_parameters." in name):
            continue
        if name.endswith(_LENGTHS) and not scales and one != other:
            remarks.append(f"{name} is {other}, not {one}")
        else:
            errors[name] = differing(one, other)
    return dict(sorted(errors.items())), remarks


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
