"""A diffusers component's config against the model's. A pipeline reads some settings that the module never does."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from zoo.errors import BadInput, blaming
from zoo.models import diffusers_models
from zoo.validate.core.findings import Fault, Finding, Measurement
from zoo.validate.settings.config import by_key


def check(module: Any, folder: Path) -> Iterator[Finding]:
    try:
        with torch.device("meta"), blaming("diffusers can't build it"):
            own = diffusers_models.construct(folder, {})
    except BadInput as error:
        yield Fault("weights", "settings", f"config.json: {error}")
        return
    yield Measurement("weights", "settings", by_key(_settings(module), _settings(own), "config.json: "))


def _settings(module: Any) -> dict[str, Any]:
    """With the defaults of all that the file leaves out."""
    found = json.loads(module.to_json_string())
    return {"class": type(module).__name__} | {key: value for key, value in found.items() if not key.startswith("_")}
