"""A LoRA adapter as the model: its merge with the base, in float32."""

import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from zoo.errors import BadInput
from zoo.models import registry, sources
from zoo.models.adapters import named_base
from zoo.options import ValidateOptions
from zoo.progress import progress


@progress("merging the adapter")
def merged(config: Path, asked: ValidateOptions, held: ExitStack) -> tuple[str, ValidateOptions]:
    """The model and the options that stand for it."""
    from zoo.pipeline.convert.run import convert_checkpoint

    asked.refuse(("checkpoint", "random_weights"), "the model is an adapter, whose weights are its own and its base's")
    base, folder = (
        asked.base or named_base(config),
        Path(held.enter_context(tempfile.TemporaryDirectory(prefix="zoo-"))),
    )
    if not isinstance(base, str | Path) or not (sources.is_model(base) or sources.model_in(sources.existing(base))):
        raise BadInput("an adapter's --base is a model's name or folder: weights alone have no code to run.")
    base, has_one = str(base), asked.candidate is not None or asked.server
    asked = replace(asked, base=base if has_one else None)
    if registry.resolve(base).library == "hf":
        folder /= sources.label(config.parent)  # A record goes by this name.
        convert_checkpoint(config.parent, f"{folder}/", base=base, dtype="fp32")
        return str(folder), asked
    convert_checkpoint(config.parent, folder / "merged.safetensors", base=base, dtype="fp32")
    return base, replace(asked, checkpoint=str(folder / "merged.safetensors"))
