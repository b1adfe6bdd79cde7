"""Finds and downloads a model's public weights."""

import re
from dataclasses import replace
from pathlib import Path

from zoo.download import urls
from zoo.errors import BadInput
from zoo.models import diffusers_models, registry
from zoo.models.records import HubFile, ModelRecord, Preprocessing


def completed(record: ModelRecord) -> ModelRecord:
    """With what only the model's library knows: its weights, input shape and preprocessing."""
    if record.registered or record.library not in ("timm", "torchvision"):
        return record
    return _from_timm(record) if record.library == "timm" else _from_torchvision(record)


def is_cached(record: ModelRecord) -> bool:
    if isinstance(record.weights, HubFile):
        from zoo.download import hub

        return hub.is_cached(record.weights)
    return record.weights is not None and urls.cache_path(record.weights).exists()


def pull(record: ModelRecord) -> Path:
    if record.library == "diffusers":
        return diffusers_models.weights_in(Path(record.architecture))
    if record.library == "hf" and Path(record.architecture).is_dir():
        return Path(record.architecture)
    if isinstance(record.weights, HubFile):
        from zoo.download import hub

        if record.library == "hf":
            hub.fetch(replace(record.weights, filename="config.json", sha256=None))
        return hub.fetch_weights(record.weights)
    if record.weights is None:
        raise BadInput(f"{record.name} has no public weights. Use --random-weights or --checkpoint FILE.")
    stated_hash = re.search(r"-([0-9a-f]{8,})\.\w+$", record.weights)
    return urls.download(record.weights, stated_hash[1] if stated_hash else None)


def _from_timm(record: ModelRecord) -> ModelRecord:
    import timm

    name = record.architecture
    try:
        config = timm.models.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:  # an unknown tag
        config = None
    if config is None:
        if name in timm.list_models():
            return record
        known = timm.list_pretrained() if "." in name else timm.list_models()
        raise BadInput(f"timm has no model {name!r}.{registry.suggestion(name, known)}")
    weights: HubFile | str | None = config.url or None
    if config.hf_hub_id:
        repo, _, revision = config.hf_hub_id.partition("@")
        wanted = HubFile(repo, revision or None, filename=config.hf_hub_filename or "model.safetensors")
        weights = registry.pinned(wanted)
    preprocessing = Preprocessing(config.crop_pct, config.interpolation, tuple(config.mean), tuple(config.std))
    return replace(record, weights=weights, input_shape=tuple(config.input_size), preprocessing=preprocessing)


def _from_torchvision(record: ModelRecord) -> ModelRecord:
    from torchvision import models

    name = record.architecture.lower()
    if name not in models.list_models():
        raise BadInput(f"torchvision has no model {name!r}.{registry.suggestion(name, models.list_models())}")
    weights = models.get_model_weights(name).DEFAULT
    record = replace(record, architecture=name, weights=weights.url)
    steps = weights.transforms()
    if len(getattr(steps, "crop_size", ())) != 1:  # not an image classifier
        return record
    size = steps.crop_size[0]
    preprocessing = Preprocessing(
        size / steps.resize_size[0], steps.interpolation.value, tuple(steps.mean), tuple(steps.std)
    )
    return replace(record, input_shape=(3, size, size), preprocessing=preprocessing)
