"""gzip, bzip2 or xz around any other format."""

import io
import os
from collections.abc import Iterator
from importlib import import_module

from zoo.checkpoints import limits, table
from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.formats import bundle
from zoo.checkpoints.io.regions import FileRegion, RegionFile
from zoo.checkpoints.pickles.weights import NoTensors
from zoo.checkpoints.tensor import CHUNK_BYTES

_MODULES = {b"\x1f": "isal.igzip", b"B": "bz2", b"\xfd": "lzma"}  # by the first byte


def read(region: FileRegion, key: str | None) -> Checkpoint:
    with import_module(_MODULES[region.read(0, 1)]).open(io.BufferedReader(RegionFile(region))) as file:
        head = file.read(table.HEAD_BYTES)
        if table.recognise(head) is None:
            raise NoTensors(f"it is compressed, and holds no checkpoint: unpacked, {table.explain(head)}")

        def chunks() -> Iterator[bytes]:
            chunk, size = head, 0
            while chunk:
                limits.check_expansion(size := size + len(chunk), region.size)
                yield chunk
                chunk = file.read(CHUNK_BYTES)

        name = os.path.splitext(os.path.basename(str(region.file.name)))[0].replace("\\", "_").replace(":", "_")
        return bundle.unpacked({name: chunks()}, key)[0]
