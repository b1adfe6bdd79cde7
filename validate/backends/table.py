"""The backends. The first that recognises a source opens it."""

import os
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from zoo.checkpoints.reading import format_of, locate
from zoo.errors import BadInput
from zoo.models import sources
from zoo.validate.backends import folder, gguf, module, onnx, saved, weights
from zoo.validate.core.subject import Request, Source, Subject


class Backend(Protocol):
    RUNS_IN_FLOAT64: bool  # Then it can be the reference too.

    def recognises(self, source: Source) -> bool: ...

    def open_subject(self, source: Source, request: Request, reference: Subject | None) -> Subject:
        """With no `reference`, it is to be that. Raises Mismatch where a file does not hold the reference's weights."""


BACKENDS: list[Backend] = [saved, gguf, folder, onnx, weights, module]


def is_file(given: Any) -> bool:
    return isinstance(given, str | os.PathLike) and not sources.is_model(given)


def open_reference(given: Any, request: Request) -> Subject:
    """Its runtime is the one that was asked for, so that it can be its own candidate."""
    source = _located(given) if isinstance(given, str | os.PathLike) and os.path.isfile(given) else Source(given)
    backend = next((one for one in BACKENDS if one.RUNS_IN_FLOAT64 and one.recognises(source)), module)
    subject = backend.open_subject(source, request, None)
    if backend is not module:
        subject.model.record = replace(subject.model.record, name=sources.label(given))
    return subject


def open_candidate(given: Any, request: Request, reference: Subject) -> Subject:
    source = _located(given) if is_file(given) else Source(given)
    return next(one for one in BACKENDS if one.recognises(source)).open_subject(source, request, reference)


def _located(given: Any) -> Source:
    path = sources.existing(given)
    with suppress(BadInput):  # Whoever opens it says why.
        return Source(given, path, format_of(locate(path)))
    return Source(given, path)
