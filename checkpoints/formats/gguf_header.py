"""The typed keys and values at the start of a GGUF file."""

import struct
from pathlib import Path
from typing import Any, NamedTuple

from zoo.checkpoints import limits
from zoo.checkpoints.io.regions import CUT_SHORT, FileRegion
from zoo.errors import BadInput

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_TEXT, _ARRAY = 8, 9
_LONGEST_KEPT = 512  # values in an array of the metadata; longer ones are a tokenizer's


class Metadata(NamedTuple):
    values: dict[str, Any]
    stored: dict[str, bytes]  # each key with its type and value, as the file has them


def whole_metadata(path: Path) -> Metadata:
    """With the tokenizer's arrays, of a file that has been opened before."""
    found = Metadata({}, {})
    with open(path, "rb") as file:
        header = Header(FileRegion(file), longest=limits.HEADER_BYTES)
        for _ in range(header.numbers("4sIQQ")[-1]):
            start, key = header.position, header.text()
            found.values[key] = header.value(*header.numbers("I"))
            found.stored[key] = header.since(start)
    return found


class Header:
    def __init__(self, region: FileRegion, longest: int = _LONGEST_KEPT) -> None:
        self._longest = longest
        self._data, self.position = region.window(0, min(region.size, limits.HEADER_BYTES)), 0

    def skip(self, length: int) -> int:
        start, self.position = self.position, self.position + length
        if self.position > len(self._data):
            limits.check_header(self.position)
            raise BadInput(f"its header ends early: {CUT_SHORT}")
        return start

    def numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack_from(f"<{layout}", self._data, self.skip(struct.calcsize(f"<{layout}")))

    def text(self) -> str:
        return self.since(self.skip(*self.numbers("Q"))).decode(errors="backslashreplace")

    def since(self, start: int) -> bytes:
        return bytes(self._data[start : self.position])

    def value(self, kind: int, depth: int = 0) -> Any:
        """None for an array that is too long to keep."""
        limits.check_nesting(depth)
        if kind != _ARRAY:
            return self.text() if kind == _TEXT else self.numbers(_NUMBERS[kind])[0]
        inner, count = self.numbers("IQ")
        if count <= self._longest:
            return [self.value(inner, depth + 1) for _ in range(count)]
        if inner in _NUMBERS:
            self.skip(count * struct.calcsize(_NUMBERS[inner]))
        else:
            limits.check_header(8 * count)
            for _ in range(count):
                self.value(inner, depth + 1)
        return None
