"""A transformers folder. It brings its own config and tokenizer, and is judged with them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from zoo.checkpoints.arrays import dequantized
from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.encodings.table import gathered
from zoo.checkpoints.huggingface.model_files import CONFIG
from zoo.checkpoints.reading import open_path
from zoo.errors import BadInput
from zoo.models import sources
from zoo.models.matching import Mismatch
from zoo.models.records import HubFile, ModelRecord
from zoo.models.texts import Texts
from zoo.validate.backends import onnx, weights
from zoo.validate.backends.module.opening import of_port
from zoo.validate.core.findings import Fault, Finding, Gap
from zoo.validate.core.subject import Request, Source, Subject
from zoo.validate.settings import config as settings
from zoo.validate.settings import tokenizer

RUNS_IN_FLOAT64 = False  # As the reference, a folder is built into a module.


def recognises(source: Source) -> bool:
    return source.path is not None and (source.path / CONFIG).is_file()


def open_subject(source: Source, request: Request, reference: Subject | None) -> Subject:
    assert reference and source.path
    inner = onnx if onnx.recognises(source) else weights
    module = reference.model.module
    if not hasattr(module, "main_input_name"):
        return inner.open_subject(source, request, reference)
    from zoo.models import transformers_models

    record = ModelRecord(str(source.given), "hf", str(source.path), HubFile(str(source.path)), registered=False)
    try:
        config = transformers_models.config_of(record)
    except BadInput as error:
        fault = Fault("weights", "settings", f"nobody can load this folder: {error}")
        return inner.open_subject(source, request, reference).with_findings(fault)
    if inner is onnx:
        subject = onnx.open_subject(source, request, reference)
    else:
        with open_path(source.path, request.key) as checkpoint:
            subject = weights.of_checkpoint(reference, checkpoint, request)
            if (own := _own_module(module, config, checkpoint)) is not None:
                port = of_port(reference, own, request)
                subject = replace(subject, runtime=port.runtime, weights=port.weights)
                subject = replace(subject, is_port=True, same_layers=port.same_layers)
    return replace(subject, label=sources.label(source.given)).checked_by(
        partial(settings.check, module, config, is_a_folder=True),
        partial(tokenizer.check, reference.model, Texts(record)),
        partial(_rounds_activations, config),
    )


def _rounds_activations(config: Any) -> Iterator[Finding]:
    scheme = getattr(config, "quantization_config", None) or {}
    rounds = any(group.get("input_activations") for group in scheme.get("config_groups", {}).values())
    if rounds or scheme.get("activation_scheme") or scheme.get("load_in_8bit") or scheme.get("kv_cache_scheme"):
        why = "the folder's weights are decoded and run in float, without its library's kernels"
        yield Gap.whole("the rounding of activations", why)


def _own_module(module: Any, config: Any, checkpoint: Checkpoint) -> nn.Module | None:
    """Built from the candidate's config, where that says something else than the model's. Raises Mismatch."""
    from zoo.models import transformers_models

    ours, theirs = type(module.config), type(config)
    errors = settings.compared(module.config, config, is_a_folder=True)
    causes = [f"{name}: {error.reason}" for name, error in errors.items() if error]  # type: ignore[attr-defined]
    for name in ("model_type", "tie_word_embeddings"):
        if error := settings.differing(getattr(module.config, name, None), getattr(config, name, None)):
            causes.append(f"{name}: {error.reason}")  # type: ignore[attr-defined]
    if not causes:
        return None
    name = type(module).__name__.replace(ours.__name__.removesuffix("Config"), theirs.__name__.removesuffix("Config"))
    kind = type(module) if ours is theirs else getattr(transformers_models.transformers, name, None)
    if getattr(kind, "config_class", None) is not theirs and ours is not theirs:
        raise Mismatch(f"transformers loads it as another kind of model. {'; '.join(causes)}")
    try:
        floats = gathered(checkpoint).mapped(lambda _, tensor: dequantized(tensor))
        own, missing, _ = transformers_models.from_weights(kind, config, floats)
    except BadInput as error:
        raise Mismatch(f"with its own config it can't be loaded: {error}. {'; '.join(causes)}") from error
    if missing:
        raise Mismatch(
            f"with its own config it lacks {missing[0]}, which a loader fills at random. {'; '.join(causes)}"
        )
    return own.eval()
