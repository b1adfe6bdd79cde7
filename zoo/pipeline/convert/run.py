"""Converts a SOURCE to a file or a folder, and hands it over only once it has been checked."""

import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import tee
from pathlib import Path
from typing import TYPE_CHECKING

from zoo.checkpoints import atomic_folder, replacing, table, writing
from zoo.checkpoints.huggingface.configs import is_adapter
from zoo.checkpoints.reading import open_source
from zoo.errors import BadInput, from_os_error
from zoo.flags import takes
from zoo.models import adapters, sources
from zoo.models.onnx.finding import graph_of
from zoo.models.sources import Source
from zoo.options import ConvertOptions
from zoo.pipeline.convert.origin import Origin, in_float32, of_module, open_origin
from zoo.pipeline.convert.result import Conversion
from zoo.pipeline.convert.targets import TARGETS, Target
from zoo.pipeline.names import check_files
from zoo.pipeline.read_files import read_files
from zoo.validate.core.report import NOT_OBSERVED

if TYPE_CHECKING:
    from torch import nn


@takes(ConvertOptions)
def convert_checkpoint(source: "Source | nn.Module", dest: Source, asked: ConvertOptions) -> Conversion:
    """Takes the options of `zoo convert` as keywords, such as dtype="fp16", quantize="int8-weights" or force=True.

    `source` may be a module, which is left as it was. `inputs` is a tensor, a tuple, a dict or a file.
    """
    path = Path(dest).expanduser()
    result = Conversion(table.output_format(dest, asked.to))
    check_files(source, asked.checkpoint, asked.base, asked.inputs)
    if named := _base_it_names(source, result.format, asked):
        asked = replace(asked, base=named)
    base, is_a_merge = asked.base, bool(asked.base) and _is_an_adapter(asked.checkpoint or source)
    if base and not is_a_merge and not (asked.quantize or asked.dtype):
        raise BadInput("--base is for a SOURCE that is a LoRA adapter, or a fine-tune that is to be rounded.")
    asked = asked if is_a_merge else replace(asked, base=None)
    is_named = result.format == table.ONNX and not (asked.model or asked.base)
    graph = graph_of(source, asked) if is_named else None
    source = graph or source
    target = next(row for row in TARGETS if row.takes(result.format, asked) and (graph or not row.is_of_a_graph))
    try:
        with ExitStack() as opened:
            origin = _open(source, path, asked, target, result.format, opened)
            _check_destination(path, asked, result.format, origin.weights.paths)
            if origin.module is not None:
                asked = replace(asked, inputs=in_float32(asked.inputs))
            result.mapping, result.notes = origin.mapping, origin.notes
            result.notes += [f"the base is {named}, as the adapter's config says"] if named else []
            result.skipped, result.warnings = origin.weights.skipped, origin.weights.warnings
            result.source_bytes = sum(tensor.stored_bytes for tensor in set(origin.weights.values()))
            origin.base = base
            target.writer.convert(origin, path, asked, result)
            if base and not (result.quality and result.quality.figures) and (asked.quantize or not is_a_merge):
                why = "nothing ran the result. `zoo validate MODEL --base BASE --candidate DEST` measures its share"
                result.unchecked.append({"what": "the fine-tune", "why": why, "kind": NOT_OBSERVED})
    except OSError as error:
        raise from_os_error(error) from error
    return result


def _open(
    source: "Source | nn.Module", dest: Path, asked: ConvertOptions, target: Target, format: str, opened: ExitStack
) -> Origin:
    """Options and the destination are checked first, as opening may take a while."""
    if not isinstance(source, str | os.PathLike):
        # One call serves every format, so a module may come with its inputs even where they are not run.
        is_idle = asked.inputs is not None and "inputs" not in target.writer.options_used(asked, has_model=True)
        target.refuse_unused(replace(asked, inputs=None) if is_idle else asked, has_model=True)
        _check_destination(dest, asked, format, read_files(None, asked))
        origin = of_module(source, asked, opened, target.is_traced)
        origin.notes += ["the inputs were not run: this format needs none"] if is_idle else []
        return origin
    needs_model = (
        target.is_traced or target.has_config or (asked.quantize == "int8-dynamic" and not target.is_of_a_graph)
    )
    model, file = _model_and_file(source, asked, needs_model)
    if needs_model and model is None and not asked.base and _is_an_adapter(source):
        raise BadInput("the source is only a LoRA adapter. Say which model to merge it into: add --base MODEL.")
    if needs_model and model is None and asked.base and not target.has_config:
        model = asked.base if sources.is_model(asked.base) else sources.model_in(asked.base)
    target.refuse_unused(asked, has_model=model is not None or bool(asked.base and target.has_config))
    _check_destination(dest, asked, format, read_files(source, asked))
    if target.has_config:
        from zoo.pipeline.convert.published import open_published

        return open_published(model, file, asked, opened)
    return open_origin(model, file, asked, opened, target.is_traced)


def _model_and_file(source: Source, asked: ConvertOptions, needs_model: bool) -> tuple[str | None, Source | None]:
    model = str(source) if sources.is_model(source) else None
    if model is None and needs_model and not (asked.model or asked.base):
        model = sources.model_in(source)
        if model and not asked.checkpoint and (asked.key or asked.map_file or asked.strip_prefix):
            return model, source
    if (model and asked.model) or (asked.checkpoint and not model):
        raise BadInput("give a file with --model MODEL, or a model with --checkpoint FILE, not two of one kind.")
    return (model, asked.checkpoint) if model else (asked.model, source)


def _base_it_names(source: "Source | nn.Module", format: str, asked: ConvertOptions) -> str | None:
    """Only where DEST is a whole model: a file of weights may be meant to hold the adapter alone."""
    if asked.base or asked.model or format not in (table.FOLDER, table.GGUF, table.ONNX):
        return None
    config = adapters.config_of(source)
    return adapters.named_base(config) if config and _is_an_adapter(source) else None


def _is_an_adapter(source: "Source | nn.Module") -> bool:
    if isinstance(source, str | os.PathLike) and not sources.is_model(source):
        with suppress(BadInput), open_source(sources.local_path(source)) as weights:
            return is_adapter(weights)
    return False


def _check_destination(dest: Path, asked: ConvertOptions, format: str, read: Iterable[Path]) -> None:
    if format == table.FOLDER:
        return atomic_folder.check_destination(dest, asked.force, read)
    if format not in table.WRITERS:
        return replacing.check([dest], asked.force, read)
    is_copy = not (asked.for_provenance or asked.model or asked.base)
    read, copied = tee(read)
    replacing.check(writing.outputs_of(dest, bool(asked.shard_size), copied if is_copy else ()), asked.force, read)
