"""A GGUF file's tokenizer against the model's: what it stores, and where llama.cpp is there, the ids that it gives."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from gguf import TokenType

from zoo.errors import BadInput, blaming
from zoo.models.gguf import ends
from zoo.models.gguf.engine import Crashed, Engine
from zoo.models.gguf.splitting import BYTE_LEVEL, SPACE, Splitting, is_a_run_of_spaces, splitting_of
from zoo.models.gguf.token_ids import OF_WORD_PIECES, id_differences
from zoo.models.hard_texts import first_difference
from zoo.models.records import ModelRecord
from zoo.models.texts import ChatTemplate, Texts
from zoo.validate.backends.gguf.runtime import GgufFile
from zoo.validate.core.findings import Fault, Finding, Gap, Measurement
from zoo.validate.core.metrics import Errors, broken, fault
from zoo.validate.settings.config import differing
from zoo.validate.settings.tokenizer import compared_templates, for_generation

_PREFIX = "tokenizer.ggml."
_KEPT_WHOLE = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
_STEPS = {name: steps for (steps, _), name in BYTE_LEVEL.items()}
_ADDING_BOS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "tekken", "pixtral")  # unless the file says otherwise
_NAMED_ENDS = ("eos_token_id", "eot_token_id", "eom_token_id")
_BY_TEXT = (*ends.KNOWN_BY_TEXT, *ends.KNOWN_LATELY)
_END_OF_INFILL = "▁<EOT>"  # Code Llama's, which its configs do not name
Keys = Mapping[str, Any]


def check(record: ModelRecord, file: GgufFile, generates: bool) -> Iterator[Finding]:
    metadata = file.metadata.values
    ours = Texts(record) if record.library == "hf" else None
    if ours is None or ours.loaded is None:
        yield Gap.whole("the candidate's tokenizer", "the model has none")
        return
    tokenizer = ours.as_written or getattr(ours.loaded, "backend_tokenizer", None)
    if tokenizer is None:
        yield Gap.whole("the candidate's tokenizer", "the model's has no tokenizer.json")
        return
    own = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    steps, splitting = json.loads(tokenizer.to_str()), None
    with suppress(BadInput):  # llama.cpp knows more tokenizers than zoo writes.
        splitting = splitting_of(steps)
    try:
        with blaming("the file's tokenizer is missing or malformed"):
            errors = _of_the_splitting(splitting, own) | _of_the_tokens(tokenizer, steps, own)
            errors |= _of_what_it_adds(ours, tokenizer, own, file.engine)
            errors |= _of_the_ends(ours, own, file.engine) if generates else {}
            template = _template(metadata, own)
        if file.engine:
            errors |= {name: fault(found) for name, found in id_differences(file.engine, tokenizer).items()}
    except (BadInput, Crashed) as error:
        yield Fault("weights", "tokenizer", str(error))
        return
    yield Measurement("weights", "tokenizer", errors)
    yield Gap.of("token ids", [""] * (not file.engine), "only llama.cpp can run the file's tokenizer")
    if difference := OF_WORD_PIECES if own["model"] == "bert" else splitting and splitting.difference:
        yield Gap.whole("token ids of some texts", difference, applies=False)
    yield from [compared_templates(ours.template, template)] * generates
    others = [key for key in metadata if key.startswith("tokenizer.chat_template.")]
    yield Gap.of("chat templates", others, "only the default one is compared")


def _of_the_splitting(splitting: Splitting | None, own: Keys) -> Errors:
    if splitting is None:
        return {}
    name = own.get("pre") or "default"
    errors = {f"{_PREFIX}model": differing(splitting.model, own["model"])}
    if splitting.model == "llama":
        errors[f"{_PREFIX}add_space_prefix"] = differing(splitting.adds_space, own.get("add_space_prefix", True))
    elif name == "default" or _STEPS.get(name, _STEPS[splitting.name]) != _STEPS[splitting.name]:
        errors[f"{_PREFIX}pre"] = differing(splitting.name, own.get("pre"))
    return errors


def _of_the_tokens(tokenizer: Any, steps: Keys, own: Keys) -> Errors:
    tokens, added = own["tokens"], tokenizer.get_added_tokens_decoder()
    kinds = own.get("token_type") or [TokenType.NORMAL] * len(tokens)
    moved = [
        text
        for text, number in tokenizer.get_vocab().items()
        if number >= len(tokens) or tokens[number] not in _spellings(text, number in added, own["model"])
    ]
    split = [
        token.content
        for number, token in added.items()
        if number < len(kinds) and kinds[number] not in _KEPT_WHOLE and not is_a_run_of_spaces(token.content)
    ]
    errors = {
        f"{_PREFIX}tokens": broken(f"{len(moved)} tokens have other ids, such as {min(moved)!r}") if moved else 0.0,
        f"{_PREFIX}token_type": broken(f"special tokens such as {split[0]!r} would be split into pieces")
        if split
        else 0.0,
    }
    if own["model"] == "gpt2" and "merges" in steps["model"]:
        merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in steps["model"]["merges"]]
        errors[f"{_PREFIX}merges"] = fault(first_difference(merges, own.get("merges", [])))
    return errors


def _spellings(text: str, is_added: bool, model: str) -> tuple[str, ...]:
    """For WordPiece, llama.cpp marks the start of a word and not its rest."""
    as_a_piece = text.removeprefix("##") if text.startswith("##") else SPACE + text
    return (text, text.replace(SPACE, " "), as_a_piece) if is_added else (as_a_piece if model == "bert" else text,)


def _of_what_it_adds(ours: Texts, tokenizer: Any, own: Keys, engine: Engine | None) -> Errors:
    """Where tokenizer.json and transformers disagree about what is added around a text, either will do."""
    adds_bos = own.get("add_bos_token", own["model"] == "llama" or own.get("pre") in _ADDING_BOS)
    around = [own.get("bos_token_id")] * bool(adds_bos) + [own.get("eos_token_id")] * bool(own.get("add_eos_token"))
    around = [*engine.token_ids("", adds_special=True)] if engine else around
    allowed = [tokenizer.encode("").ids, ours.loaded("")["input_ids"]]
    difference = None if around in allowed else f"it adds {around}, and the model's adds {allowed[0]}"
    return {"BOS and EOS around a text": fault(difference)}


def _of_the_ends(ours: Texts, own: Keys, engine: Engine | None) -> Errors:
    errors = {}
    stops = for_generation(ours, "eos_token_id")
    stops = [number for number in (stops if isinstance(stops, list) else [stops]) if number is not None]
    for role, stated in (("bos", [for_generation(ours, "bos_token_id")]), ("eos", stops)):
        known = [number for number in (getattr(ours.loaded, f"{role}_token_id"), *stated) if number is not None]
        found = own.get(f"{role}_token_id")
        if known and (found is not None or role == "eos"):
            errors[f"{_PREFIX}{role}_token_id"] = differing(found if found in known else known[0], found)
    return errors | _of_stopping([number for number in stops if 0 <= number < len(own["tokens"])], ours, own, engine)


def _of_stopping(stops: list[int], ours: Texts, own: Keys, engine: Engine | None) -> Errors:
    tokens, named = own["tokens"], {key: own[key] for key in _NAMED_ENDS if key in own}

    def ends_a_text(number: int) -> bool:
        by_text = tokens[number] in _BY_TEXT
        return engine.ends_a_text(number) if engine else by_text or number in named.values()

    missed = [number for number in stops if not ends_a_text(number)]
    errors = {"end tokens": fault(f"llama.cpp would not stop at {tokens[missed[0]]!r}" if missed else None)}
    meant = [number for number in (ours.loaded.eos_token_id, *stops) if number in range(len(tokens))]
    for key in named.keys() - {"eos_token_id"}:
        number, turn = named[key], ends.end_of_turn(tokens, meant)
        text = tokens[number] if number in range(len(tokens)) else number
        if key == "eot_token_id" and turn is not None and not (number in meant and text in ends.TURN_ENDS):
            errors[_PREFIX + key] = broken(f"it is {text!r}, and the model ends a turn with {tokens[turn]!r}")
        else:
            is_an_end = number in meant or text in (*_BY_TEXT, _END_OF_INFILL)
            errors[_PREFIX + key] = fault(None if is_an_end else f"llama.cpp would stop at {text!r}, and the model not")
    return errors


def _template(metadata: Keys, own: Keys) -> ChatTemplate | None:
    roles = {"bos_token": "bos_token_id", "eos_token": "eos_token_id", "unk_token": "unknown_token_id"}
    tokens = {name: own["tokens"][own[key]] for name, key in roles.items() if key in own}
    return ChatTemplate(str(text), tokens) if (text := metadata.get("tokenizer.chat_template")) else None
