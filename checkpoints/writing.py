"""Writes a checkpoint, reads it back, compares it with what was written, and only then moves it into place."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from zoo.checkpoints import collector, notes, replacing, table
from zoo.checkpoints.checkpoint import Checkpoint, named_tensors
from zoo.checkpoints.digest import Provenance, fingerprint, hash_chunks, hash_files
from zoo.checkpoints.huggingface import model_files
from zoo.checkpoints.io import atomic
from zoo.checkpoints.io.paths import index_path
from zoo.checkpoints.io.writeback import flushing
from zoo.checkpoints.parsing import open_part
from zoo.checkpoints.reading import locate, open_file
from zoo.checkpoints.tensor import CHUNK_BYTES, Tensor
from zoo.errors import BadInput, CheckFailed
from zoo.progress import progress

Advance = Callable[[float], None]
_SMALL_BYTES = 1 << 14


def save(
    checkpoint: Checkpoint,
    dest: Path,
    format: str,
    provenance: Provenance,
    *,
    force: bool = False,
    drop_tied: bool = False,
    shard_size: int | None = None,
    approve: Callable[[Path], None] = lambda staged: None,
) -> list[Path]:
    """The files written, the one to open first. `approve` sees the verified result, and may refuse it by raising."""
    outputs = outputs_of(dest, shard_size is not None, () if provenance.draft()["options"] else checkpoint.paths)
    replacing.check(outputs, force, checkpoint.paths)
    _refuse_lost_encodings(checkpoint, format)
    _refuse_to_be_passed_over(checkpoint, dest)
    with atomic.staging(dest) as folder:
        with progress(f"writing {dest.name}", 2 * checkpoint.nbytes, in_bytes=True) as advance:
            if shard_size is None:
                _write_verified(checkpoint, folder / dest.name, format, provenance, drop_tied, advance)
                names = [dest.name]
            else:
                names = _write_shards(
                    checkpoint, folder / dest.name, format, provenance, drop_tied, shard_size, advance
                )
        approve(folder / names[0])
        checkpoint.check_unchanged()  # The source's hash is taken by another thread, at another pace.
        return replacing.publish(folder, names, outputs, force)


def outputs_of(dest: Path, is_sharded: bool, copied: Iterable[Path] = ()) -> list[Path]:
    """A file and the index of that name are one output, as some loaders take one and some the other.

    `copied` are files whose weights are written as they are. An index among them agrees with the file, and stays.
    """
    index = index_path(dest)
    is_replaced = is_sharded or (replacing.named_by(index) and not any(map(index.samefile, copied)))
    return [dest, index] if is_replaced else [dest]


def _refuse_to_be_passed_over(checkpoint: Checkpoint, dest: Path) -> None:
    """In a model's folder, loaders take safetensors before a pickle, whichever is newer."""
    if dest.name != "pytorch_model.bin" or not dest.with_name(model_files.CONFIG).exists():
        return
    if (preferred := locate(dest.with_name(model_files.WEIGHTS))).exists():
        with open_file(preferred) as other:
            shared = checkpoint.keys() & other.keys()
            if not shared or any(fingerprint(checkpoint[name]) != fingerprint(other[name]) for name in shared):
                raise BadInput(
                    f"loaders would take {preferred}, which holds other weights, in place of {dest.name}. "
                    "Move that away, or write to another folder."
                )


def _refuse_lost_encodings(checkpoint: Checkpoint, format: str) -> None:
    for name, tensor in checkpoint.items():
        if tensor.coding and not (format == "torch" and tensor.coding.subclass):
            other = ", or write a .pt file to keep it" if tensor.coding.subclass else ""
            raise BadInput(
                f"{name} is encoded as {tensor.coding.encoding.name}, which this {format} file can't hold. "
                f"Add --dtype fp32, fp16 or bf16 for the real values{other}."
            )


