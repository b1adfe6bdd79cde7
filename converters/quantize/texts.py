"""The text that a language model is calibrated on, and what is held out of it, as rows of token ids."""

from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zoo.checkpoints.checkpoint import listing
from zoo.errors import BadInput, blaming, warn
from zoo.models.gguf.settings import Settings
from zoo.models.hard_texts import shipped_text

LENGTH = 256
_TEST_ROWS = 4
_MOST_CHARACTERS = 1 << 19


class Texts(NamedTuple):
    test: np.ndarray
    description: str
    calibration: np.ndarray  # what the test leaves of the user's text; it may have no rows
    start: list[int]  # what the tokenizer puts before a text


def texts_of(data: str | None, tokenizer: Any, settings: Settings, calibrates: bool) -> Texts:
    """`tokenizer` is of the package tokenizers. With calibration, the test takes every so many rows of `data`."""
    context = settings.window or settings.context
    if tokenizer is None:
        if data:
            raise BadInput("the model has no tokenizer.json, so it can't read --data")
        rows = np.random.default_rng(0).integers(settings.vocabulary, size=(_TEST_ROWS, min(LENGTH, context)))
        return Texts(rows, f"{rows.size} random tokens", rows[:0], [])
    with blaming("the model's tokenizer fails"):
        text = _read(Path(data).expanduser()) if data else shipped_text()
        ids, probe = np.array(tokenizer.encode(text, add_special_tokens=False).ids), tokenizer.encode("a")
    start = [
        number for number, _ in takewhile(lambda pair: pair[1] is None, zip(probe.ids, probe.sequence_ids, strict=True))
    ]
    length = min(min(LENGTH, context) - len(start), len(ids))
    if length < 2:
        raise BadInput(f"{data or 'the model'} has too few tokens to measure anything on")
    rows = np.array([[*start, *ids[at : at + length]] for at in range(0, len(ids) - length + 1, length)])
    count = min(_TEST_ROWS, max(1, len(rows) // (4 if data and calibrates else 1)))
    chosen = np.linspace(0, len(rows) - 1, count).round().astype(int)
    rest = np.delete(rows, chosen, axis=0) if data else rows[:0]
    label = Path(data).absolute().name if data else "shipped text"
    return Texts(rows[chosen], f"{rows[chosen].size} tokens of {label}", rest, start)


def _read(path: Path) -> str:
    if not path.exists():
        raise BadInput(f"--data {path}: no such file or folder")
    found = sorted(file for file in path.rglob("*") if file.is_file() and not file.name.startswith("."))
    files = [file for file in found if file.suffix.lower() == ".txt"] if path.is_dir() else [path]
    if not files:
        raise BadInput(f"--data {path} holds no .txt files")
    if others := [file.name for file in found if file.suffix.lower() != ".txt"]:
        warn(f"--data: left out what is not a .txt file: {listing(others)}")
    texts = []
    for file in files:
        with blaming(f"{file} is not UTF-8 text"), open(file, encoding="utf-8-sig") as opened:
            texts.append(opened.read(max(_MOST_CHARACTERS // len(files), 4 * LENGTH)))
        if sum(map(len, texts)) >= _MOST_CHARACTERS:
            break
    return "\n\n".join(texts)
