"""The candidate's own tokenizer against the model's: from text to ids and back, and the chat template."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from operator import methodcaller
from typing import Any

from zoo.checkpoints.checkpoint import listing
from zoo.checkpoints.huggingface.model_files import is_tokenizer
from zoo.errors import BadInput, blaming
from zoo.models.build import Model
from zoo.models.hard_texts import first_difference, hard_texts
from zoo.models.sentence_steps import lists_steps
from zoo.models.texts import ChatTemplate, Texts, unlimited
from zoo.validate.core.findings import Fault, Finding, Gap, Measurement
from zoo.validate.core.metrics import Errors, Explained, broken, fault
from zoo.validate.settings.config import by_key, differing
from zoo.validate.settings.sentences import longest_text

_USER, _ANSWER = {"role": "user", "content": " What is 2 + 2?\n"}, {"role": "assistant", "content": "Four."}
_SYSTEM = {"role": "system", "content": "Be brief."}
_SUM = {"type": "object", "properties": {"a": {"type": "number", "description": "A term."}}, "required": ["a"]}
_TOOL = {"type": "function", "function": {"name": "add", "description": "Adds two.", "parameters": _SUM}}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
_USE = [{"role": "assistant", "content": "", "tool_calls": [_CALL]}]
_USE += [{"role": "tool", "tool_call_id": "call00001", "name": "add", "content": "4"}]
_THOUGHT = {"role": "assistant", "content": "<think>\nEasy.\n</think>\n\nFour.", "reasoning_content": "Easy."}
_CHATS: list[dict[str, Any]] = [
    *({"messages": chat} for chat in ([_USER], [_SYSTEM, _USER], [_USER, _ANSWER, _USER], [_USER, _ANSWER])),
    *({"messages": chat, "tools": [_TOOL]} for chat in ([_USER], [_SYSTEM, _USER], [_USER, *_USE, _ANSWER, _USER])),
    {"messages": [_USER], "documents": [{"title": "Sums", "text": "2 + 2 = 4"}]},
    *({"messages": [_USER, _THOUGHT, _USER], "enable_thinking": thinks} for thinks in (True, False)),
]

_SHORT, _LONG = "Is it late?", " No , it isn't : the ferry leaves at 5 . " * 3
_ODD = f" \x00a\x07b\ufffd\u200b \u0130I\u00c5 {'ab' * 49} {'a' * 101}"
_STEPS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
# Each is a call, as pipelines make them.
_CALLS: dict[str, Callable[[Any], Any]] = {
    "a pair of texts": lambda one: dict(one(_SHORT, _LONG, return_special_tokens_mask=True)),
    "a padded batch": lambda one: dict(one([_SHORT, _LONG], padding=True)),
    "a truncated text": lambda one: dict(one(_LONG, truncation=True, max_length=8)),
    "a truncated pair": lambda one: dict(one(_LONG, _SHORT, truncation=True, max_length=12)),
    "a target text": lambda one: one(text_target=_LONG)["input_ids"],
    "a list of words": lambda one: one(_SHORT.split(), is_split_into_words=True)["input_ids"],
    "the places of tokens": lambda one: one(_LONG, return_offsets_mapping=True)["offset_mapping"],
}


def check(model: Model, theirs: Texts, is_for_transformers: bool = True) -> Iterator[Finding]:
    from zoo.models.transformers_models import quiet

    ours = Texts(model.record)
    if not any(map(is_tokenizer, ours.files)) or ours.loaded is None:
        has_one = any(map(is_tokenizer, theirs.files))
        yield Gap.of("the candidate's tokenizer", [""] * has_one, "the model has none that transformers loads")
        return
    try:
        if theirs.loaded is None:
            _say_why_it_has_none(ours, theirs)
        with quiet(), blaming("the candidate's fails"):
            texts = _texts(ours, theirs)
            errors = _special_tokens(ours, theirs) | _ids(ours, theirs, texts) | _calls(ours, theirs)
            errors |= _rules(ours, theirs) | _as_written(ours, theirs, texts, is_for_transformers)
            lengths = _lengths(ours, theirs, getattr(model.module, "config", None))
    except BadInput as error:
        yield Fault("weights", "tokenizer", f"{error}{_where(ours, theirs)}")
        return
    where = _where(ours, theirs) if any(errors.values()) else ""
    errors |= {name: broken(error.reason + where) for name, error in errors.items() if isinstance(error, Explained)}
    yield Measurement("weights", "tokenizer", errors | _left_in_the_file(ours, theirs))
    yield from [Measurement("weights", "context length", lengths)] * any(lengths.values())
    wanted, found = ours.templates_of(ours.loaded), theirs.templates_of(theirs.loaded)
    if wanted:
        yield Measurement("weights", "chat template", template_errors(wanted, found))
    else:
        yield compared_templates(None, theirs.template)


def _say_why_it_has_none(ours: Texts, theirs: Texts) -> None:
    from zoo.models.transformers_models import stock_tokenizer

    if lacking := [name for name in ours.files if is_tokenizer(name) and name not in theirs.files]:
        raise BadInput(f"the candidate lacks {listing(lacking)}")
    stock_tokenizer(theirs.record)


def _where(ours: Texts, theirs: Texts) -> str:
    """The keys that differ in the files, of which one is the cause."""
    found = []
    for name in (name for name in ours.files if name in theirs.files and is_tokenizer(name) and ".json" in name):
        with suppress(BadInput):
            errors = by_key(ours.settings(name) or {}, theirs.settings(name) or {})
            keys = [".".join(key.split(".")[:2]) for key, error in errors.items() if error]
            found += [f"{name} differs in {listing(list(dict.fromkeys(keys)), 4)}"] * bool(keys)
    return f" ({'; '.join(found)})" if found else ""


def _texts(ours: Texts, theirs: Texts) -> dict[str, str]:
    added = [str(token) for side in (ours, theirs) for token in side.loaded.added_tokens_decoder.values()]
    texts = hard_texts(list(dict.fromkeys(added)), range(len(ours.loaded)), ours.loaded.decode)
    return texts | {"odd characters": _ODD, "special tokens in another case": texts["special tokens"].swapcase()}


def _ids(ours: Texts, theirs: Texts, texts: dict[str, str]) -> Errors:
    errors: Errors = {}
    for name, text in sorted(texts.items(), key=lambda pair: bool(pair[1])):
        what = f"ids of {name}" if text else "BOS and EOS around a text"
        errors[what] = _difference(*(side.loaded(text, verbose=False)["input_ids"] for side in (ours, theirs)))
    ids = [*ours.loaded(_LONG + texts["symbols"])["input_ids"], *range(len(ours.loaded))]
    for name, skips in (("decoded text", False), ("decoded text without special tokens", True)):
        errors[name] = _of_both(methodcaller("decode", ids, skip_special_tokens=skips), ours.loaded, theirs.loaded)
    vocabularies = ours.loaded.get_vocab(), theirs.loaded.get_vocab()
    moved = [token for token, number in vocabularies[0].items() if vocabularies[1].get(token) != number]
    return errors | {
        "vocabulary": broken(f"{len(moved)} tokens have other ids, such as {min(moved)!r}") if moved else 0.0
    }


def _calls(ours: Texts, theirs: Texts) -> Errors:
    return {name: _of_both(call, ours.loaded, theirs.loaded) for name, call in _CALLS.items()}


def _as_written(ours: Texts, theirs: Texts, texts: dict[str, str], may_be_rebuilt: bool) -> Errors:
    """Other runtimes take tokenizer.json as it is. transformers may build its steps anew, and saves what it built."""
    if not (ours.as_written and theirs.as_written):
        return {}
    meant, built = ours.as_written, getattr(ours.loaded, "backend_tokenizer", None)
    if built and may_be_rebuilt:
        steps = [json.loads(one.to_str()) for one in (built, theirs.as_written)]
        meant = unlimited(built) if all(steps[0][name] == steps[1][name] for name in _STEPS) else meant
    calls: dict[str, Callable[[Any], Any]] = {
        f"ids of {name}": partial(_bare_ids, text) for name, text in texts.items()
    }
    calls |= {"a pair of texts": _there_and_back, "decoded special tokens": _added_tokens_decoded}
    return {f"{name}, by tokenizer.json": _of_both(call, meant, theirs.as_written) for name, call in calls.items()}


def _bare_ids(text: str, core: Any) -> Any:
    return core.encode(text, add_special_tokens=False).ids


def _added_tokens_decoded(core: Any) -> str:
    return str(core.decode(sorted(core.get_added_tokens_decoder())))


def _there_and_back(core: Any) -> dict[str, Any]:
    pair = core.encode(_SHORT, _LONG)
    return {"one text": core.encode(_SHORT).ids, "ids": pair.ids, "types": pair.type_ids, "text": core.decode(pair.ids)}


def _of_both(call: Callable[[Any], Any], ours: Any, theirs: Any) -> float:
    """What the model's own can't do is not asked of the candidate's."""
    try:
        wanted = call(ours)
    except Exception:
        return 0.0
    found = call(theirs)
    if not isinstance(wanted, dict):
        return _difference(wanted, found)
    errors = by_key(wanted, found).items()
    return next((broken(f"{key}: {error.reason}") for key, error in errors if isinstance(error, Explained)), 0.0)


