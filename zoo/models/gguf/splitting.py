"""Which of llama.cpp's tokenizers cuts text as a tokenizer.json does. It is told by its steps, never by its name."""

import json
from typing import Any, NamedTuple

from zoo.errors import BadInput

SPACE = "▁"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LLAMA3 = rf"{_CONTRACTIONS}|\p{{N}}{{1,3}}|{_REST}"
QWEN2 = rf"{_CONTRACTIONS}|\p{{N}}|{_REST}"
TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The steps, and whether a word that is a token skips the merges, to llama.cpp's name for them.
BYTE_LEVEL = {
    (("words as bytes",), False): "gpt-2",
    (("each digit", "words as bytes"), False): "smollm",
    ((LLAMA3, "bytes"), True): "llama-bpe",
    ((LLAMA3, "bytes"), False): "smaug-bpe",
    ((QWEN2, "bytes"), False): "qwen2",
    ((TEKKEN, "bytes"), True): "tekken",
}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
# Gemma's. No space is left by then.
_AT_SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
_PREPEND = {"type": "Prepend", "prepend": SPACE}


class Splitting(NamedTuple):
    model: str  # "gpt2" merges bytes, and "llama" characters
    name: str
    adds_space: bool = False
    difference: str | None = None  # where llama.cpp is known to cut text otherwise


def splitting_of(tokenizer: dict[str, Any]) -> Splitting:
    model = tokenizer["model"]
    kind = model.get("type", "BPE" if "merges" in model else "unnamed")
    if kind != "BPE":
        raise inexpressible(f"its model is {kind}, and not BPE")
    if odd := [key for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix") if model.get(key)]:
        raise inexpressible(f"it sets {odd[0]}")
    normalizers, steps = flat(tokenizer.get("normalizer")), flat(tokenizer.get("pre_tokenizer"))
    if model.get("byte_fallback") and not any(step["type"] == "ByteLevel" for step in steps):
        return _of_characters(model, normalizers, steps)
    name = BYTE_LEVEL.get((tuple(map(_described, steps)), bool(model.get("ignore_merges"))))
    if name is None:
        merges = " with ignore_merges" if model.get("ignore_merges") else ""
        raise inexpressible(f"llama.cpp has no pre-tokenizer like {json.dumps(steps)}{merges}")
    if normalizers not in ([], [{"type": "NFC"}]):
        raise inexpressible(f"llama.cpp has no normalizer like {json.dumps(normalizers)}")
    composing = "llama.cpp does not compose accents as this tokenizer does: give it text in Unicode's form NFC"
    return Splitting("gpt2", name, difference=composing if normalizers else None)


def flat(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    if step is None or step["type"] != "Sequence":
        return [] if step is None else [step]
    members = next(value for value in step.values() if isinstance(value, list))
    return [inner for member in members for inner in flat(member)]


def is_a_run_of_spaces(token: str) -> bool:
    return set(token) == {SPACE}


def inexpressible(why: str) -> BadInput:
    return BadInput(f"zoo can't express this tokenizer in GGUF: {why}.")


def _described(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words as bytes" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "each digit"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return pattern
    return "another"


def _of_characters(model: dict[str, Any], normalizers: list[Any], steps: list[Any]) -> Splitting:
    """SentencePiece's BPE, as in Llama 2 and Mistral."""
    if model.get("ignore_merges"):
        raise inexpressible("it has both byte_fallback and ignore_merges")
    if steps in ([], [_AT_SPACES]) and normalizers in ([_PREPEND, _MARK_SPACES], [_MARK_SPACES]):
        return Splitting("llama", "default", _PREPEND in normalizers)
    match normalizers, steps:
        case [], [{"type": "Metaspace", "replacement": "▁", "split": False, "prepend_scheme": scheme}]:
            after = " and after a special token," if scheme == "first" else ""
            spaces = f"llama.cpp adds a space before text that starts with one,{after} where this tokenizer does not"
            return Splitting("llama", "default", scheme != "never", None if scheme == "never" else spaces)
    raise inexpressible(f"llama.cpp has no steps like {json.dumps(normalizers + steps, ensure_ascii=False)}")
