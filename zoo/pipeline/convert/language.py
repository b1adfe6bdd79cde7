"""What the conversions of a language model share: the calibrating quantizer, and the limits on what was lost."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from zoo.checkpoints.huggingface.configs import Config
from zoo.checkpoints.tensor import Tensor
from zoo.converters.language.comparing import Distance
from zoo.converters.language.texts import Texts
from zoo.errors import BadInput, CheckFailed, minding_the_machine
from zoo.models.gguf.architectures import ARCHITECTURES
from zoo.models.gguf.settings import Settings, of_config
from zoo.options import ConvertOptions
from zoo.pipeline.convert.result import Quality
from zoo.tasks.figures import KL, TOP1, Figure
from zoo.validate.policy.allowances import LEAST_AGREEMENT, LEAST_SNR_DB
from zoo.validate.policy.judge import Policy

if TYPE_CHECKING:
    from zoo.converters.quantize.packing import BlockType

EXACT_KL = 1e-6
RAN = "ran its decoded weights on its own settings, beside the source"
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
    types: Mapping[str, "BlockType"],
    texts: Texts,
    asked: ConvertOptions,
) -> tuple[dict[str, np.ndarray], str]:
    from zoo.converters.language.calibrating import quantized
    from zoo.validate.devices import accelerators, flags

    if not types:
        raise BadInput(NOTHING_LEFT)
    device = accelerators.wherever_it_works(asked.device.lower(), accelerators.resolve)
    with minding_the_machine(), flags.arithmetic(device, "fp32", "fastest"):
        return quantized(settings, tensors, types, texts, asked.seed, device)


def judged(found: Distance, rounding: str | None, texts: Texts, asked: ConvertOptions) -> Quality:
    """With no rounding, the file holds the source's very values."""
    if found.kl == np.inf:
        raise CheckFailed(f"the logits on {texts.description} are not finite, so the result was discarded")
    ceiling, floor = (
        Policy(floors=asked.floors).floor(KL, rounding or "float16"),
        asked.min_agreement or LEAST_AGREEMENT,
    )
    ceiling = EXACT_KL if rounding is None and asked.max_kl is None else ceiling
    figures = [Figure(KL, found.kl, "nats", found.kl_error, ceiling), Figure(TOP1, found.top1, "share", None, floor)]
    floor_db = LEAST_SNR_DB if asked.min_snr is None else asked.min_snr
    quality = Quality(found.snr_db, floor_db, texts.description, found.top1, floor, figures=figures)
    if not quality.passed:
        raise CheckFailed(
            f"the result has {figures[0]}, {figures[1]} and {found.snr_db:.1f} dB (floor {floor_db:g}) on "
            f"{texts.description}, so it was discarded.\nSpare layers with --keep-float, or move the limit with "
            "--max-kl, --min-agreement or --min-snr."
        )
    return quality
