"""A transformers folder or hub repo: the whole way from a raw sample to the answer, as its own library loads it."""

from functools import partial

from zoo.checkpoints.huggingface import model_files
from zoo.models import registry
from zoo.validate.backends import module, onnx, weights
from zoo.validate.core.subject import Request, Source, Subject

RUNS_IN_FLOAT64 = False  # As the reference, a folder is built into a module.


def recognises(source: Source) -> bool:
    if source.path is None:
        return isinstance(source.given, str) and registry.resolve(source.given).library == "hf"
    names = [path.name for path in source.path.iterdir()] if source.path.is_dir() else []
    lost_its_config = any(map(model_files.is_stock_weights, names)) and any(map(model_files.is_companion, names))
    return model_files.CONFIG in names or lost_its_config


def open_subject(source: Source, request: Request, reference: Subject | None) -> Subject:
    assert reference
    is_built_otherwise = source.path is None and (request.building.model_args or request.building.random_weights)
    if is_built_otherwise or not hasattr(reference.model.module, "main_input_name"):
        inner = next(backend for backend in (module, onnx, weights) if backend.recognises(source))
        subject = inner.open_subject(source, request, reference)
        if (
            source.path
            and hasattr(reference.model.module, "register_to_config")
            and (source.path / "config.json").exists()
        ):
            from zoo.validate.settings import components

            return subject.checked_by(partial(components.check, reference.model.module, source.path))
        return subject
    from zoo.validate.backends.folder import opening

    return opening.of_source(source, request, reference)
