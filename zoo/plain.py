"""Values as JSON, and sizes as people write them."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from zoo.errors import BadInput

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def to_json(value: Any) -> str:
    return json.dumps(finite(value), indent=2, default=str)


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def parse_size(flag: str, text: str) -> int:
    found = re.fullmatch(r"\s*(\d{1,18}\.?\d*|\.\d+)\s*([kmgt]i?|)b?\s*", text.lower())
    size = int(float(found[1]) * _UNITS[found[2]]) if found else 0
    if size < 1:
        raise BadInput(f"{flag} takes a size such as 2GB or 500MiB, not {text!r}.")
    return size


def human_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"
