"""Writes a language model for llama.cpp, a tensor at a time."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from zoo.checkpoints import arrays, notes
from zoo.checkpoints.formats.gguf import PLAIN_TYPES
from zoo.checkpoints.formats.gguf_writing import write_verified
from zoo.checkpoints.huggingface import model_config, model_files
from zoo.checkpoints.io import atomic
from zoo.checkpoints.tensor import Tensor
from zoo.converters import patterns
from zoo.converters.gguf import heads, storage
from zoo.converters.gguf.blocks import BLOCK_TYPES
from zoo.converters.quantize.language_model import LanguageModel
from zoo.converters.quantize.texts import texts_of
from zoo.converters.weights import cast
from zoo.errors import BadInput, CheckFailed, warn
from zoo.models.gguf import rotary
from zoo.models.gguf.architectures import HEAD
from zoo.models.gguf.settings import Settings, of_config
from zoo.models.gguf.tensors import Renamed, in_file_order, renamed
from zoo.models.gguf.vocabulary import TOKENIZER, name_for, vocabulary_metadata
from zoo.models.texts import read_tokenizer
from zoo.options import ConvertOptions
from zoo.options.convert import OF_A_TEXT
from zoo.pipeline.convert import calibration
from zoo.pipeline.convert.model_judging import approve_model, source_model
from zoo.pipeline.convert.origin import Origin
from zoo.pipeline.convert.parts import Parts, parts_of
from zoo.pipeline.convert.result import Conversion
from zoo.progress import progress
from zoo.validate.backends.gguf import opening
from zoo.validate.core.subject import Request


def options_used(asked: ConvertOptions, has_model: bool) -> Iterator[str]:
    if asked.quantize and asked.dtype:
        raise BadInput("--quantize and --dtype both choose a GGUF file's types: give one of them.")
    yield from (*OF_A_TEXT, *["task"] * (asked.task == "generate"))
    if asked.quantize and storage.RECIPES[asked.quantize].calibrates:
        yield "device"


def convert(origin: Origin, dest: Path, asked: ConvertOptions, result: Conversion) -> None:
    with atomic.staging(dest) as folder, ExitStack() as opened:
        staged, scratch = folder / "staged.gguf", folder / "saved"
        scratch.mkdir()
        parts = parts_of(origin, cast.dequantize(origin.weights), asked, scratch, opened)
        settings = _within_its_window(of_config(parts.config, result.notes), result)
        source = renamed(parts.weights, settings)
        files = parts.companions.files
        vocabulary = vocabulary_metadata(files, parts.config, settings.vocabulary, result.notes)
        _report_the_rest(parts, source, settings, result)
        chosen = asked.quantize or asked.dtype
        recipe = storage.RECIPES.get(chosen or model_config.float_types(parts.weights)[0], storage.RECIPES["float32"])
        spared = patterns.spared(asked.keep_float, source.sources.values())
        kept = [name for name, own in source.sources.items() if own in spared]
        types = storage.types_of(source.tensors, recipe if chosen else None, kept, result.notes)
        if asked.quantize and all(kind in PLAIN_TYPES for kind in types.values()):
            raise BadInput(calibration.NOTHING_LEFT)
        texts = texts_of(asked.data, read_tokenizer(files[TOKENIZER]), settings, recipe.calibrates)
        rounded: dict[str, np.ndarray] = {}
        calibrated_on = None
        files.pop(model_files.MODULES, None)  # The file is the language model, without sentence-transformers' steps.
        model = cache(partial(source_model, origin, parts, scratch))
        if recipe.calibrates:
            origin.note_weights(model().module)
            types |= heads.type_for_outliers(LanguageModel(model().module), types, texts.test[:1], result.notes)
            blocks = {name: BLOCK_TYPES[kind] for name, kind in types.items() if kind in BLOCK_TYPES}
            rounded, calibrated_on = calibration.calibrated(model().module, settings, source, blocks, texts, asked)
        tensors = _stored(source, types, settings, rounded)
        metadata = _general(origin, settings, recipe) | settings.metadata() | vocabulary
        metadata["general.name"] = name_for(metadata["general.name"], files)
        with progress(
            f"writing {dest.name}", 2 * sum(tensor.stored_bytes for tensor in tensors.values()), in_bytes=True
        ) as advance:
            write_verified(staged, metadata, tensors, advance)
        counts = Counter(types.values()).most_common()
        result.checks.append(
            f"read back: settings, tokenizer and tensors ({', '.join(f'{number} {kind}' for kind, number in counts)})"
        )
        count = len(tensors)
        del tensors, rounded  # The judge needs the room.
        streamed = partial(opening.of_file, request=Request(allowed=(opening.LLAMA_CPP,)), is_streamed=True)
        try:
            approve_model(
                staged, model(), streamed, asked, result, origin.base, recipe.rounding, texts, settings.window
            )
        except CheckFailed as error:
            if recipe.file_type != "MOSTLY_F16":
                raise
            raise CheckFailed(f"{error}\nIf its activations overflow float16, try --dtype bf16.") from error
        if result.quality:
            result.quality.calibrated_on = calibrated_on
        origin.weights.check_unchanged()
        with atomic.locked(dest.parent):
            atomic.check_destination(dest, asked.force)
            atomic.publish(staged, dest)
    result.files, result.tensors = [dest], count


def _within_its_window(settings: Settings, result: Conversion) -> Settings:
    if not (window := settings.window):
        return settings
    name = settings.architecture.name
    warn(f"llama.cpp's {name} has no sliding window, so the file is this model only up to {window} tokens")
    result.notes.append(f"the context length is the sliding window's {window}, in place of {settings.context}")
    return replace(settings, context=window)


def _report_the_rest(parts: Parts, source: Renamed, settings: Settings, result: Conversion) -> None:
    result.warnings = parts.weights.warnings or result.warnings
    if source.buffers:
        result.skipped = result.skipped + source.buffers
        result.notes.append(
            f"left out {len(source.buffers)} buffers that the model makes itself, as {source.buffers[0]}"
        )
    if settings.tied and f"{HEAD}.weight" in source.tensors:
        result.notes.append("the config ties the head to the token table, but the weights have a head of their own")
    if settings.rotary and rotary.LONG in settings.rotary.slowdowns:
        result.notes.append(
            f"llama.cpp takes the long rotary factors once its context is over {settings.rotary.original_length} "
            "tokens, and the model only once the text is"
        )
    if "auto_map" in parts.config:
        result.notes.append(f"the repo's own code is not used: this is {settings.architecture.model_class}")


def _general(origin: Origin, settings: Settings, recipe: storage.Recipe) -> dict[str, Any]:
    provenance = origin.provenance.final()
    return {
        "general.architecture": settings.architecture.name,
        "general.type": "model",
        "general.name": provenance["source"].removeprefix("hf:").rpartition("/")[2] or "model",
        "general.file_type": int(gguf.LlamaFileType[recipe.file_type]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        "zoo": notes.dumps({}, provenance),
    }


def _stored(
    source: Renamed, types: Mapping[str, str], settings: Settings, rounded: Mapping[str, np.ndarray]
) -> dict[str, Tensor]:
    """`rounded` holds the blocks of those that a calibrating quantizer has made."""
    slowdowns = settings.rotary.slowdowns if settings.rotary else {}
    tensors = {name: arrays.from_array(np.array(values, np.float32)) for name, values in slowdowns.items()}
    for name, tensor in source.tensors.items():
        stored = (
            arrays.from_array(rounded[name])
            if name in rounded
            else storage.encoded(source.sources[name], tensor, types[name])
        )
        tensors[name] = storage.as_weight(in_file_order(name, stored, settings), types[name], tensor.shape)
    return tensors
