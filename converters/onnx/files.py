"""Writes a graph, and past protobuf's limit its side file, so that a kill leaves the earlier pair or the new one."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import xxhash

from zoo.checkpoints import notes, replacing
from zoo.checkpoints.io import atomic
from zoo.converters.onnx.traces import remove_stack_traces

SIDE_FILE_PAST = 2**31 - 2**26  # protobuf's limit, less room for the graph itself
_INLINE_UP_TO = 1024
_PAGE = 4096


def write(graph: onnx.ModelProto, path: Path) -> list[Path]:
    """The graph's file comes first. A side file's name carries its digest, so it never replaces one in use."""
    files = [path]
    if sum(len(tensor.raw_data) for tensor in graph.graph.initializer) > SIDE_FILE_PAST:
        files.append(_move_weights_out(graph, path))
    path.write_bytes(graph.SerializeToString(deterministic=True))
    return files


def noted(graph: onnx.ModelProto, provenance: dict[str, Any]) -> onnx.ModelProto:
    remove_stack_traces(graph)
    kept = {entry.key: entry.value for entry in graph.metadata_props}
    onnx.helper.set_model_props(graph, kept | {"zoo": notes.dumps({}, provenance)})
    return graph


def save(
    graph: onnx.ModelProto, dest: Path, provenance: dict[str, Any], force: bool, approve: Callable[[Path], None]
) -> list[Path]:
    noted(graph, provenance)
    with atomic.staging(dest) as folder:
        names = [path.name for path in write(graph, folder / dest.name)]
        approve(folder / dest.name)
        return replacing.publish(folder, names, [dest], force)


def _move_weights_out(graph: onnx.ModelProto, path: Path) -> Path:
    unnamed, digest, places = path.with_name(path.name + ".data"), xxhash.xxh3_64(), []
    with open(unnamed, "wb") as file:
        for tensor in graph.graph.initializer:
            if len(data := tensor.raw_data) > _INLINE_UP_TO:
                file.write(bytes(-file.tell() % _PAGE))
                places.append((tensor, file.tell(), len(data)))
                file.write(data)
                digest.update(data)
    side = unnamed.rename(path.with_name(f"{path.name}.{digest.hexdigest()[:8]}.data"))
    for tensor, offset, length in places:
        onnx.external_data_helper.set_external_data(tensor, side.name, offset, length)
        tensor.ClearField("raw_data")
    return side
