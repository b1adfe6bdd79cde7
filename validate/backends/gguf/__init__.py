"""A GGUF file, as llama.cpp runs it."""

from dataclasses import replace

from zoo.checkpoints.reading import locate, open_file
from zoo.checkpoints.table import GGUF
from zoo.models import sources
from zoo.validate.core.subject import Request, Source, Subject

RUNS_IN_FLOAT64 = False


def recognises(source: Source) -> bool:
    return source.format == GGUF


def open_subject(source: Source, request: Request, reference: Subject | None) -> Subject:
    from zoo.validate.backends.gguf.opening import of_checkpoint

    assert reference and source.path
    # open_path would warn that the file's tokenizer is skipped, and here it is not.
    with open_file(locate(source.path), request.key) as checkpoint:
        return replace(of_checkpoint(reference, checkpoint, request), label=sources.label(source.given))
