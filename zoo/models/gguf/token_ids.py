"""Does llama.cpp, with a GGUF file's tokenizer, give the ids that the model's tokenizer.json gives?"""

import json
import re
import unicodedata
from typing import Any

from zoo.models.gguf.engine import Engine
from zoo.models.gguf.splitting import flat
from zoo.models.hard_texts import MOST_SPECIAL, first_difference, hard_texts

OF_WORD_PIECES = "llama.cpp loses letters of Korean and Indic words, and reads words of over 100 letters"
_LONG_WORD = re.compile(r"(\S{50})")


def id_differences(engine: Engine, tokenizer: Any) -> dict[str, str | None]:
    """By the name of the text. What no GGUF file can match, as `Splitting.difference` says, is left out of them."""
    steps, added = json.loads(tokenizer.to_str()), tokenizer.get_added_tokens_decoder()
    special = [token.content for token in added.values()]
    plain = [number for number in range(tokenizer.get_vocab_size()) if number not in added]
    texts = {name: [text] for name, text in hard_texts(special, plain, tokenizer.decode).items()}
    if any(step["type"] == "Metaspace" for step in flat(steps.get("pre_tokenizer"))):
        texts = {name: [text.lstrip(" ▁")] for name, (text,) in texts.items()}
        texts["special tokens"] = [f"a{token}" for token in special[:MOST_SPECIAL]]
    if {"type": "NFC"} in flat(steps.get("normalizer")):
        texts = {name: [unicodedata.normalize("NFC", text) for text in parts] for name, parts in texts.items()}
    if steps["model"].get("type") == "WordPiece":
        texts = {name: ["".join(filter(_is_kept_whole, text)) for text in parts] for name, parts in texts.items()}
        texts = {name: [_LONG_WORD.sub(r"\1 ", text) for text in parts] for name, parts in texts.items()}
    return {
        f"ids of {name}": first_difference(
            [number for text in parts for number in tokenizer.encode(text, add_special_tokens=False).ids],
            [number for text in parts for number in engine.token_ids(text)],
        )
        for name, parts in texts.items()
    }


def _is_kept_whole(letter: str) -> bool:
    kinds = [kind for kind in map(unicodedata.category, unicodedata.normalize("NFD", letter)) if kind != "Mn"]
    return len(kinds) < 2 and not any(kind.startswith("M") for kind in kinds)
