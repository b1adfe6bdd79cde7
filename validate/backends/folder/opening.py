"""Makes a subject of a folder with transformers' own loader. None of a repo's code runs."""

import codecs
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.encodings.table import gathered
from zoo.checkpoints.huggingface import model_files
from zoo.checkpoints.huggingface.configs import ADAPTER_FILE
from zoo.checkpoints.huggingface.model_config import float_types
from zoo.checkpoints.reading import open_path
from zoo.errors import BadInput
from zoo.models import pretrained, registry, sources, transformers_models
from zoo.models.build import Model
from zoo.models.matching import COUNTER, Mismatch
from zoo.models.records import HubFile, ModelRecord
from zoo.models.stored import type_as_stored
from zoo.models.stored_types import in_stored_types
from zoo.models.texts import Texts
from zoo.models.torch_state import from_state_dict
from zoo.validate.backends import onnx, weights
from zoo.validate.backends.module.opening import of_port
from zoo.validate.core.findings import Fault, Finding, Gap, Note
from zoo.validate.core.stored import declares_compensation, made_from
from zoo.validate.core.subject import Request, Source, Subject
from zoo.validate.settings import config as settings
from zoo.validate.settings import generation, processor, sentences, tokenizer


def of_source(source: Source, request: Request, reference: Subject) -> Subject:
    model, own = reference.model, None
    if source.path:
        label, folder = sources.label(source.given), source.path
        record = ModelRecord(label, "hf", str(folder), HubFile(str(folder)), registered=False)
    else:
        label, record = source.given, registry.resolve(source.given)
        folder = path if (path := pretrained.pull(record)).is_dir() else path.parent
    ours, theirs = Texts(model.record), Texts(record)
    with _nobody_can_load():
        if model_files.CONFIG not in theirs.files:
            raise BadInput(f"it has no {model_files.CONFIG}")
    with _nobody_can_load(f"{model_files.CONFIG}: "):
        config = transformers_models.config_of(record, type(model.module.config))
    config.use_cache = getattr(model.module.config, "use_cache", False)  # so that both return the same outputs
    if graphs := _graphs_in(source):
        subject = onnx.open_subject(graphs, request, reference)
    elif request.key or request.map_file:
        subject = weights.open_subject(replace(source, path=folder), request, reference)
        subject = subject.with_findings(Gap.whole("from_pretrained", "--key or --map says how to read the weights"))
    else:
        subject, own = _loaded(folder, config, request, reference)
    checks = [partial(settings.check, model.module, config, True, own)]
    checks += [partial(tokenizer.check, model, theirs, own is not None)]
    checks += [partial(generation.check, model, theirs, config), partial(_beside_the_library, theirs, config)]
    if model.record.library == "hf":
        checks += [partial(processor.check, ours, theirs), partial(sentences.check, ours, theirs)]
    return replace(subject, label=label).checked_by(*checks)


def _graphs_in(source: Source) -> Source | None:
    """Optimum and transformers.js also look in onnx/."""
    if source.path is None or onnx.recognises(source):
        return source if source.path else None
    has_weights = any(model_files.is_stock_weights(path.name) for path in source.path.iterdir())
    paths = (source.path / "model.onnx", source.path / "onnx" / "model.onnx")
    return next((replace(source, path=path) for path in paths if path.is_file() and not has_weights), None)


def _loaded(folder: Path, config: Any, request: Request, reference: Subject) -> tuple[Subject, Any]:
    module: Any = reference.model.module
    with _weights_in(folder) as file:
        floats = gathered(file)
        coded = [name for name, tensor in floats.items() if tensor.coding or tensor.quantization]
        own, unused = _module(folder, config, floats, coded, module)
        is_the_same_code = type(own) is type(module) and not any(settings.compared(module, config, True, own).values())
        if coded:  # Its kernels are not run: the weights are decoded to float32, and keep their encodings.
            subject = weights.of_checkpoint(reference, file, request)
            if is_the_same_code:
                return subject, own
            stored = subject.stored
        else:
            stored = weights.stored_of(in_stored_types(from_state_dict(own.state_dict()), floats), reference)
        port = of_port(reference, own, request)
        saved, made = own.state_dict().keys(), port.stored or ()
        rounded = [one for one in made if one.is_lossy and one.name not in saved]  # as Gemma's scale of embeddings is
        stored = (*(stored or ()), *rounded) if saved == module.state_dict().keys() else made
        subject = replace(port, stored=stored, is_port=not is_the_same_code, checks=())
        subject = replace(subject, declares_compensation=declares_compensation(file), made_from=made_from(file))
        kept, runs_in = next(iter(float_types(floats)), None), str(own.config.dtype).removeprefix("torch.")
    found: list[Finding] = [Gap.of("entries of the file", unused, "from_pretrained has no use for them", applies=False)]
    if type(own) is not type(module):
        found.append(Note(f"config.json: model_type is {config.model_type}, so it runs as a {type(own).__name__}"))
    if port.runtime.stored_type and runs_in == _declared_type(reference.model):
        port.runtime.is_as_stored = kept == runs_in
    elif port.runtime.stored_type and kept != runs_in:
        why = f"config.json: dtype: it is {runs_in}, to which from_pretrained rounds weights that are stored as {kept}"
        found.append(Fault("weights", "settings", why))
    return subject.with_findings(*found), own


