"""Makes a subject of a folder with transformers' own loader. None of a repo's code runs."""

import codecs
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.encodings.table import gathered
from zoo.checkpoints.huggingface import model_files
from zoo.checkpoints.reading import open_path, open_source
from zoo.errors import BadInput
from zoo.models import pretrained, registry, sources, transformers_models
from zoo.models.matching import COUNTER, Mismatch
from zoo.models.records import HubFile, ModelRecord
from zoo.models.sentence_steps import step_folders
from zoo.models.stored import type_as_stored
from zoo.models.stored_types import in_stored_types
from zoo.models.texts import Texts
from zoo.models.torch_state import from_state_dict
from zoo.options import STORED
from zoo.validate.backends import onnx, weights
from zoo.validate.backends.module.opening import of_port
from zoo.validate.core.findings import Finding, Gap, Note
from zoo.validate.core.stored import declares_compensation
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
    try:
        config = transformers_models.config_of(record, type(model.module.config))
    except BadInput as error:
        raise Mismatch(f"nobody can load this folder: {model_files.CONFIG}: {error}") from error
    if onnx.recognises(source):
        subject = onnx.open_subject(source, request, reference)
    elif request.key or request.map_file:
        subject = weights.open_subject(replace(source, path=folder), request, reference)
        subject = subject.with_findings(Gap.whole("from_pretrained", "--key or --map says how to read the weights"))
    else:
        subject, own = _loaded(folder, record, config, request, reference)
    ours, theirs = Texts(model.record), Texts(record)
    checks = [partial(settings.check, model.module, config, True, own), partial(tokenizer.check, model, theirs)]
    checks += [partial(generation.check, model, theirs, config), partial(_beside_the_library, folder, config)]
    if model.record.library == "hf":
        checks += [partial(processor.check, ours, theirs), partial(sentences.check, ours, theirs)]
    return replace(subject, label=label).checked_by(*checks)


def _loaded(
    folder: Path, record: ModelRecord, config: Any, request: Request, reference: Subject
) -> tuple[Subject, Any]:
    module: Any = reference.model.module
    with _weights_in(folder) as file:
        floats = gathered(file)
        coded = [name for name, tensor in floats.items() if tensor.coding or tensor.quantization]
        own, unused = _module(folder, config, floats, coded, module)
        state = own.state_dict()
        # Its kernels are not run, so decoded weights stay in float32 and keep their encodings.
        held = weights.of_checkpoint(reference, file, request) if coded else None
        stored = held.stored if held else weights.stored_of(in_stored_types(from_state_dict(state), floats), reference)
        declared = declares_compensation(file)
    is_the_same_code = type(own) is type(module) and not any(settings.compared(module, config, True, own).values())
    if held and is_the_same_code:
        return held, own
    port = of_port(reference, own, replace(request, precision="fp32") if request.precision == STORED else request)
    if not held and (half := port.runtime.stored_type) and half == type_as_stored(module):
        port.runtime.is_as_stored = transformers_models.config_of(reference.model.record).dtype in (
            half,
            None,
        )
    steps = tuple(f"{name}." for name in step_folders(record))
    unused = [name for name in unused if not name.startswith(steps)]
    gap = Gap.of("entries of the file", unused, "from_pretrained has no use for them", applies=False)
    is_named_alike = state.keys() == module.state_dict().keys()
    subject = replace(port, stored=stored if is_named_alike else port.stored, is_port=not is_the_same_code, checks=())
    return replace(subject, declares_compensation=declared).with_findings(gap), own


def _weights_in(folder: Path) -> Checkpoint:
    """The file that transformers takes. What lies beside it is no concern of that loader."""
    if not (names := model_files.main_weights([path.name for path in folder.iterdir()])):
        open_source(folder).close()  # It says what is wrong with a folder that holds none.
        raise Mismatch(f"nobody can load this folder: from_pretrained looks for {model_files.WEIGHTS}, or its index")
    return open_path(folder / min(names))


def _module(folder: Path, config: Any, file: Checkpoint, coded: list[str], module: Any) -> tuple[Any, list[str]]:
    """With the tensors that it has no use for. Raises Mismatch, with the settings that may be the cause."""
    is_quantized = any(getattr(config, name, None) for name in ("quantization_config", "quantization"))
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


def _beside_the_library(folder: Path, config: Any) -> Iterator[Finding]:
    scheme = getattr(config, "quantization_config", None) or {}
    rounds = any(group.get("input_activations") for group in scheme.get("config_groups", {}).values())
    if rounds or scheme.get("activation_scheme") or scheme.get("load_in_8bit") or scheme.get("kv_cache_scheme"):
        why = "the folder's weights are decoded and run in float, without its library's kernels"
        yield Gap.whole("the rounding of activations", why)
    for path in (folder / model_files.CONFIG, folder / model_files.GENERATION_CONFIG):
        if path.is_file() and path.read_bytes().startswith(codecs.BOM_UTF8):
            yield Note(f"{path.name} starts with a byte order mark. zoo reads past it, and transformers does not")
