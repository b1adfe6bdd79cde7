"""Writes a language model for llama.cpp, reads it back and runs it before it gets its name."""

from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from zoo.checkpoints import arrays, atomic, model_config, notes
from zoo.checkpoints.formats.gguf import PLAIN_TYPES
from zoo.checkpoints.formats.gguf_writing import write_verified
from zoo.checkpoints.reading import open_file
from zoo.checkpoints.tensor import Tensor
from zoo.converters import cast, patterns
from zoo.converters.gguf import storage
from zoo.converters.language.comparing import Distance, distance
from zoo.converters.language.decoder import Decoder
from zoo.converters.language.texts import Texts, texts_of
from zoo.errors import BadInput, CheckFailed, warn
from zoo.models.gguf import rotary
from zoo.models.gguf.architectures import HEAD
from zoo.models.gguf.settings import Settings, of_config, of_metadata
from zoo.models.gguf.tensors import Renamed, in_file_order, renamed
from zoo.models.gguf.vocabulary import TOKENIZER, vocabulary_metadata
from zoo.options import ConvertOptions
from zoo.pipeline.convert.origin import Origin
from zoo.pipeline.convert.parts import Parts, parts_of
from zoo.pipeline.convert.result import Conversion, Quality
from zoo.progress import progress
from zoo.tasks.figures import KL, TOP1, Figure
from zoo.validate.policy import limits

_EXACT_KL = 1e-6


def convert_to_gguf(origin: Origin, dest: Path, asked: ConvertOptions, result: Conversion) -> None:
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
            raise BadInput("there is nothing to quantize: no matrix is left whose width is a multiple of 32")
        texts = texts_of(asked.data, files[TOKENIZER], vocabulary, settings.context, recipe.calibrates)
        rounded: dict[str, Tensor] = {}
        calibrated_on = None
        if recipe.calibrates:
            from zoo.converters.language.calibrating import quantized

            rounded, calibrated_on = quantized(settings, source.tensors, types, texts, asked.seed)
        tensors = _stored(source, types, settings, rounded)
        metadata = _general(origin, settings, recipe) | settings.metadata() | vocabulary
        with progress(
            f"writing {dest.name}", 2 * sum(held.stored_bytes for held in tensors.values()), in_bytes=True
        ) as advance:
            found = write_verified(staged, metadata, tensors, advance)
        counts = Counter(types.values()).most_common()
        result.checks.append(
            f"read back: settings, tokenizer and tensors ({', '.join(f'{count} {kind}' for kind, count in counts)})"
        )
        measured = _run(staged, found, Decoder(settings, source.tensors), texts)
        result.quality = _judge(measured, recipe.rounding if chosen else None, texts, asked, result)
        result.quality.calibrated_on = calibrated_on
        origin.weights.check_unchanged()
        with atomic.locked(dest.parent):
            atomic.check_destination(dest, asked.force)
            atomic.publish(staged, dest)
    result.files, result.tensors = [dest], len(tensors)
    result.unchecked.append({"what": "llama.cpp", "why": "zoo ran the file's decoded weights in its own code"})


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
    source: Renamed, types: Mapping[str, str], settings: Settings, rounded: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """`rounded` holds the blocks of those that a calibrating quantizer has made."""
    tensors = {}
    if settings.rotary and settings.rotary.slowdowns:
        tensors[rotary.FACTORS] = arrays.from_array(np.array(settings.rotary.slowdowns, np.float32))
    for name, tensor in source.tensors.items():
        stored = rounded.get(name) or storage.encoded(source.sources[name], tensor, types[name])
        tensors[name] = storage.as_weight(in_file_order(name, stored, settings), types[name], tensor.shape)
    return tensors


def _run(path: Path, metadata: Mapping[str, Any], reference: Decoder, texts: Texts) -> Distance:
    """The file runs on its own settings and in llama.cpp's order of rows, the source on its config."""
    architecture = reference.settings.architecture
    with open_file(path) as written:
        slowdowns = tuple(written[rotary.FACTORS].numpy().tolist()) if rotary.FACTORS in written else ()
        candidate = Decoder(of_metadata(architecture, metadata, slowdowns), written, architecture.rotates_pairs)
        return distance(reference, candidate, texts.test)


def _judge(found: Distance, rounding: str | None, texts: Texts, asked: ConvertOptions, result: Conversion) -> Quality:
    """With no rounding, the file holds the source's very values."""
    if found.kl == np.inf:
        raise CheckFailed(f"the logits on {texts.description} are not finite, so the file was discarded")
    ceiling, floor = (limits.of_figure(name, rounding or "float16", asked) for name in (KL, TOP1))
    ceiling = _EXACT_KL if rounding is None and asked.max_kl is None else ceiling
    figures = [Figure(KL, found.kl, "nats", found.kl_error, ceiling), Figure(TOP1, found.top1, "share", None, floor)]
    floor_db = limits.LEAST_SNR_DB if asked.min_snr is None else asked.min_snr
    quality = Quality(found.snr_db, floor_db, texts.description, found.top1, floor, figures=figures)
    if not quality.passed:
        raise CheckFailed(
            f"the result has {figures[0]}, {figures[1]} and {found.snr_db:.1f} dB (floor {floor_db:g}) on "
            f"{texts.description}, so it was discarded.\nSpare layers with --keep-float, or move the limit with "
            "--max-kl, --min-agreement or --min-snr."
        )
    result.checks.append("ran its decoded weights on its own settings, beside the source")
    return quality
