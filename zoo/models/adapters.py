"""Finds a LoRA adapter's config, and the base that it names."""

from pathlib import Path

from zoo.checkpoints.huggingface import model_files
from zoo.checkpoints.huggingface.configs import ADAPTER_FILE
from zoo.checkpoints.huggingface.model_config import read_config
from zoo.checkpoints.io.paths import in_any_case
from zoo.errors import BadInput
from zoo.models import sources


def config_of(model: object) -> Path | None:
    """If the model is an adapter's folder, or its file."""
    if not isinstance(model, str | Path) or not (path := Path(model).expanduser()).exists():
        return None
    is_whole = path.is_dir() and any(model_files.is_stock_weights(one.name) for one in path.iterdir())
    found = in_any_case(path if path.is_dir() else path.parent, ADAPTER_FILE)
    return found if found.is_file() and not is_whole and (path.is_dir() or "adapter" in path.name.lower()) else None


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
