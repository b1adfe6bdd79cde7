"""An ONNX graph, or an encoder's and a decoder's, in ONNX Runtime."""

from dataclasses import replace

from zoo.checkpoints.table import ONNX
from zoo.models import sources
from zoo.validate.backends.onnx.parts import parts_of
from zoo.validate.core.subject import Request, Source, Subject

RUNS_IN_FLOAT64 = True


def recognises(source: Source) -> bool:
    return source.format == ONNX or bool(source.path and parts_of(source.path)[0])


def open_subject(source: Source, request: Request, reference: Subject | None) -> Subject:
    from zoo.validate.backends.onnx import opening

    assert source.path
    if reference is None:
        return opening.as_a_model(source.path, request)
    return replace(opening.of_path(reference, source.path, request), label=sources.label(source.given))
