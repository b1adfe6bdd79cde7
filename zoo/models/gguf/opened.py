"""A GGUF file that is on trial, apart from its weights."""

from dataclasses import dataclass
from pathlib import Path

from zoo.checkpoints.formats.gguf_header import Metadata
from zoo.models.gguf.engine import Engine


@dataclass(frozen=True)
class GgufFile:
    path: Path  # of a split file, the first part
    metadata: Metadata
    slowdowns: tuple[float, ...]  # of the rotary frequencies, which it stores as a tensor
    engine: Engine | None = None  # where llama.cpp has loaded it
