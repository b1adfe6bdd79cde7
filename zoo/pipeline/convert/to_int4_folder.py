"""int4-weights as a compressed-tensors folder, which transformers loads."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from zoo.checkpoints import arrays
from zoo.checkpoints.checkpoint import listing
from zoo.checkpoints.huggingface import configs, model_config, model_files
from zoo.checkpoints.huggingface.configs import Config
from zoo.checkpoints.reading import open_folder
from zoo.checkpoints.tensor import Tensor
from zoo.converters import patterns
from zoo.converters.language.comparing import distance
from zoo.converters.language.decoder import Decoder
from zoo.converters.language.texts import texts_of
from zoo.converters.weights import cast, int4_weights
from zoo.errors import BadInput
from zoo.models.gguf.architectures import HEAD
from zoo.models.gguf.settings import of_config
from zoo.models.gguf.tensors import renamed
from zoo.models.gguf.vocabulary import TOKENIZER
from zoo.models.texts import read_tokenizer
from zoo.options import ConvertOptions
from zoo.pipeline.convert import language
from zoo.pipeline.convert.parts import Parts
from zoo.pipeline.convert.result import Conversion


def in_compressed_tensors(parts: Parts, asked: ConvertOptions, result: Conversion) -> Parts:
    """The token table and the head stay in float, as loaders expect."""
    settings = language.settings_for_int4(parts.config)
    row = settings.architecture
    if row.inputs_first:
        raise BadInput(
            f"compressed-tensors packs only Linear layers, and {row.model_class} has none. Write ONNX or GGUF."
        )
    source = renamed(parts.weights, settings)
    spared, dtype = patterns.spared(asked.keep_float, source.sources.values()), model_config.stated_dtype(parts.config)
    matrices = {name: held for name, held in source.tensors.items() if name.startswith("blk.") and len(held.shape) == 2}
    left = [
        name for name, held in matrices.items() if held.shape[1] % int4_weights.RUN or source.sources[name] in spared
    ]
    # A loader casts the scales to the model's type, so they are chosen in it.
    types = {name: int4_weights.block_type(4, dtype) for name in matrices if name not in left}
    texts = texts_of(asked.data, read_tokenizer(parts.companions.files.get(TOKENIZER)), settings, calibrates=True)
    rows, calibrated_on = language.calibrated(settings, source.tensors, types, texts, asked)
    packed = {source.sources[name]: _tensors(held, matrices[name].shape, dtype) for name, held in rows.items()}
    entries = {
        name + ending: stored
        for name, tensor in parts.weights.items()
        for ending, stored in packed.get(name, {"": tensor}).items()
    }
    layers = [row.prefix + source.sources[name].removeprefix(row.prefix).removesuffix(".weight") for name in left]
    if layers:
        result.notes.append(f"left in float, as spared or of a width that is no multiple of 32: {listing(layers)}")
    result.unchecked.append({"what": "from_pretrained", "why": "it needs the package compressed-tensors to load this"})

    def check(folder: Path) -> str:
        own = of_config(model_config.read_config(folder / model_files.CONFIG), [])
        with open_folder(folder, with_rest=False) as written:
            candidate = Decoder(own, renamed(cast.dequantize(written), own).tensors)
            measured = distance(Decoder(settings, source.tensors), candidate, texts.test)
        result.quality = replace(language.judged(measured, "int4", texts, asked), calibrated_on=calibrated_on)
        return language.RAN

    config = parts.config | {configs.QUANTIZATION: _scheme([row.outer[HEAD], *layers])}
    return replace(parts, weights=replace(parts.weights, entries=entries), config=config, check_folder=check)


def _tensors(rows: np.ndarray, shape: tuple[int, ...], dtype: str) -> dict[str, Tensor]:
    codes, scales = int4_weights.Packed.of(rows, shape[1])
    return {
        "_packed": arrays.from_array(codes.reshape(shape[0], -1).view("<i4")),
        "_scale": cast.cast_tensor("a scale", arrays.from_array(scales), dtype),
        "_shape": arrays.from_array(np.array(shape, np.int64)),
    }


def _scheme(ignored: list[str]) -> Config:
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": int4_weights.RUN}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "format": "pack-quantized", "weights": weights}},
        "ignore": ignored,
    }
