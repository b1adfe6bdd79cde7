"""What commands print. Names from users' files stay text: no markup is read, and control characters are escaped."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO

from zoo.plain import to_json

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_results: TextIO | None = None


@contextmanager
def stdout_for_results_only() -> Iterator[None]:
    """Send whatever libraries and users' factories print to stderr."""
    global _results
    _results = sys.stdout
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _results = None


def printable(text: str) -> str:
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def say(text: str = "") -> None:
    print(printable(text), file=_results or sys.stdout, flush=True)


def say_to_stderr(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns that are never cut short, so that names can be copied and searched for."""
    cells = [[printable(str(cell)).replace("\n", "\\n") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    say("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))


def say_json(payload: Mapping[str, Any]) -> None:
    say(to_json(payload))
