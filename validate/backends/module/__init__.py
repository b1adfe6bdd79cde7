"""A torch module: one that is given, or that a model's name builds."""

from zoo.validate.core.subject import Request, Source, Subject

RUNS_IN_FLOAT64 = True


def recognises(source: Source) -> bool:
    return source.path is None


def open_subject(source: Source, request: Request, reference: Subject | None) -> Subject:
    from zoo.validate.backends.module import opening

    return opening.of_source(source.given, request, reference)
