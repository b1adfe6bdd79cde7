"""Opens a file, an index or a folder as a checkpoint."""

import re
from contextlib import ExitStack
from pathlib import Path

from zoo.checkpoints import collector, parsing, table
from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.huggingface import configs
from zoo.checkpoints.io.paths import index_path
from zoo.checkpoints.layouts import distributed_safetensors, folder, ranks
from zoo.checkpoints.layouts import table as layouts
from zoo.errors import BadInput, warn


def open_path(path: Path, key: str | None = None, to_merge: bool = False) -> Checkpoint:
    """Open a file or folder, and warn of what was skipped."""
    checkpoint = open_source(path, key)
    if configs.is_adapter(checkpoint):
        if not to_merge:
            checkpoint.warnings.append(
                "it is only a LoRA adapter, not a model. `zoo convert --base MODEL` merges it into one"
            )
    elif configs.ADAPTER in checkpoint.metadata:
        checkpoint.warnings.append("it is only an adapter, not a model. zoo merges no other kind than LoRA")
    for message in checkpoint.warnings:
        warn(f"{path}: {message}")
    return checkpoint


def locate(path: Path) -> Path:
    """The file to open, or the folder where many files are one checkpoint."""
    if path.is_dir():
        return path if layouts.recognise(path) else folder.checkpoint_in(path)
    return index_path(path) if not path.exists() and index_path(path).is_file() else path


def open_source(path: Path, key: str | None = None) -> Checkpoint:
    """Any file or folder, with its warnings kept for the caller."""
    if path.is_dir() and not layouts.recognise(path):
        return open_folder(path, key)
    checkpoint = open_file(locate(path), key)
    if not path.is_dir() and checkpoint.paths[:1] == [path] and (others := _rest_of_its_set(path, checkpoint)):
        checkpoint.skip(others, "it is one file of a set, so it holds only part of a model. Left out")
        checkpoint.is_partial = True
    return checkpoint


def open_folder(path: Path, key: str | None = None, with_rest: bool = True) -> Checkpoint:
    chosen = folder.checkpoint_in(path)
    with ExitStack() as on_failure:
        checkpoint = on_failure.enter_context(open_file(chosen, key))
        if chosen.is_file() and checkpoint.format != "dtensor":
            ranks.refuse_plain_slices(chosen)
        if with_rest:
            checkpoint.skip(folder.left_out(path, checkpoint.paths), f"read {chosen.name}, and left out")
        on_failure.pop_all()
    return checkpoint


def open_file(path: Path, key: str | None = None) -> Checkpoint:
    """A file with what the files around it add, or the folder that `locate` gave."""
    with parsing.naming(path), collector.paused(), ExitStack() as on_failure:
        if layout := layouts.recognise(path):
            place = path if path.is_dir() else path.parent
            checkpoint: Checkpoint = on_failure.enter_context(layouts.layout_module(layout).read(place, key))
            checkpoint.format = checkpoint.format or layout.name
            checkpoint.skip(folder.left_out(place, checkpoint.paths), "left out")
            configs.attach(checkpoint, place)
        else:
            checkpoint = on_failure.enter_context(parsing.read_file(path, key))
            checkpoint = on_failure.enter_context(_completed(checkpoint, path, key))
        parsing.check_opened(checkpoint, key)
        _check_for_weights(checkpoint)
        on_failure.pop_all()
    return checkpoint


def format_of(path: Path) -> str | None:
    if path.is_dir():
        return layout.name if (layout := layouts.recognise(path)) else "folder"
    return parsing.file_format(path)


def _completed(checkpoint: Checkpoint, path: Path, key: str | None) -> Checkpoint:
    """With what the files around it add: the shards of other ranks, and configs."""
    if checkpoint.pieces:
        checkpoint = ranks.joined(checkpoint, path, key)
    if distributed_safetensors.OFFSETS in checkpoint.metadata:
        distributed_safetensors.take_alone(checkpoint)
    if checkpoint.format not in ("gguf", table.ONNX):  # They explain themselves.
        configs.attach(checkpoint, path.parent)
    return checkpoint


def _rest_of_its_set(path: Path, checkpoint: Checkpoint) -> list[str]:
    if checkpoint.format in ("gguf", "dtensor", "shards"):
        return []
    if (numbered := re.search(r"-\d+-of-(\d+)", path.name)) and int(numbered[1]) > 1:
        return [f"the other shards of {int(numbered[1])}"]
    return [f"{other.name} (a parallel rank)" for other in ranks.siblings(path)]


def _check_for_weights(checkpoint: Checkpoint) -> None:
    if not checkpoint:
        raise BadInput("it holds no tensors")
    if empty := [name for name, tensor in checkpoint.items() if tensor.shape == (0,) and name.endswith("weight")]:
        told = (
            f"{listing(empty)} are empty, as when a model is saved under ZeRO-3 or FSDP without gathering its weights"
        )
        if len(empty) > max(1, sum(len(tensor.shape) > 1 for tensor in checkpoint.values())):
            raise BadInput(f"{told}. Give the folder that the trainer saved for all ranks, such as global_stepN.")
        if told not in checkpoint.warnings:
            checkpoint.warnings.append(told)
