"""Writes a folder that stock `from_pretrained` loads."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from zoo.checkpoints import writing
from zoo.checkpoints.atomic_folder import check_destination, staged_folder
from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.digest import Provenance
from zoo.checkpoints.huggingface import configs, model_config, model_files
from zoo.checkpoints.huggingface.configs import Config
from zoo.checkpoints.reading import open_file
from zoo.checkpoints.tensor import Tensor
from zoo.converters import patterns
from zoo.converters.folder.codes import check_beside_config
from zoo.converters.folder.companions import copy_companion, write_config
from zoo.converters.weights import cast, survival
from zoo.errors import BadInput, Unavailable, warn
from zoo.flags import given
from zoo.options import FLOORS, ConvertOptions
from zoo.options.convert import OF_A_TEXT
from zoo.pipeline.convert.origin import Origin
from zoo.pipeline.convert.parts import Parts, parts_of
from zoo.pipeline.convert.result import READ_BACK, Conversion

if TYPE_CHECKING:
    from zoo.converters.quantize.texts import Texts
    from zoo.models.build import Model

_HALVES = ("float16", "bfloat16")


def options_used(asked: ConvertOptions, has_model: bool) -> Iterator[str]:
    yield "shard_size"
    if asked.quantize:
        yield from (*OF_A_TEXT, "device", *["task"] * (asked.task == "generate"))
    else:
        yield from ("drop_tied", *(FLOORS if asked.dtype in _HALVES else ()))


def convert(origin: Origin, dest: Path, asked: ConvertOptions, result: Conversion) -> None:
    # Only float16 has so little range that the activations of a faithful cast may overflow.
    is_judged = asked.quantize or not origin.as_saved or _rounding(origin, asked) == "float16"
    if not is_judged and (floors := given(asked, *FLOORS)):
        raise BadInput(f"{floors[0]} does not apply: this folder is cast as it stands, and nothing runs it.")
    weights, texts, calibrated_on = _typed(origin.weights, asked), None, None
    with staged_folder(dest, asked.force) as staged, ExitStack() as opened:
        scratch = Path(opened.enter_context(tempfile.TemporaryDirectory(dir=staged.parent)))
        source = parts = parts_of(origin, weights, asked, scratch, opened)
        check_destination(dest, asked.force, parts.companions.files.values())
        is_coded = configs.QUANTIZATION in weights.metadata and not (asked.dtype or asked.quantize)
        config = parts.config if is_coded else _describing(parts, asked, result)
        model = cache(partial(_model_of, origin, source, scratch))
        if asked.quantize:
            from zoo.pipeline.convert.int4_folder import in_compressed_tensors

            parts = replace(parts, config=config)
            parts, texts, calibrated_on = in_compressed_tensors(origin, parts, model, asked, result)
            config = parts.config
        shard_size = int(asked.shard_size) if asked.shard_size else None
        first, *_ = writing.save(
            parts.weights, staged / model_files.WEIGHTS, "safetensors", origin.provenance, shard_size=shard_size
        )
        result.checks.append(READ_BACK)
        write_config(staged / model_files.CONFIG, config)
        for name, path in parts.companions.files.items():
            if model_files.is_stock_weights(path.name):
                _convert_module(path, (staged / name).with_name(model_files.WEIGHTS), asked)
            elif name != model_files.CONFIG and (is_coded or name not in configs.QUANTIZER_FILES):
                copy_companion(path, staged / name)
        if not asked.quantize:
            check_beside_config(parts.weights, staged / model_files.WEIGHTS)
        if (index := staged / model_files.MODULES).exists():
            for name in model_files.module_folders(index):
                (staged / name).mkdir(parents=True, exist_ok=True)
        count, parts = len(parts.weights), replace(parts, weights=source.weights)  # The judge needs the room.
        if is_judged:
            _approve(staged, origin, model, texts, asked, result)
            if result.quality:
                result.quality.calibrated_on = calibrated_on
        else:
            result.was_not_run()
        written = sorted((path for path in staged.rglob("*") if path.is_file()), key=lambda path: (path != first, path))
    result.files = [dest / path.relative_to(staged) for path in written]
    result.tensors, result.warnings = count, list(weights.warnings or result.warnings)
    _report_the_rest(origin, parts, result)


def _rounding(origin: Origin, asked: ConvertOptions) -> str | None:
    is_narrower = asked.dtype in _HALVES and asked.dtype not in model_config.float_types(origin.weights)[:1]
    return "int4" if asked.quantize else asked.dtype if is_narrower else None


def _model_of(origin: Origin, source: Parts, scratch: Path) -> "Model":
    from zoo.pipeline.convert.model_judging import source_model

    return source_model(origin, source, scratch)


def _approve(
    staged: Path,
    origin: Origin,
    source: Callable[[], "Model"],
    texts: "Texts | None",
    asked: ConvertOptions,
    result: Conversion,
) -> None:
    try:
        from zoo.pipeline.convert.model_judging import approve_model
        from zoo.validate.backends import streamed

        model = source()
    except (BadInput, Unavailable) as error:
        if asked.quantize or not origin.as_saved or given(asked, *FLOORS):
            raise
        return result.was_not_run(f"transformers can't load the source: {error}")  # A cast needs no model.
    opener, stored = partial(streamed.of_folder, bool(asked.quantize)), model_config.float_types(origin.weights)
    approve_model(
        staged, model, opener, asked, result, origin.base, _rounding(origin, asked), texts, stored_types=stored
    )


def _typed(weights: Checkpoint, asked: ConvertOptions) -> Checkpoint:
    if not all(isinstance(entry, Tensor) for entry in weights.entries.values()):
        other = next(name for name, entry in weights.entries.items() if not isinstance(entry, Tensor))
        raise BadInput(f"{other} is no plain tensor, so from_pretrained could not read it. Write a .pt file.")
    if asked.dtype:
        return cast.cast(weights, asked.dtype, () if asked.quantize else patterns.spared(asked.keep_float, weights))
    if asked.quantize:
        return cast.dequantize(weights)
    if coded := [name for name, tensor in weights.items() if tensor.quantization or tensor.coding]:
        raise BadInput(
            f"{listing(coded, 2)} are quantized, and from_pretrained can't read their codes. "
            "Add --dtype fp32, fp16 or bf16 for the real values."
        )
    return weights


def _describing(parts: Parts, asked: ConvertOptions, result: Conversion) -> Config:
    """The config for these weights. A loader casts them all to the type that it names."""
    config, types = model_config.without_quantization(parts.config), model_config.float_types(parts.weights)
    stated = model_config.stated_dtype(config)
    if not types or (len(types) > 1 and stated in types and not asked.dtype and parts.module is None):
        return config
    dtype = asked.dtype or types[0]
    if stated and stated != dtype and not asked.dtype and parts.module is None:
        result.notes.append(f"the source's config says {stated}, and the tensors are {dtype}: the new one says so")
    if dtype in _HALVES and (others := _rounded_on_loading(parts.weights, dtype, asked)):
        result.notes.append(f"the config says float32, or from_pretrained would round {listing(others)} to {dtype}")
        dtype = "float32"
    return model_config.with_dtype(config, dtype)


def _rounded_on_loading(weights: Checkpoint, dtype: str, asked: ConvertOptions) -> list[str]:
    """A cast also leaves alone the biases that are nearly zero. They are no reason to load a model in float32."""
    tiny = set(cast.tiny_biases(weights, dtype)) if asked.dtype else ()
    others = [name for name, tensor in weights.items() if tensor.dtype in model_config.FLOATS and tensor.dtype != dtype]
    return [name for name in others if name not in tiny and not survival.is_exact_in(weights[name], dtype)]


def _convert_module(source: Path, dest: Path, asked: ConvertOptions) -> None:
    """The layers that sentence-transformers puts after the encoder."""
    with open_file(source) as weights:
        if asked.dtype:
            weights = cast.cast(weights, asked.dtype)
        dest.parent.mkdir(exist_ok=True)
        label = f"{dest.parent.name}/{source.name}"
        writing.save(weights, dest, "safetensors", Provenance(label, weights.paths, asked.for_provenance))


def _report_the_rest(origin: Origin, parts: Parts, result: Conversion) -> None:
    read = {path.name for path in origin.weights.paths}
    # Where the weights came through a module, they stand in for the model's own.
    left = [
        name
        for name in parts.companions.others
        if name not in read and (origin.as_saved or not model_files.is_stock_weights(name))
    ]
    if left:
        result.skipped = list(dict.fromkeys(result.skipped + left))
        result.notes.append(f"not copied: {listing(left, 12)}")
    if "auto_map" in parts.config:
        result.warnings.append("the config names a repo's own code, which is not copied. The model may need it to load")
        warn(result.warnings[-1])
    if not any(model_files.is_tokenizer(name) or "processor" in name for name in parts.companions.files):
        result.notes.append("the folder has no tokenizer or processor: the source has none")
