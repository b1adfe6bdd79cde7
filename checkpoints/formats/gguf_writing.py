"""Writes GGUF files, a piece of a tensor at a time."""

import struct
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from zoo.checkpoints import arrays
from zoo.checkpoints.digest import hash_chunks
from zoo.checkpoints.formats.gguf import PLAIN_TYPES, read_part
from zoo.checkpoints.formats.gguf_header import Metadata, whole_metadata
from zoo.checkpoints.io.regions import FileRegion
from zoo.checkpoints.tensor import Tensor
from zoo.errors import CheckFailed

_VALUE_TYPES = {
    kind: gguf.GGUFValueType[name]
    for kind, name in {bool: "BOOL", int: "UINT32", float: "FLOAT32", str: "STRING", list: "ARRAY"}.items()
}


def write_verified(
    path: Path, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor], advance: Callable[[float], None]
) -> dict[str, Any]:
    """Gives the metadata as the file holds it. A tensor is plain, or one of ggml's block types."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if key != "general.architecture":
            writer.add_key_value(key, value, _VALUE_TYPES[type(value)])
    for name, tensor in tensors.items():
        kind = gguf.GGMLQuantizationType[_kind(tensor)]
        writer.add_tensor_info(name, tensor.shape, np.dtype("float32"), tensor.stored_bytes, kind)
    try:  # The package would want each tensor whole, so it writes only the header.
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()

    def digest(tensor: Tensor, write: Callable[[bytes], object]) -> tuple[str, tuple[int, ...], str]:
        def chunks() -> Iterator[bytes]:
            for chunk in (tensor.coding.parts[0] if tensor.coding else tensor).stream():
                write(chunk)
                advance(len(chunk))
                yield chunk

        return _kind(tensor), tensor.shape, hash_chunks(chunks())

    with open(path, "ab") as file:
        meant = {}
        for name, tensor in tensors.items():
            writer.write_padding(file, file.tell())
            meant[name] = digest(tensor, file.write)
        writer.write_padding(file, file.tell())
    found = whole_metadata(path).values
    with open(path, "rb") as copy:
        read_back = {name: digest(tensor, len) for name, tensor in read_part(FileRegion(copy)).items()}
    wrong = [name for name in meant | read_back if meant.get(name) != read_back.get(name)]
    if wrong := wrong + [key for key, value in metadata.items() if found.get(key) != _as_stored(value)]:
        raise CheckFailed(f"{wrong[0]!r} does not read back as it was written, so the file was discarded")
    return found


def write_in_float32(
    path: Path, metadata: Metadata, tensors: Mapping[str, Tensor], advance: Callable[[float], None]
) -> None:
    """A working copy of a file. llama.cpp minds the type of each setting, so their bytes are copied."""
    kept = [entry for key, entry in metadata.stored.items() if not key.startswith(("split.", "general.alignment"))]
    alignment, offset = gguf.GGUF_DEFAULT_ALIGNMENT, 0
    with open(path, "wb") as file:
        file.write(struct.pack("<4sIQQ", b"GGUF", gguf.GGUF_VERSION, len(tensors), len(kept)) + b"".join(kept))
        for name, tensor in tensors.items():
            label, rank = name.encode(), len(tensor.shape)
            file.write(
                struct.pack(f"<Q{len(label)}sI{rank}QIQ", len(label), label, rank, *tensor.shape[::-1], 0, offset)
            )
            offset += 4 * tensor.size + -4 * tensor.size % alignment
        for tensor in tensors.values():
            file.write(bytes(-file.tell() % alignment))
            file.writelines(arrays.as_type(tensor, "float32").stream())
            advance(1)
        file.write(bytes(-file.tell() % alignment))


def _kind(tensor: Tensor) -> str:
    if tensor.coding:
        return tensor.coding.encoding.name
    return next(kind for kind, dtype in PLAIN_TYPES.items() if dtype == tensor.dtype)


def _as_stored(value: Any) -> Any:
    is_float = isinstance(value[0] if isinstance(value, list) else value, float)
    return np.asarray(value, np.float32).tolist() if is_float else value
