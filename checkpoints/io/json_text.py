"""JSON from a file. Parsing can take twenty times the text's size in memory, so its structure is counted first."""

import json
from collections import Counter
from collections.abc import Iterable
from typing import Any

from zoo.checkpoints import limits
from zoo.checkpoints.io.regions import Divisible, MemoryRegion
from zoo.errors import BadInput


def loads(text: str | bytes, what: str) -> Any:
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    _check_structure(MemoryRegion(data).stream(0, len(data)), what, most_objects=4 * limits.TENSORS)
    return json.loads(text)


def read(region: Divisible, what: str) -> Any:
    """A table with at most one object for each tensor, and no key twice."""
    limits.check_header(region.size, what)
    _check_structure(region.stream(0, region.size), what, most_objects=limits.TENSORS + 16)
    return json.loads(region.read(0, region.size), object_pairs_hook=_unique_keys)


def _check_structure(chunks: Iterable[bytes], what: str, most_objects: int) -> None:
    """Outside strings only: metadata is often JSON itself."""
    objects = keys = marks = in_string = 0
    escape = b""
    for chunk in chunks:
        if b"\\" in (chunk := escape + chunk):
            chunk = chunk.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        escape = b"\\" if chunk.endswith(b"\\") else b""
        pieces = chunk.split(b'"') if b'"' in chunk else [chunk]
        outside = b"".join(pieces[in_string::2])
        in_string ^= (len(pieces) - 1) % 2
        objects, keys = objects + outside.count(b"{"), keys + outside.count(b":")
        marks += len(pieces) - 1 + len(outside) - len(outside.translate(None, b"{[,:"))
        if objects > most_objects or keys > limits.JSON_KEYS or marks > limits.JSON_MARKS:
            raise BadInput(f"its {what} has more entries than the limit of {limits.TENSORS:,} tensors allows")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) != len(pairs):
        raise BadInput(f"it lists {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} twice")
    return found
