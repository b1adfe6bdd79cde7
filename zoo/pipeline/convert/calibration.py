"""What the four-bit targets share: the calibrating quantizer, and the text that it holds out."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from zoo.checkpoints import arrays
from zoo.checkpoints.huggingface.configs import Config
from zoo.converters.quantize.calibrating import quantized
from zoo.converters.quantize.language_model import LanguageModel
from zoo.converters.quantize.packing import BlockType
from zoo.converters.quantize.texts import Texts
from zoo.errors import BadInput, minding_the_machine
from zoo.models.gguf.architectures import ARCHITECTURES, HEAD, ROUTER
from zoo.models.gguf.settings import Settings, of_config
from zoo.models.gguf.tensors import Renamed, half_of
from zoo.options import ConvertOptions
from zoo.tasks.base import Samples, Task
from zoo.validate.devices import accelerators, flags

NOTHING_LEFT = "there is nothing to quantize: no matrix is left whose width is a multiple of 32"


def settings_for_int4(config: Config) -> Settings:
    known = [row.model_class for row in ARCHITECTURES.values() if ROUTER not in row.inner]
    if (kind := next(iter(config.get("architectures") or ()), None)) not in known and kind is not None:
        raise BadInput(f"int4-weights is for {', '.join(known)}, and this is {kind}. Use int8-weights.")
    try:
        return of_config(config, [])
    except BadInput as error:
        raise BadInput(f"int4-weights takes the models that zoo can write as GGUF, and {error}") from None


def calibrated(
    module: nn.Module,
    settings: Settings,
    source: Renamed,
    types: Mapping[str, BlockType],
    texts: Texts,
    asked: ConvertOptions,
) -> tuple[dict[str, np.ndarray], str]:
    """By llama.cpp's names."""
    if not types:
        raise BadInput(NOTHING_LEFT)
    device = accelerators.wherever_it_works(asked.device.lower(), accelerators.resolve)
    with minding_the_machine(), flags.arithmetic(device, "fp32", "fastest"):
        model = LanguageModel(module, device)
        own = {name: source.parameters[name] if name != f"{HEAD}.weight" else model.head for name in types}
        rows, told = quantized(model, settings, {own[name]: kind for name, kind in types.items()}, texts, asked.seed)
    return {name: half_of(name, arrays.from_array(rows[own[name]])).numpy() for name in types}, told


def held_out(task: Task, texts: Texts) -> Samples:
    pieces = [task.medium.of_tensor(rows, "data") for rows in torch.from_numpy(texts.test).split(2)]
    return Samples(pieces, texts.description)
