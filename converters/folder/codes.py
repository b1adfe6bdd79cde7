"""A stock loader learns from config.json alone whether the weights beside it are codes."""

import re
from pathlib import Path

from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.huggingface import configs, model_files
from zoo.errors import BadInput


def check_beside_config(weights: Checkpoint, dest: Path) -> None:
    """Refuses to write the file that `from_pretrained` would read, where the folder's config describes another."""
    if not (model_files.is_stock_weights(dest.name) and (dest.parent / model_files.CONFIG).is_file()):
        return
    with Checkpoint({}) as beside:
        configs.attach(beside, dest.parent)
    stated, own = _method(beside), _method(weights)
    if own is None and stated is not None and not _holds_codes(weights):
        raise BadInput(
            f"the config.json beside {dest.name} says that it is quantized with {stated}, and these weights are not, "
            "so from_pretrained would misread them. Write a folder, which gets a config of its own."
        )
    if (own != stated) if own else (stated is None and _holds_codes(weights)):
        raise BadInput(
            f"these weights are quantized{f' with {own}' if own else ''}, and the config.json beside {dest.name} does "
            "not say so: from_pretrained would misread their codes. Add --dtype fp32, fp16 or bf16 for the real "
            "values, or use the config.json that they came with."
        )


def _method(checkpoint: Checkpoint) -> str | None:
    if (text := checkpoint.metadata.get(configs.QUANTIZATION)) is None:
        return None
    named = re.search(r'"quant_method": *"([^"]*)"', text)  # A malformed config can still be copied.
    return named[1].lower() if named else "an unknown method"


def _holds_codes(weights: Checkpoint) -> bool:
    from zoo.checkpoints.encodings.table import Undecodable, recognise

    try:
        return bool(recognise(weights).weights)
    except Undecodable:
        return True
