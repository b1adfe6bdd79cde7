"""Writes a folder that stock `from_pretrained` loads."""

import codecs
import json
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from zoo.checkpoints import writing
from zoo.checkpoints.atomic_folder import check_destination, staged_folder
from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.digest import Provenance
from zoo.checkpoints.huggingface import configs, model_config, model_files
from zoo.checkpoints.huggingface.configs import Config
from zoo.checkpoints.reading import open_file
from zoo.checkpoints.tensor import Tensor
from zoo.converters import patterns
from zoo.converters.weights import cast, survival
from zoo.errors import BadInput, CheckFailed, warn
from zoo.options import ConvertOptions
from zoo.pipeline.convert.codes import check_beside_config
from zoo.pipeline.convert.origin import Origin
from zoo.pipeline.convert.parts import Parts, parts_of
from zoo.pipeline.convert.result import Conversion
from zoo.redaction import public_config


def convert_to_folder(origin: Origin, dest: Path, asked: ConvertOptions, result: Conversion) -> None:
    weights = _typed(origin.weights, asked)
    with staged_folder(dest, asked.force) as staged, ExitStack() as opened:
        scratch = opened.enter_context(tempfile.TemporaryDirectory(dir=staged.parent))
        parts = parts_of(origin, weights, asked, Path(scratch), opened)
        check_destination(dest, asked.force, parts.companions.files.values())
        is_coded = configs.QUANTIZATION in weights.metadata and not (asked.dtype or asked.quantize)
        config = parts.config if is_coded else _describing(parts, asked, result)
        if asked.quantize:
            from zoo.pipeline.convert.to_int4_folder import in_compressed_tensors

            parts = in_compressed_tensors(replace(parts, config=config), asked, result)
            config = parts.config
        shard_size = int(asked.shard_size) if asked.shard_size else None
        first, *_ = writing.save(
            parts.weights, staged / model_files.WEIGHTS, "safetensors", origin.provenance, shard_size=shard_size
        )
        result.checks.append("read back: every tensor has the bytes that were meant")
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
        if parts.check_folder:
            result.checks.append(parts.check_folder(staged))
        written = sorted((path for path in staged.rglob("*") if path.is_file()), key=lambda path: (path != first, path))
    result.files = [dest / path.relative_to(staged) for path in written]
    result.tensors, result.warnings = len(parts.weights), list(weights.warnings or result.warnings)
    _report_the_rest(origin, parts, result)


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
    if not types or (len(types) > 1 and stated in types and not asked.dtype and parts.check_folder is None):
        return config
    dtype = asked.dtype or types[0]
    if stated and stated != dtype and not asked.dtype and parts.check_folder is None:
        result.notes.append(f"the source's config says {stated}, and the tensors are {dtype}: the new one says so")
    if dtype in ("float16", "bfloat16") and (others := _rounded_on_loading(parts.weights, dtype, asked)):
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


def write_config(path: Path, config: Config) -> None:
    _write(path, (json.dumps(public_config(config), indent=2) + "\n").encode())


def copy_companion(source: Path, dest: Path) -> None:
    data = source.read_bytes()
    if dest.suffix == ".json":
        data = data.removeprefix(codecs.BOM_UTF8)  # Loaders fail on it.
        try:
            settings = json.loads(data)
        except ValueError as error:
            raise BadInput(f"{source} is not valid JSON, so the folder would not load ({error})") from None
        if dest.name.endswith("config.json") and public_config(settings) != settings:
            return write_config(dest, settings)
    _write(dest, data)


def _write(dest: Path, data: bytes) -> None:
    dest.parent.mkdir(exist_ok=True)
    dest.write_bytes(data)
    if dest.read_bytes() != data:
        raise CheckFailed(f"{dest.name} does not read back as it was written, so the folder was discarded")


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
