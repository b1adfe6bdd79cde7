"""What the four-bit targets share: the calibrating quantizer, and the text that it holds out."""

from collections.abc import Mapping

import numpy as np
import torch

from zoo.checkpoints.huggingface.configs import Config
from zoo.checkpoints.tensor import Tensor
from zoo.converters.quantize.calibrating import quantized
from zoo.converters.quantize.packing import BlockType
from zoo.converters.quantize.texts import Texts
from zoo.errors import BadInput, minding_the_machine
from zoo.models.gguf.architectures import ARCHITECTURES
from zoo.models.gguf.settings import Settings, of_config
from zoo.options import ConvertOptions
from zoo.tasks.base import Samples, Task
from zoo.validate.devices import accelerators, flags

NOTHING_LEFT = "there is nothing to quantize: no matrix is left whose width is a multiple of 32"


def settings_for_int4(config: Config) -> Settings:
    known = [row.model_class for row in ARCHITECTURES.values()]
    if (kind := next(iter(config.get("architectures") or ()), None)) not in known and kind is not None:
        raise BadInput(f"int4-weights is for {', '.join(known)}, and this is {kind}. Use int8-weights.")
    try:
        return of_config(config, [])
    except BadInput as error:
        raise BadInput(f"int4-weights takes the models that zoo can write as GGUF, and {error}") from None


def calibrated(
    settings: Settings,
    tensors: Mapping[str, Tensor],
    types: Mapping[str, BlockType],
    texts: Texts,
    asked: ConvertOptions,
) -> tuple[dict[str, np.ndarray], str]:
    if not types:
        raise BadInput(NOTHING_LEFT)
    device = accelerators.wherever_it_works(asked.device.lower(), accelerators.resolve)
    with minding_the_machine(), flags.arithmetic(device, "fp32", "fastest"):
        return quantized(settings, tensors, types, texts, asked.seed, device)


def held_out(task: Task, texts: Texts) -> Samples:
    pieces = [task.medium.of_tensor(rows, "data") for rows in torch.from_numpy(texts.test).split(2)]
    return Samples(pieces, texts.description)
