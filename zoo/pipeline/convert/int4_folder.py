"""int4-weights as a compressed-tensors folder, which transformers loads."""

from collections.abc import Callable
from dataclasses import replace

from zoo.checkpoints.checkpoint import listing
from zoo.checkpoints.huggingface import configs, model_config
from zoo.converters import patterns
from zoo.converters.folder import compressed_tensors
from zoo.converters.quantize.texts import Texts, texts_of
from zoo.converters.weights import int4_weights
from zoo.errors import BadInput
from zoo.models.build import Model
from zoo.models.gguf.architectures import HEAD
from zoo.models.gguf.tensors import renamed
from zoo.models.gguf.vocabulary import TOKENIZER
from zoo.models.texts import read_tokenizer
from zoo.options import ConvertOptions
from zoo.pipeline.convert import calibration
from zoo.pipeline.convert.origin import Origin
from zoo.pipeline.convert.parts import Parts
from zoo.pipeline.convert.result import Conversion


def in_compressed_tensors(
    origin: Origin, parts: Parts, model: Callable[[], Model], asked: ConvertOptions, result: Conversion
) -> tuple[Parts, Texts, str]:
    """With its text, and what it was calibrated on. The token table and the head stay in float, as loaders expect."""
    settings = calibration.settings_for_int4(parts.config)
    row = settings.architecture
    if row.inputs_first:
        raise BadInput(
            f"compressed-tensors packs only Linear layers, and {row.model_class} has none. Write ONNX or GGUF."
        )
    source = renamed(parts.weights, settings)
    spared, dtype = patterns.spared(asked.keep_float, source.sources.values()), model_config.stated_dtype(parts.config)
    matrices = {
        name: tensor for name, tensor in source.tensors.items() if name.startswith("blk.") and len(tensor.shape) == 2
    }
    left = [
        name
        for name, tensor in matrices.items()
        if tensor.shape[1] % int4_weights.RUN or source.sources[name] in spared
    ]
    # A loader casts the scales to the model's type, so they are chosen in it.
    types = {name: int4_weights.block_type(4, dtype) for name in matrices if name not in left}
    texts = texts_of(asked.data, read_tokenizer(parts.companions.files.get(TOKENIZER)), settings, calibrates=True)
    origin.note_weights(model().module)  # It reads them all, and calibrating pages them out again.
    rows, calibrated_on = calibration.calibrated(model().module, settings, source, types, texts, asked)
    packed = {
        source.sources[name]: compressed_tensors.tensors(blocks, matrices[name].shape, dtype)
        for name, blocks in rows.items()
    }
    entries = {
        name + ending: stored
        for name, tensor in parts.weights.items()
        for ending, stored in packed.get(name, {"": tensor}).items()
    }
    layers = [row.prefix + source.sources[name].removeprefix(row.prefix).removesuffix(".weight") for name in left]
    if layers:
        result.notes.append(f"left in float, as spared or of a width that is no multiple of 32: {listing(layers)}")
    config = parts.config | {configs.QUANTIZATION: compressed_tensors.scheme([row.outer[HEAD], *layers])}
    return replace(parts, weights=replace(parts.weights, entries=entries), config=config), texts, calibrated_on
