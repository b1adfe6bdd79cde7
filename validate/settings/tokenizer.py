"""The candidate's own tokenizer against the model's: ids on hard text, special tokens, and the chat template."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from zoo.checkpoints.checkpoint import listing
from zoo.errors import BadInput
from zoo.models.build import Model
from zoo.models.hard_texts import first_difference, hard_texts
from zoo.models.texts import ChatTemplate, Texts
from zoo.tasks.media.text import takes_tokens
from zoo.validate.core.findings import Fault, Finding, Gap, Measurement
from zoo.validate.core.metrics import Errors, broken, fault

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


def check(model: Model, theirs: Texts) -> Iterator[Finding]:
    if not (takes_tokens(model.module) or getattr(model.module, "can_generate", bool)()):
        return
    record = model.record
    ours = Texts(record) if record.library == "hf" else None
    if ours is None or ours.loaded is None:
        yield Gap.of("the candidate's tokenizer", [""] * (theirs.loaded is not None), "the model has none")
    elif theirs.loaded is None and "tokenizer.json" in theirs.files:
        yield Fault("weights", "tokenizer", "transformers can't load the candidate's")
    elif theirs.loaded is None:
        yield Gap.whole("the tokenizer", "the candidate brings none")
    else:
        yield Measurement("weights", "tokenizer", _special_tokens(ours, theirs) | _ids(ours, theirs))
        yield compared_templates(ours.template, theirs.template)


def _ids(ours: Texts, theirs: Texts) -> Errors:
    special = [str(token) for token in ours.loaded.added_tokens_decoder.values()]
    texts = hard_texts(special, range(len(ours.loaded)), ours.loaded.decode)
    ways: dict[str, Callable[[Texts, str], list[int]]] = {
        "": lambda side, text: side.loaded(text, verbose=False)["input_ids"]
    }
    if ours.as_written and theirs.as_written:
        # Whether it adds BOS is left to the way above, as tokenizer_config.json has a say in that.
        ways[", by tokenizer.json"] = lambda side, text: side.as_written.encode(text, add_special_tokens=False).ids
    errors: Errors = {}
    for way, encode in ways.items():
        for name, text in sorted(texts.items(), key=lambda pair: bool(pair[1])):
            wanted, found = encode(ours, text), encode(theirs, text)
            what = f"ids of {name}{way}" if text else f"BOS and EOS around a text{way}"
            errors[what] = _difference(wanted, found)
    vocabularies = ours.loaded.get_vocab(), theirs.loaded.get_vocab()
    moved = [token for token, number in vocabularies[0].items() if vocabularies[1].get(token) != number]
    return errors | {
        "vocabulary": broken(f"{len(moved)} tokens have other ids, such as {min(moved)!r}") if moved else 0.0
    }


def _special_tokens(ours: Texts, theirs: Texts) -> Errors:
    pairs = {name: [getattr(side.loaded, name) for side in (ours, theirs)] for name in ("bos_token", "eos_token")}
    for name in ("bos_token_id", "eos_token_id", "decoder_start_token_id"):
        pairs[name] = [for_generation(side, name) for side in (ours, theirs)]
    return {
        name: 0.0 if one == other else broken(f"it is {other!r}, and the model's is {one!r}")
        for name, (one, other) in pairs.items()
    }


def for_generation(texts: Texts, name: str) -> Any:
    from zoo.models import transformers_models

    value = (texts.settings("generation_config.json") or {}).get(name)
    value = getattr(transformers_models.config_of(texts.record), name, None) if value is None else value
    values = sorted(set(value)) if isinstance(value, list) else [value]
    return values[0] if len(values) == 1 else values


def compared_templates(ours: ChatTemplate | None, theirs: ChatTemplate | None) -> Finding:
    def row(error: float) -> Finding:
        return Measurement("weights", "chat template", {"chat template": error})

    if ours is None:
        return Gap.of("the candidate's chat template", [""] * (theirs is not None), "the model has none")
    if theirs is None:
        return row(broken("the candidate has none"))
    if ours.text == theirs.text:
        return row(0.0)
    try:
        wanted = ours.rendered(_CHATS)
    except BadInput as error:
        return row(broken(f"it is another text than the model's, of which {error}"))
    try:
        found = theirs.rendered(_CHATS)
    except BadInput as error:
        return row(broken(str(error)))
    if lacking := sorted(wanted.variables - found.variables - ours.tokens.keys()):
        return row(broken(f"it does not read {listing(lacking)}, and the model's does"))
    return row(max(map(_difference, wanted.texts, found.texts)))


def _difference(wanted: Sequence[Any], found: Sequence[Any]) -> float:
    return fault(first_difference(wanted, found))