def _rules(ours: Texts, theirs: Texts) -> Errors:
    """No text can try every merge and score."""
    if not all(hasattr(side.loaded, "backend_tokenizer") for side in (ours, theirs)):
        return {}
    rules = [json.loads(side.loaded.backend_tokenizer.to_str())["model"] for side in (ours, theirs)]
    wanted, found = ({key: held for key, held in one.items() if held and not isinstance(held, dict)} for one in rules)
    return by_key(wanted, found, "model.")


def _special_tokens(ours: Texts, theirs: Texts) -> Errors:
    """One that only the candidate names changes no text, or else the ids show it."""
    found = theirs.loaded.special_tokens_map
    return {name: differing(token, found.get(name)) for name, token in ours.loaded.special_tokens_map.items()}


def _lengths(ours: Texts, theirs: Texts, config: Any) -> Errors:
    """Where `truncation=True` cuts a text. Without a limit, a model's positions are one."""
    positions = getattr(config, "max_position_embeddings", None) or math.inf
    wanted, found = (longest_text(side) or side.loaded.model_max_length for side in (ours, theirs))
    name = "tokenizer_config.json: model_max_length"
    if lists_steps(ours.record):
        name = "sentence_bert_config.json: max_seq_length" if longest_text(ours) or longest_text(theirs) else name
        wanted, found = min(wanted, positions), found if longest_text(theirs) else min(found, positions)
    grew = (theirs.settings("config.json") or {}).get("max_position_embeddings") or 0
    is_harmless = positions <= found <= wanted or wanted == positions < found <= grew or min(wanted, found) > 1e9
    return {name: 0.0 if is_harmless else differing(wanted, found)}


