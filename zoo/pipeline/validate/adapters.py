"""A LoRA adapter as the model: its merge with the base, in float32."""

import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from zoo.checkpoints.huggingface import model_files
from zoo.checkpoints.huggingface.model_config import read_config
from zoo.checkpoints.io.paths import in_any_case
from zoo.errors import BadInput
from zoo.models import registry, sources
from zoo.options import ValidateOptions
from zoo.progress import progress

_CONFIG = "adapter_config.json"


def config_of(model: object) -> Path | None:
    """If the model is an adapter's folder, or its file."""
    if not isinstance(model, str | Path) or not (path := Path(model).expanduser()).exists():
        return None
    is_whole = path.is_dir() and any(model_files.is_stock_weights(one.name) for one in path.iterdir())
    found = in_any_case(path if path.is_dir() else path.parent, _CONFIG)
    return found if found.is_file() and not is_whole and (path.is_dir() or "adapter" in path.name.lower()) else None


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


def named_base(config: Path) -> str:
    settings = read_config(config)
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    if not (name and isinstance(name, str)):
        raise BadInput(f"{config.parent} is a LoRA adapter that names no base. Give it with --base MODEL.")
    for place in (Path(name), config.parent / name, config.parent.parent / name):
        if model := sources.model_in(place):
            return model
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise BadInput(f"{config.parent} is a LoRA adapter for {name}, which is not here. Give it with --base MODEL.")
    return f"hf:{name}" + (f"@{revision}" if revision else "")
