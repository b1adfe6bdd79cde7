"""Move model weights between formats, precisions and devices, and check that it is still the same model."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that `import zoo` and `zoo --help` load no torch.
_HOMES = {
    "BadInput": "zoo.errors",
    "CheckFailed": "zoo.errors",
    "Report": "zoo.validate.core.report",
    "Unavailable": "zoo.errors",
    "ZooError": "zoo.errors",
    "ZooWarning": "zoo.errors",
    "assert_same_model": "zoo.pipeline.validate.run",
    "convert_checkpoint": "zoo.pipeline.convert.run",
    "load_checkpoint": "zoo.pipeline.load",
    "load_model": "zoo.pipeline.load",
    "open_checkpoint": "zoo.pipeline.load",
    "validate_model": "zoo.pipeline.validate.run",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'zoo' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
