"""Refuses a misspelt model or a missing file at once, before torch is imported."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

from zoo.errors import BadInput
from zoo.models import registry, sources

_FILES = ("candidate", "checkpoint", "base", "inputs", "expect", "run")


def check_names(model: str, keywords: Mapping[str, Any]) -> None:
    if not (sources.is_url(model) or os.path.exists(os.path.expanduser(model))):
        with warnings.catch_warnings(action="ignore"):  # Building it says how the name is read.
            registry.resolve(model)
        _check_code(model)
    check_files(*map(keywords.get, _FILES))


def check_files(*given: object) -> None:
    """Each may be a model too. What is no text is left to whoever opens it."""
    for name in (name for name in given if isinstance(name, str) and not sources.is_url(name)):
        _check_code(name)
        if not sources.is_model(name):
            sources.existing(name)


def _check_code(name: str) -> None:
    code = name.rpartition(":")[0]
    if code.lower().endswith(".py") and not os.path.exists(os.path.expanduser(code)):
        raise BadInput(f"{code}: no such file")
