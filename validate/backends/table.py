"""The backends. The first that recognises a source opens it."""

import os
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from zoo.checkpoints.reading import format_of, locate
from zoo.errors import BadInput
from zoo.models import sources
from zoo.models.onnx.finding import graph_of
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
    graph = graph_of(given, request.building)
    is_a_file = graph or (isinstance(given, str | os.PathLike) and os.path.isfile(given))
    source = _located(graph or given) if is_a_file else Source(given)
    backend = next((one for one in BACKENDS if one.RUNS_IN_FLOAT64 and one.recognises(source)), module)
    subject = backend.open_subject(source, request, None)
    if backend is not module:
        subject.model.record = replace(subject.model.record, name=_label(given))
    return subject


def open_candidate(given: Any, request: Request, reference: Subject) -> Subject:
    is_of_a_graph = reference.model.record.library == "onnx"
    if (is_of_a_graph or not is_file(given)) and (graph := graph_of(given, request.building)):
        return replace(onnx.open_subject(_located(graph), request, reference), label=_label(given))
    if is_of_a_graph and is_file(given) and not (given := sources.model_in(sources.existing(path := given))):
        raise BadInput(
            f"a graph has no code to run {sources.label(path)} with. "
            "Its candidate is another graph, a model's name or folder, or file.py:function."
        )
    source = _located(given) if is_file(given) else Source(given)
    backend = module if is_of_a_graph else next(one for one in BACKENDS if one.recognises(source))
    return backend.open_subject(source, request, reference)


def _label(given: Any) -> str:
    return (
        str(given)
        if str(given).lower().startswith("hf:") and not os.path.exists(str(given)[3:])
        else sources.label(given)
    )


def _located(given: Any) -> Source:
    path = sources.existing(given)
    with suppress(BadInput):  # Whoever opens it says why.
        return Source(given, path, format_of(locate(path)))
    return Source(given, path)