def _declared_type(model: Model) -> str:
    stated = transformers_models.config_of(model.record).dtype if model.record.library == "hf" else None
    return str(stated or type_as_stored(model.module)).removeprefix("torch.")


def _weights_in(folder: Path) -> Checkpoint:
    """The file that transformers takes. What lies beside it is no concern of that loader."""
    with _nobody_can_load():
        if not (names := model_files.main_weights([path.name for path in folder.iterdir()])):
            raise BadInput(f"it has no {model_files.WEIGHTS} or pytorch_model.bin, nor an index of their shards")
        if (folder / ADAPTER_FILE).exists():  # peft imports modules that this file names.
            raise BadInput(f"it would put the adapter of {ADAPTER_FILE} on top of the weights. Merge or remove it")
        return open_path(folder / min(names))


@contextmanager
def _nobody_can_load(file: str = "") -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise Mismatch(f"from_pretrained can't load this folder: {file}{error}".rstrip(".")) from error


def _module(folder: Path, config: Any, file: Checkpoint, coded: list[str], module: Any) -> tuple[Any, list[str]]:
    """With the tensors that it has no use for. Raises Mismatch, with the settings that may be the cause."""
    parts = config, *(getattr(config, name, None) for name in config.sub_configs)
    is_quantized = any(getattr(part, name, None) for part in parts for name in ("quantization_config", "quantization"))
    try:
        if coded and not is_quantized:
            raise BadInput(f"it would take the codes of {listing(coded, 2)} for weights, without a quantization_config")
        if is_quantized and not coded:
            raise BadInput("config.json has a quantization_config, and no weight is quantized")
        kind = _class_for(config, module)
        own, missing, unused = (
            transformers_models.from_weights(kind, config, file)
            if coded
            else transformers_models.from_folder(kind, config, folder)
        )
        needed = module.state_dict()
        with warnings.catch_warnings(action="ignore"):  # The model lacks these too, and has said so.
            lacking = transformers_models.without_unpublished(own, [name for name in missing if name not in needed])
        if lacking := [*lacking, *(name for name in missing if name in needed and not name.endswith(COUNTER))]:
            instead = f", and has no use for {listing(unused, 2)}" * bool(unused)
            raise BadInput(f"it would leave {listing(lacking, 2)} at random{instead}")
    except BadInput as error:
        errors = settings.compared(module, config, True)
        ties = (getattr(one, "tie_word_embeddings", None) for one in (module.config, config))
        errors["tie_word_embeddings"] = settings.differing(*ties)
        causes = [f" config.json: {name}: {one.reason}." for name, one in errors.items() if hasattr(one, "reason")]
        raise Mismatch(f"from_pretrained can't load this folder: {error}.{''.join(causes[:3])}"[:-1]) from error
    return own, unused


def _class_for(config: Any, module: Any) -> Any:
    """The one with the model's head, as an Auto class would choose it."""
    ours, theirs = type(module.config), type(config)
    if ours is theirs:
        return type(module)
    name = type(module).__name__.replace(ours.__name__.removesuffix("Config"), theirs.__name__.removesuffix("Config"))
    for named in (name, *(config.architectures or ())):
        if getattr(kind := getattr(transformers_models.transformers, named, None), "config_class", None) is theirs:
            return kind
    raise BadInput("it is another kind of model")


def _beside_the_library(side: Texts, config: Any) -> Iterator[Finding]:
    scheme = getattr(config, "quantization_config", None) or {}
    rounds = any(group.get("input_activations") for group in scheme.get("config_groups", {}).values())
    if rounds or scheme.get("activation_scheme") or scheme.get("load_in_8bit") or scheme.get("kv_cache_scheme"):
        why = "the folder's weights are decoded and run in float, without its library's kernels"
        yield Gap.whole("the rounding of activations", why)
    for key, value in settings.flattened(side.settings(model_files.CONFIG) or {}):
        if key.endswith("_implementation") and isinstance(value, str) and value not in ("eager", "sdpa"):
            yield Gap.of("kernels", [value], f"config.json names them in {key}, and they may be a repo's code")
    for path in map(side.files.get, (model_files.CONFIG, model_files.GENERATION_CONFIG)):
        if path and path.read_bytes().startswith(codecs.BOM_UTF8):
            why = f"{path.name} starts with a byte order mark, so transformers does not read it. Save it without one"
            yield Fault("weights", "files", why)
