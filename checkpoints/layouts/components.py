"""Folders whose index names a subfolder for each component: diffusers pipelines and sentence-transformers models."""

from functools import partial
from pathlib import Path

from zoo.checkpoints import sets
from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.huggingface.configs import read_json
from zoo.checkpoints.io.paths import inside
from zoo.checkpoints.layouts.folder import NoCheckpoint, checkpoint_in
from zoo.checkpoints.pickles.weights import WHOLE_FILE
from zoo.checkpoints.reading import open_folder
from zoo.errors import BadInput


def read(folder: Path, key: str | None) -> Checkpoint:
    indexes = {path.name.lower(): path for path in folder.iterdir()}
    is_pipeline = "model_index.json" in indexes
    index = indexes["model_index.json" if is_pipeline else "modules.json"]
    parts = {}
    for name, needs_weights in (_pipeline if is_pipeline else _modules)(index).items():
        place = inside(folder, name, "component") if name else folder
        if _holds_checkpoint(place):
            parts[name] = partial(open_folder, place, with_rest=bool(name))
        elif needs_weights:
            raise BadInput(f"{index.name} lists the component {name or 'at the top'}, whose weights are missing")
    if not parts:
        raise NoCheckpoint(f"none of the components in {index.name} has weights")
    if len(parts) == 1 and not is_pipeline:
        return next(iter(parts.values()))(key)
    checkpoint = sets.all_of(parts) if key in (None, WHOLE_FILE) else sets.one_of(parts, key, "")
    checkpoint.key, checkpoint.format = key, ""
    checkpoint.files.append(open(index, "rb"))  # noqa: SIM115
    if key is None and not is_pipeline:
        later = listing([name for name in parts if name])
        checkpoint.warnings.append(f"the model has layers of its own in {later}; their names start with the folder's")
    return checkpoint


def _pipeline(index: Path) -> dict[str, bool]:
    """Each component, and whether it must have weights."""
    listed = {
        name: kind[1]
        for name, kind in read_json(index).items()
        if isinstance(kind, list) and len(kind) == 2 and isinstance(kind[1], str)
    }
    weightless = ("Scheduler", "Tokenizer", "Processor", "Extractor", "Guid")
    return {
        name: not any(word in kind for word in weightless) for name, kind in listed.items() if not name.startswith("_")
    }


def _modules(index: Path) -> dict[str, bool]:
    with_weights = ("Transformer", "Dense", "LayerNorm", "StaticEmbedding")
    return {module["path"]: module["type"].endswith(with_weights) for module in read_json(index)}


def _holds_checkpoint(folder: Path) -> bool:
    try:
        return folder.is_dir() and bool(checkpoint_in(folder))
    except NoCheckpoint:
        return False
