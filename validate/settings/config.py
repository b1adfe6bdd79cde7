"""The candidate's own config against the model's. A wrong setting may move the outputs too little to be seen."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from zoo.validate.core.findings import Finding, Measurement, Note
from zoo.validate.core.metrics import Errors, broken, fault
from zoo.validate.settings.reads import read_by_model

# A model's code reads these, and they don't change what it answers. The candidate runs with its own values, too.
_NOT_FOR_THE_ANSWER = re.compile(
    # how it is started and trained
    r"init\w*_(range|std|factor)|(\w+_)?(dropout(_prob|_rate)?|pdrop|layerdrop|drop_path_rate|loss_coef)"
    r"|apply_spec_augment|mask_(time|feature)_\w+|gradient_checkpointing"
    # how it is run, and what more it returns
    r"|_\w*|(torch_)?dtype|use_cache|chunk_size_feed_forward|output_(attentions|hidden_states)|transformers_version"
    # what other checks see: the weights, the labels and the generation config
    r"|tie_word_embeddings|quantization_config|architectures|model_type|id2label|label2id|problem_type"
)
_LENGTHS = ("max_position_embeddings", "n_positions")
_SAME_FUNCTION = dict.fromkeys(("gelu_new", "gelu_fast", "gelu_python_tanh", "gelu_accurate"), "gelu_pytorch_tanh")
_SAME_FUNCTION |= {"swish": "silu", "gelu_python": "gelu"}
_HAS_LABELS = re.compile("Classif|Segment|Detect|QuestionAnswering")


def check(module: Any, candidate: Any, is_a_folder: bool = False, own: Any = None) -> Iterator[Finding]:
    """`own` is the module that the candidate's config builds."""
    if not hasattr(reference := getattr(module, "config", None), "to_dict"):
        return
    file = "config.json: " * is_a_folder
    errors = compared(module, candidate, is_a_folder, own)
    yield Measurement("weights", "settings", {file + name: error for name, error in errors.items()} or {"config": 0.0})
    ours, theirs = _settings(reference), _settings(candidate)
    for name in (name for name in sorted(ours.keys() & theirs.keys()) if name.endswith(_LENGTHS)):
        yield from of_the_context(file + name, ours[name] or 0, theirs[name] or 0)
    if is_a_folder and _HAS_LABELS.search(type(module).__name__):
        wanted, found = (_labels(one, bool(module.config.label2id)) for one in (reference, candidate))
        yield Measurement("weights", "labels", by_key(wanted, found, file))


def of_the_context(name: str, wanted: int, found: int) -> Iterator[Finding]:
    """A longer one changes no text that the model takes."""
    if found < wanted:
        yield Measurement("weights", "context length", {name: differing(wanted, found)})
    elif found > wanted:
        yield Note(f"the candidate takes longer texts: {name} is {found:,}, and the model's is {wanted:,}")


def compared(module: Any, candidate: Any, is_a_folder: bool = False, own: Any = None) -> Errors:
    """By setting, of those that the code reads. A port's code says which it needs, and a folder's model_type does."""
    reference, read = module.config, read_by_model(module) | read_by_model(own or module)
    ours, theirs = _settings(reference), _settings(candidate)
    scales = any(name.endswith("rope_type") and kind != "default" for name, kind in (ours | theirs).items())
    errors: Errors = {}
    if is_a_folder and type(reference) is not type(candidate) and own is None:
        errors["model_type"] = differing(reference.model_type, candidate.model_type)
    for name in sorted(ours.keys() | theirs.keys()):
        one, other, is_rotary = ours.get(name), theirs.get(name), "rope_parameters." in name
        counts = (name in ours and name in theirs) or is_rotary or (is_a_folder and (one or other))
        if counts and (is_rotary or _is_read(reference, name, read)) and (scales or not name.endswith(_LENGTHS)):
            errors[name] = differing(one, other)
    if is_a_folder and (named := candidate.architectures) and named != reference.architectures:
        kind = type(own or module).__name__
        errors["architectures"] = fault(None if named == [kind] else f"it is {named}, and the model is a {kind}")
    return errors


def by_key(wanted: Mapping[str, Any], found: Mapping[str, Any], file: str = "") -> Errors:
    ours, theirs = dict(flattened(wanted)), dict(flattened(found))
    return {file + name: differing(ours.get(name), theirs.get(name)) for name in ours | theirs}


def differing(wanted: Any, found: Any) -> float:
    if _same(wanted, found):
        return 0.0
    if isinstance(wanted, list) and isinstance(found, list) and len(wanted) > 5:
        at = next((at for at, pair in enumerate(zip(wanted, found, strict=False)) if not _same(*pair)), None)
        at = min(len(wanted), len(found)) if at is None else at
        return broken(f"from place {at} it is {_shown(found[at:])}, and the model's is {_shown(wanted[at:])}")
    return broken(f"it is {_shown(found)}, and the model's is {_shown(wanted)}")


def flattened(table: Mapping[Any, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{path}{key}.")
        else:
            yield f"{path}{key}", value


def _is_read(config: Any, path: str, read: frozenset[str]) -> bool:
    name, _, rest = path.partition(".")
    if hasattr(inner := getattr(config, name, None), "to_dict") and rest:
        return _is_read(inner, rest, read)
    return bool(read & {name, *(alias for alias, own in getattr(config, "attribute_map", {}).items() if own == name)})


def _settings(config: Any) -> dict[str, Any]:
    flat: dict[str, Any] = {"is_causal": True}
    if type(heads := getattr(config, "num_attention_heads", None)) is int and heads:
        flat["head_dim"] = getattr(config, "hidden_size", 0) // heads  # What the code takes where a config is silent.
    for name, value in config.to_dict().items():
        if _NOT_FOR_THE_ANSWER.fullmatch(name) or (value is None and name in flat):
            continue
        inner = getattr(config, name, None)
        for key, held in flattened({name: _settings(inner) if hasattr(inner, "to_dict") else value}):
            if not (key.endswith("rope_parameters.type") or (key.endswith("partial_rotary_factor") and held == 1)):
                flat[key] = _SAME_FUNCTION.get(held, held) if isinstance(held, str) else held
    if (flat.get("sliding_window") or 0) >= (getattr(config, "max_position_embeddings", None) or math.inf):
        flat["sliding_window"] = None
    return flat


def _labels(config: Any, needs_numbers: bool) -> dict[str, Any]:
    """problem_type chooses between softmax, sigmoid and neither."""
    names = config.id2label or {}
    numbers = config.label2id or ({} if needs_numbers else {name: number for number, name in names.items()})
    problem = config.problem_type or ("single_label_classification" if len(names) > 1 else None)
    return {"id2label": names, "label2id": {name: str(at) for name, at in numbers.items()}, "problem_type": problem}


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return one == other or (len(one) == len(other) and all(map(_same, one, other)))
    if isinstance(one, int | float) and isinstance(other, int | float):
        return one == other or (float in (type(one), type(other)) and math.isclose(one, other, rel_tol=2e-7))
    return bool(one == other)


def _shown(value: Any) -> str:
    return "not set" if value is None else repr(float(f"{value:.7g}") if isinstance(value, float) else value)[:60]