def _write_verified(
    checkpoint: Checkpoint, path: Path, format: str, provenance: Provenance, drop_tied: bool, advance: Advance
) -> None:
    written: dict[str, str] = {}

    def watched(name: str, tensor: Tensor) -> Tensor:
        def stream() -> Iterator[bytes]:
            digest = xxhash.xxh3_128()
            try:
                for chunk in tensor.stream():
                    digest.update(chunk)
                    advance(len(chunk))
                    yield chunk
            except BadInput as error:
                raise BadInput(
                    str(error) if str(error).startswith(name + " ") else f"{error} (tensor {name!r})"
                ) from error
            written[name] = digest.hexdigest()

        if tensor.coding:  # Its codes are written, and the copy must decode to these values.
            deque(stream(), maxlen=0)
            return tensor
        return Tensor(tensor.dtype, tensor.shape, stream, tensor.quantization)

    # With large tensors there is little to gain, and their buffers must not wait to be collected.
    bookkeeping = collector.paused() if checkpoint.nbytes < _SMALL_BYTES * len(checkpoint) else nullcontext()
    with bookkeeping, open(path, "wb", buffering=CHUNK_BYTES) as file, flushing(file):
        table.format_module(table.WRITERS[format]).write(checkpoint.mapped(watched), file, provenance, drop_tied)
        file.flush()
        try:
            with open_part(path) as copy:
                _compare(checkpoint, written, copy, advance)
        except BadInput as error:
            raise CheckFailed(f"the written file can't be read back, so it was discarded: {error}") from error


def _compare(original: Checkpoint, written: dict[str, str], copy: Checkpoint, advance: Advance) -> None:
    if _structure(copy) != _structure(original):
        raise CheckFailed("the written file does not read back with the source's names and structure; it was discarded")

    def counted(tensor: Tensor) -> Iterator[bytes]:
        for chunk in tensor.stream():
            advance(len(chunk))
            yield chunk

    for name, content in written.items():
        if fingerprint(copy[name], hash_chunks(counted(copy[name]))) != fingerprint(original[name], content):
            raise CheckFailed(f"{name!r} does not read back as it was written, so the file was discarded")
    if unwritten := set(original.values()) - {original[name] for name in written}:
        raise CheckFailed(f"{len(unwritten)} tensors were never written, so the file was discarded")


def _structure(checkpoint: Checkpoint) -> str:
    entries = {key: notes.describe(entry) for key, entry in checkpoint.entries.items()}
    ties = [group for group in checkpoint.ties if checkpoint[group[0]].size]
    return json.dumps([entries, ties, checkpoint.module_metadata or None])


def _write_shards(
    checkpoint: Checkpoint,
    base: Path,
    format: str,
    provenance: Provenance,
    drop_tied: bool,
    shard_size: int,
    advance: Advance,
) -> list[str]:
    """Each shard's name carries a digest of it, so a new set never overwrites part of the set that it replaces."""
    ties = [group for group in checkpoint.ties if all(name in checkpoint.entries for name in group)]
    dropped = {name for group in ties for name in group[1:]} if drop_tied else set()
    groups = _split({key: entry for key, entry in checkpoint.entries.items() if key not in dropped}, shard_size)
    weight_map: dict[str, str] = {}
    for number, entries in enumerate(groups, 1):
        shard = replace(
            checkpoint, entries=entries, module_metadata=checkpoint.module_metadata if number == 1 else None
        )
        _write_verified(shard, base, format, provenance, False, advance)
        name = f"{base.stem}-{number:05}-of-{len(groups):05}-{hash_files([base])[:8]}{base.suffix}"
        base.rename(base.with_name(name))
        weight_map |= dict.fromkeys(entries, name)
    note: notes.Note = {"ties": ties} | ({"order": list(checkpoint.entries)} if dropped else {})
    total = sum(_entry_bytes(key, checkpoint.entries[key]) for key in weight_map)
    index = {"metadata": {"total_size": total, "zoo": notes.dumps(note, provenance.final())}, "weight_map": weight_map}
    index_path(base).write_text(json.dumps(index, indent=2) + "\n")
    with open_file(index_path(base)) as copy:
        if list(copy) != list(checkpoint):
            raise CheckFailed("the written shards do not read back with the source's names; they were discarded")
    return [index_path(base).name, *dict.fromkeys(weight_map.values())]


def _entry_bytes(key: str, entry: Any) -> int:
    return sum(tensor.nbytes for _, tensor in named_tensors(key, entry))


def _split(entries: dict[str, Any], shard_size: int) -> list[dict[str, Any]]:
    groups: list[dict[str, Any]] = [{}]
    used = 0
    for key, entry in entries.items():
        size = _entry_bytes(key, entry)
        if size and used and used + size > shard_size:
            groups.append({})
            used = 0
        groups[-1][key] = entry
        used += size
    return groups
