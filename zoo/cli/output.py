"""What commands print. No markup is read, and control characters are escaped."""

import io
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, TextIO

from zoo import progress
from zoo.errors import Unavailable
from zoo.escaping import one_line, printable
from zoo.plain import to_json
from zoo.redaction import Redactor

_BEFORE_A_VERDICT = re.compile(r"\n(?=(passed|FAILED|INCONCLUSIVE|same|different|wrote|error|warning)\b)")
_GREEN, _RED, _YELLOW = "1;32", "1;31", "33"
_COLOURS = dict.fromkeys(("passed", "same", "wrote"), _GREEN) | dict.fromkeys(
    ("FAILED", "INCONCLUSIVE", "different", "error"), _RED
)
_COLOURS |= {"warning": _YELLOW, "not observed": _YELLOW, "allowed": _YELLOW}
_results: TextIO | None = None
_redactor = Redactor()


class _Forgiving(io.FileIO):
    def write(self, data: Any) -> int:
        with suppress(OSError):
            super().write(data)
        return len(data)


def prepare_streams() -> None:
    """A stderr that is closed or full must not change what a command does, nor its status."""
    # A closed descriptor would go to the next file opened, and libraries would print into that file.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    stdout: Any = sys.stdout or open(1, "w", closefd=False)  # noqa: SIM115
    stdout.reconfigure(errors="backslashreplace")
    stderr = _Forgiving(2, "w", closefd=False)
    sys.stdout, sys.stderr = stdout, io.TextIOWrapper(stderr, stdout.encoding, "backslashreplace", write_through=True)


def keep_secrets_of(arguments: Sequence[str]) -> None:
    global _redactor
    _redactor = Redactor(arguments)


def drop_unwritten() -> None:
    """Python would try once more as it exits, and end with a traceback and a status of its own."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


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


def say(text: str = "") -> None:
    """One line, with the blank lines that `text` starts or ends with. A line break within it is spelled out."""
    line = text.strip("\n")
    _write(text.replace(line, one_line(line), 1))


def say_verdict(text: str) -> None:
    """As `say`. On a terminal its first word has the colour of its meaning."""
    line = text.strip("\n")
    _write(text.replace(line, _with_colour(one_line(line), _results or sys.stdout), 1))


def say_lines(lines: Iterable[str]) -> None:
    _write("\n".join(map(one_line, lines)))


def say_to_stderr(text: str) -> None:
    """Errors take several lines, some to be copied. None of them may pass for a verdict or another message."""
    text = _redactor.for_the_terminal(text)
    with progress.out_of_the_way():
        print(_with_colour(_BEFORE_A_VERDICT.sub(r"\\n", printable(text)), sys.stderr), file=sys.stderr, flush=True)


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns that are never cut short, so that names can be copied and searched for."""
    cells = [[one_line(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    padded = [list(map(str.ljust, row, widths)) for row in cells]
    for at in (at for at, title in enumerate(header) if title == "result"):
        for row in padded[1:]:
            row[at] = _with_colour(row[at], _results or sys.stdout)
    _write("\n".join("  ".join(row).rstrip() for row in padded))


def say_json(payload: Mapping[str, Any]) -> None:
    _print(to_json(_redactor(payload)))


def _with_colour(text: str, stream: TextIO) -> str:
    word = next((word for word in _COLOURS if text.startswith(word)), None)
    if word is None or not stream.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return text
    return f"\x1b[{_COLOURS[word]}m{word}\x1b[0m{text.removeprefix(word)}"


def _write(text: str) -> None:
    _print(_redactor.for_the_terminal(text))


def _print(text: str) -> None:
    try:
        with progress.out_of_the_way():
            print(text, file=_results or sys.stdout, flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Unavailable(f"can't write the result to stdout: {error.strerror}") from error
