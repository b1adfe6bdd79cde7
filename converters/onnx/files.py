"""Writes a graph, and past protobuf's limit its side file, so that a kill leaves the earlier pair or the new one."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx

from zoo.checkpoints import notes, replacing
from zoo.checkpoints.io import atomic
from zoo.converters.onnx.traces import remove_stack_traces
from zoo.errors import warn

SIDE_FILE_PAST = 2**31 - 2**26  # protobuf's limit, less room for the graph itself
_INLINE_UP_TO = 1024
_PAGE = 4096


def write(graph: onnx.ModelProto, path: Path) -> list[Path]:
    """The graph's file comes first. Its side file has the one name that Optimum and transformers.js fetch."""
    files = [path]
    if sum(len(tensor.raw_data) for tensor in graph.graph.initializer) > SIDE_FILE_PAST:
        files.append(_move_weights_out(graph, path.with_name(f"{path.name}_data")))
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
        graph = graph if names[1:] else onnx.ModelProto()  # With its weights inside, it would take memory in vain.
        approve(folder / dest.name)
        if names[1:] and (side := dest.with_name(names[1])).exists():
            is_its_own = side in replacing.own_parts([dest])
            written, force = _publish_under_another_name(graph, folder, dest, force), True
            if not is_its_own:
                warn(f"{side} is another file's, so the side file is {written[1].name}, which Optimum does not fetch")
                return written
        return replacing.publish(folder, names, [dest], force)


def _publish_under_another_name(graph: onnx.ModelProto, folder: Path, dest: Path, force: bool) -> list[Path]:
    """The earlier graph needs the side file's name until a whole new pair has taken its place."""
    (interim := folder / "interim").mkdir()
    name, side, copy = f"{dest.name}.{os.urandom(4).hex()}.data", folder / f"{dest.name}_data", onnx.ModelProto()
    shutil.copyfile(side, interim / name)  # ONNX refuses a side file with a second link.
    copy.CopyFrom(graph)
    for entry in (entry for tensor in copy.graph.initializer for entry in tensor.external_data):
        entry.value = name if entry.key == "location" else entry.value
    (interim / dest.name).write_bytes(copy.SerializeToString(deterministic=True))
    return replacing.publish(interim, [dest.name, name], [dest], force)


def _move_weights_out(graph: onnx.ModelProto, side: Path) -> Path:
    with open(side, "wb") as file:
        for tensor in graph.graph.initializer:
            if len(data := tensor.raw_data) > _INLINE_UP_TO:
                file.write(bytes(-file.tell() % _PAGE))
                onnx.external_data_helper.set_external_data(tensor, side.name, file.tell(), len(data))
                tensor.ClearField("raw_data")
                file.write(data)
    return side
