"""The text that a GGUF file is measured and calibrated on, as rows of token ids."""

from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zoo.checkpoints.checkpoint import listing
from zoo.errors import BadInput, Unavailable, blaming, warn

LENGTH = 256
_TEST_ROWS = 4
_MOST_CHARACTERS = 1 << 19


class Texts(NamedTuple):
    test: np.ndarray
    description: str
    calibration: np.ndarray  # what the test leaves of the user's text; it may have no rows
    start: list[int]  # what the tokenizer puts before a text


def texts_of(data: str | None, tokenizer: Path, metadata: Mapping[str, Any], context: int, calibrates: bool) -> Texts:
    """With calibration, the test takes every so many rows and leaves the others."""
    try:
        import tokenizers
    except ImportError:
        raise Unavailable("checking a GGUF file needs tokenizers: install zoo with the extra `text`") from None
    text = (
        _read(Path(data).expanduser())
        if data
        else resources.files("zoo.tasks").joinpath("samples/text.txt").read_text("utf-8")
    )
    with blaming(f"can't run {tokenizer}"):
        encoder = tokenizers.Tokenizer.from_str(tokenizer.read_text("utf-8-sig"))
        encoder.no_truncation()
        encoder.no_padding()
        ids = np.array(encoder.encode(text, add_special_tokens=False).ids)
    start = [metadata["tokenizer.ggml.bos_token_id"]] if metadata["tokenizer.ggml.add_bos_token"] else []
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
