"""Which layers `--keep-float` spares."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from zoo.errors import BadInput
from zoo.models.registry import suggestion


def spared(patterns: Sequence[str], names: Iterable[str]) -> set[str]:
    """A pattern names a tensor, a layer, or a module and all inside it. One that names nothing is a mistake."""
    names, found = list(names), set()
    for pattern in patterns:
        matches = {name for name in names if covers(pattern, name)}
        if not matches:
            raise BadInput(f"--keep-float {pattern!r} matches no layer.{suggestion(pattern, names[:5000])}")
        found |= matches
    return found


def covers(pattern: str, name: str) -> bool:
    return name == pattern or any(fnmatchcase(name, pattern + rest) for rest in ("", ".*", "/*"))