def _left_in_the_file(ours: Texts, theirs: Texts) -> Errors:
    """transformers sets truncation and padding for each call. Other runtimes take those of the last before saving."""
    wanted, found = (side.settings("tokenizer.json") or {} for side in (ours, theirs))
    cuts = [(one.get("truncation") or {}).get("max_length") for one in (wanted, found)]
    pads = [(one.get("padding") or {}).get("strategy") for one in (wanted, found)]
    usual = longest_text(ours) or ours.loaded.model_max_length
    return {
        "tokenizer.json: truncation.max_length": 0.0 if cuts[1] in (None, usual) else differing(*cuts),
        "tokenizer.json: padding.strategy": 0.0 if pads[1] in (None, "BatchLongest") else differing(*pads),
    }


def for_generation(texts: Texts, name: str) -> Any:
    from zoo.models import transformers_models

    value = (texts.settings("generation_config.json") or {}).get(name)
    value = getattr(transformers_models.config_of(texts.record), name, None) if value is None else value
    values = sorted(set(value)) if isinstance(value, list) else [value]
    return values[0] if len(values) == 1 else values


def template_errors(ours: dict[str, ChatTemplate], theirs: dict[str, ChatTemplate]) -> Errors:
    """A call with tools takes the template tool_use, where there is one."""
    return {
        "chat template" + f" {name}" * (name != "default"): _template_error(wanted, theirs.get(name))
        for name in (ours | theirs if ours else ())
        if (wanted := ours.get(name) or (ours.get("default") if name == "tool_use" else None))
    }


def compared_templates(ours: ChatTemplate | None, theirs: ChatTemplate | None) -> Finding:
    if ours is None:
        return Gap.of("the candidate's chat template", [""] * (theirs is not None), "the model has none")
    return Measurement("weights", "chat template", {"chat template": _template_error(ours, theirs)})


def _template_error(ours: ChatTemplate, theirs: ChatTemplate | None) -> float:
    if theirs is None:
        return broken("the candidate has none")
    if ours.text == theirs.text:
        return 0.0
    try:
        wanted = ours.rendered(_CHATS)
    except BadInput as error:
        return broken(f"it is another text than the model's, of which {error}")
    try:
        found = theirs.rendered(_CHATS)
    except BadInput as error:
        return broken(str(error))
    if lacking := sorted(wanted.variables - found.variables - ours.tokens.keys()):
        return broken(f"it does not read {listing(lacking)}, and the model's does")
    return max(map(_difference, wanted.texts, found.texts))


def _difference(wanted: Sequence[Any], found: Sequence[Any]) -> float:
    return fault(first_difference(wanted, found))
