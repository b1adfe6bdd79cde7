"""Text on which two tokenizers are likely to differ, if they differ at all."""

from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

_HARD_TEXTS = {
    "words": "The ferry's late, isn't it? WE'LL see: e-mail McDonald at 5 o'clock...",
    "digits": "In 1969, 3.14159 and 1,234,567 or  42 and    2048 cost $0.99; 12345678901234567890",
    "whitespace": "  two spaces\tand a tab\n\n\nlines \r\n    indented   \n end ",
    "code": "def f(x):\n\treturn x**2 // 3 != [a_b, {'c': None}]  # <b>=></b>",
    "other scripts": "Grüße, café, cafe\u0301, ﬁn. Привет. 今天天气很好。こんにちは 안녕",
    "symbols": "مرحبا नमस्ते ٣٤ 🙂👩\u200d🔬\u00a0!",
    "an empty text": "",
}
MOST_SPECIAL, _TOKENS_AS_TEXT = 300, 20_000


def shipped_text() -> str:
    return resources.files("zoo.tasks").joinpath("samples/text.txt").read_text("utf-8")


def hard_texts(special: Sequence[str], ids: Sequence[int], decode: Callable[[list[int]], str]) -> dict[str, str]:
    """By name. A rule that splits text elsewhere shows only where a token spans the split, so all kinds take part."""
    return _HARD_TEXTS | {
        "special tokens": "".join(f"a{token} b {token}\n" for token in special[:MOST_SPECIAL]),
        "shipped text": shipped_text(),
        "its own tokens as text": decode(list(ids[:: max(len(ids) // _TOKENS_AS_TEXT, 1)])),
    }


def first_difference(wanted: Sequence[Any], found: Sequence[Any]) -> str | None:
    if wanted == found:
        return None
    pairs = enumerate(zip(wanted, found, strict=False))
    at = next((at for at, (one, other) in pairs if one != other), min(len(wanted), len(found)))
    count = 30 if isinstance(wanted, str) else 5
    return f"from place {at} it gives {found[at : at + count]!r}, and the model's gives {wanted[at : at + count]!r}"
