"""--dtype and --quantize for a float32 graph, whoever exported it."""

from collections.abc import Iterator, Sequence

import onnx

from zoo.checkpoints.checkpoint import listing
from zoo.converters.onnx import float16, smaller
from zoo.converters.onnx.static import quantize_static
from zoo.converters.onnx.survey import Feed
from zoo.converters.onnx.tables import quantize_tables
from zoo.errors import BadInput
from zoo.models.batch import Batch
from zoo.options import FLOORS, ConvertOptions
from zoo.options.convert import OF_A_BATCH
from zoo.pipeline.convert.photographs import with_shipped_photographs
from zoo.pipeline.convert.result import Conversion
from zoo.tasks.base import Samples, Task
from zoo.tasks.datasets import calibration_and_test, with_spare_photographs
from zoo.tasks.media.text import Text

_LOUDER = 10


def options_used(asked: ConvertOptions) -> Iterator[str]:
    if asked.quantize and asked.dtype not in (None, "float32"):
        raise BadInput(f"--quantize {asked.quantize} computes in float32 here: leave --dtype out.")
    if asked.dtype == "bfloat16":
        raise BadInput("ONNX Runtime can't run a bf16 graph, so it could not be checked. Use --dtype fp16.")
    yield from ("device", *OF_A_BATCH, *FLOORS * bool(kind_of(asked)))
    if asked.quantize == "int8-static":
        yield "reduce_range"


def kind_of(asked: ConvertOptions) -> str | None:
    """As the floors name it."""
    return asked.quantize[:4] if asked.quantize else "float16" if asked.dtype == "float16" else None


def samples_for(task: Task, asked: ConvertOptions, calibrates: bool) -> tuple[Samples | None, Samples]:
    calibration, test = calibration_and_test(task, asked.batch_options, calibrates)
    if asked.quantize and not calibrates:
        return None, with_spare_photographs(task, test)
    return with_shipped_photographs(task, calibration) if calibration and asked.data else calibration, test


def to_survey(batches: list[Batch]) -> list[Batch]:
    """Noise says nothing of how large real inputs are, so louder noise joins it."""
    if batches[0].kind != "noise":
        return batches
    return [*batches, batches[0].mapped(lambda tensor: tensor * _LOUDER if tensor.is_floating_point() else tensor)]


def in_float16(
    graph: onnx.ModelProto, feeds: Sequence[Feed], keep_float: Sequence[str], file: str, result: Conversion
) -> onnx.ModelProto:
    graph, kept = float16.halved(graph, feeds, smaller.spared_nodes(graph, keep_float))
    result.kept_in_float32 |= {file + node: why for node, why in kept.items()}
    for why in dict.fromkeys(kept.values()):
        result.notes.append(f"{file}kept in float32 ({why}): {listing([node for node in kept if kept[node] == why])}")
    return graph


def in_int8(
    task: Task, graph: onnx.ModelProto, calibration: Sequence[Feed], keep_float: Sequence[str], asked: ConvertOptions
) -> onnx.ModelProto:
    if asked.quantize == "int8-weights":
        smaller.with_int8_weights(graph, keep_float)
        return graph
    spared = smaller.spared_nodes(graph, keep_float)
    if not calibration:
        graph = smaller.with_dynamic_int8(
            graph, keep_float, by_token=bool(task.main_input) or isinstance(task.medium, Text)
        )
    else:
        are_the_users = asked.data is not None or asked.inputs is not None
        quantize_static(graph, calibration, keep_float, asked.reduce_range, are_the_users)
    quantize_tables(graph.graph, spared)
    return graph
