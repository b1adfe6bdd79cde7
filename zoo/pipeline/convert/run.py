"""Converts a SOURCE to a file or a folder, and hands it over only once it has been read back."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import tee
from pathlib import Path
from typing import TYPE_CHECKING

from zoo.checkpoints import atomic_folder, replacing, table, writing
from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.huggingface.configs import QUANTIZATION, is_adapter
from zoo.checkpoints.reading import open_source
from zoo.errors import BadInput, from_os_error, warn
from zoo.flags import takes
from zoo.models import sources
from zoo.models.sources import Source
from zoo.options import ConvertOptions
from zoo.pipeline.convert.codes import check_beside_config
from zoo.pipeline.convert.origin import Origin, in_float32, of_module, open_origin
from zoo.pipeline.convert.result import Conversion
from zoo.pipeline.read_files import read_files

if TYPE_CHECKING:
    from torch import nn

_ONLY_ZOO = "only zoo's loader understands this int8 file: use zoo.load_model or zoo.load_checkpoint."


@takes(ConvertOptions)
def convert_checkpoint(source: "Source | nn.Module", dest: Source, asked: ConvertOptions) -> Conversion:
    """Takes the options of `zoo convert` as keywords, such as dtype="fp16", quantize="int8-weights" or force=True.

    `source` may be a module, which is left as it was. `inputs` is a tensor, a tuple, a dict or a file.
    """
    path = Path(dest).expanduser()
    result = Conversion(table.output_format(dest, asked.to))
    is_graph = asked.writes_graphs(result.format)
    try:
        with ExitStack() as opened:
            origin = _open(source, path, asked, result.format, opened)
            _check_destination(path, asked, result.format, origin.weights.paths)
            if origin.module is not None:
                asked = replace(asked, inputs=in_float32(asked.inputs))
            result.mapping, result.notes = origin.mapping, origin.notes
            result.skipped, result.warnings = origin.weights.skipped, origin.weights.warnings
            result.source_bytes = sum(tensor.stored_bytes for tensor in set(origin.weights.values()))
            if is_graph:
                from zoo.pipeline.convert.to_onnx import convert_to_onnx

                convert_to_onnx(origin, path, asked, result)
            elif result.format == table.FOLDER:
                from zoo.pipeline.convert.to_folder import convert_to_folder

                convert_to_folder(origin, path, asked, result)
            elif result.format == table.GGUF:
                from zoo.pipeline.convert.to_gguf import convert_to_gguf

                convert_to_gguf(origin, path, asked, result)
            else:
                _convert_weights(origin, path, asked, result)
    except OSError as error:
        raise from_os_error(error) from error
    return result


def _open(source: "Source | nn.Module", dest: Path, asked: ConvertOptions, format: str, opened: ExitStack) -> Origin:
    """Options and the destination are checked first, as opening may take a while."""
    is_graph = asked.writes_graphs(format)
    if not isinstance(source, str | os.PathLike):
        # One call serves every format, so a module may come with its inputs even where nothing runs it.
        is_idle = asked.inputs is not None and not is_graph and (format == table.GGUF or not asked.quantize)
        (replace(asked, inputs=None) if is_idle else asked).refuse_unused(format, has_model=True)
        _check_destination(dest, asked, format, read_files(None, asked))
        origin = of_module(source, asked, opened)
        origin.notes += ["the inputs were not run: this format needs none"] if is_idle else []
        return origin
    has_config = format in (table.FOLDER, table.GGUF) and not is_graph
    needs_model = is_graph or has_config or asked.quantize == "int8-dynamic"
    model, file = _model_and_file(source, asked, needs_model)
    if needs_model and model is None and not asked.base:
        _refuse_an_adapter(source)
    if needs_model and model is None and asked.base and not has_config:
        model = asked.base if sources.is_model(asked.base) else sources.model_in(asked.base)
    asked.refuse_unused(format, has_model=model is not None)
    _check_destination(dest, asked, format, read_files(source, asked))
    if has_config:
        from zoo.pipeline.convert.published import open_published

        return open_published(model, file, asked, opened)
    return open_origin(model, file, asked, opened, is_graph)


def _model_and_file(source: Source, asked: ConvertOptions, needs_model: bool) -> tuple[str | None, Source | None]:
    model = str(source) if sources.is_model(source) else None
    if model is None and needs_model and not (asked.model or asked.base):
        model = sources.model_in(source)
        if model and not asked.checkpoint and (asked.key or asked.map_file or asked.strip_prefix):
            return model, source
    if (model and asked.model) or (asked.checkpoint and not model):
        raise BadInput("give a file with --model MODEL, or a model with --checkpoint FILE, not two of one kind.")
    return (model, asked.checkpoint) if model else (asked.model, source)


def _refuse_an_adapter(source: Source) -> None:
    found = False
    with suppress(BadInput), open_source(sources.local_path(source)) as weights:
        found = is_adapter(weights)
    if found:
        raise BadInput("the source is only a LoRA adapter. Say which model to merge it into: add --base MODEL.")


def _check_destination(dest: Path, asked: ConvertOptions, format: str, read: Iterable[Path]) -> None:
    if format == table.FOLDER:
        return atomic_folder.check_destination(dest, asked.force, read)
    if format not in table.WRITERS:
        return replacing.check([dest], asked.force, read)
    is_copy = not (asked.for_provenance or asked.model or asked.base)
    read, copied = tee(read)
    replacing.check(writing.outputs_of(dest, bool(asked.shard_size), copied if is_copy else ()), asked.force, read)


def _convert_weights(origin: Origin, dest: Path, asked: ConvertOptions, result: Conversion) -> None:
    weights: Checkpoint = origin.weights
    approve: Callable[[Path], None] = lambda staged: None  # noqa: E731
    if asked.quantize:
        from zoo.pipeline.convert.to_int8 import quantize_weights

        weights, approve = quantize_weights(origin, asked, result)
    elif asked.dtype:
        from zoo.converters import patterns
        from zoo.converters.weights import cast

        weights = cast.cast(weights, asked.dtype, patterns.spared(asked.keep_float, weights))
    if origin.weights.format == table.ONNX:
        warn("these are the graph's initializers. An exporter may have renamed, transposed or folded the weights")
    if QUANTIZATION in weights.metadata and origin.weights.format != table.ONNX:
        result.notes.append("the codes and scales are copied as they are. Their library needs config.json beside them")
    is_int8 = any(tensor.quantization for tensor in weights.values())
    if is_int8 and (result.format != "torch" or asked.quantize == "int8-weights"):
        result.notes.append(f"{_ONLY_ZOO} Other loaders raise an error")
    check_beside_config(weights, dest)
    result.files = writing.save(
        weights,
        dest,
        result.format,
        origin.provenance,
        force=asked.force,
        drop_tied=asked.drop_tied,
        shard_size=int(asked.shard_size) if asked.shard_size else None,
        approve=approve,
    )
    result.tensors, result.warnings = len(weights), weights.warnings or result.warnings
    result.checks.append("read back: every tensor has the bytes that were meant")
