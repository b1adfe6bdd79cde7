"""A GGUF file, as llama.cpp runs it. Its process imports this package, and needs no torch."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from zoo.checkpoints.table import GGUF

if TYPE_CHECKING:
    from zoo.validate.core.subject import Request, Source, Subject

RUNS_IN_FLOAT64 = False


def recognises(source: Source) -> bool:
    return source.format == GGUF


def open_subject(source: Source, request: Request, reference: Subject | None) -> Subject:
    from zoo.models import sources
    from zoo.validate.backends.gguf.opening import of_file

    assert reference and source.path
    return replace(of_file(source.path, reference, request), label=sources.label(source.given))
