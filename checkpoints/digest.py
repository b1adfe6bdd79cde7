"""Hashes of tensors, checkpoints and source files."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import xxhash

import zoo
from zoo.checkpoints.tensor import CHUNK_BYTES, Tensor

# Past this size SHA-256 would take longer than the conversion itself.
SHA256_UP_TO = 512 << 20


def hash_chunks(chunks: Iterable[bytes]) -> str:
    digest = xxhash.xxh3_128()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def hash_files(paths: Iterable[Path], algorithm: Callable[[], Any] = xxhash.xxh3_128) -> str:
    digest, buffer = algorithm(), memoryview(bytearray(CHUNK_BYTES))
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while count := file.readinto(buffer):
                digest.update(buffer[:count])
    return str(digest.hexdigest())


def fingerprint(tensor: Tensor, content: str | None = None) -> str:
    """Equal for tensors of equal type, shape, bytes and scales. `content` is the bytes' hash, where it is known."""
    text = f"{tensor.dtype}{list(tensor.shape)}{content or hash_chunks(tensor.stream())}"
    if scaling := tensor.quantization:
        text += f"/{scaling.axis}/{fingerprint(scaling.scale)}/{fingerprint(scaling.zero_point)}"
    return f"{text}/{tensor.coding.encoding.name}" if tensor.coding else text


def weights_digest(tensors: Mapping[str, Tensor]) -> str:
    """Names a set of weights, whatever their order and file format. Records and saved runs store it."""
    return "xxh128:" + hash_chunks(f"{name}={fingerprint(tensors[name])};".encode() for name in sorted(tensors))


class Provenance:
    """Where a file came from. The source is hashed on another thread while the tensors are copied."""

    def __init__(self, source: str, hashed: list[Path] | str, options: dict[str, Any]) -> None:
        self._source, self._options = source, options
        self.weights: dict[str, list[float]] = {}  # sketches, for a file whose values could not show whose they are
        self._hash: str | OSError = hashed if isinstance(hashed, str) else ""
        self._thread = threading.Thread(target=self._hash_files, args=(hashed,), daemon=True)
        if not isinstance(hashed, str):
            self._thread.start()

    def draft(self) -> dict[str, Any]:
        """At least as long as the final form, for a writer that must leave room."""
        return self._fields("sha256:" + "0" * 64)

    def final(self) -> dict[str, Any]:
        if self._thread.is_alive():
            self._thread.join()
        if isinstance(self._hash, OSError):
            raise self._hash
        return self._fields(self._hash)

    def _fields(self, source_hash: str) -> dict[str, Any]:
        fields = {"source": self._source, "hash": source_hash, "options": self._options, "zoo": zoo.__version__}
        return fields | ({"weights": self.weights} if self.weights else {})

    def _hash_files(self, paths: list[Path]) -> None:
        try:
            small = sum(map(os.path.getsize, paths)) <= SHA256_UP_TO
            self._hash = "sha256:" + hash_files(paths, hashlib.sha256) if small else "xxh128:" + hash_files(paths)
        except OSError as error:
            self._hash = error
