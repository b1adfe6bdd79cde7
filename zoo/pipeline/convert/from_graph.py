"""Makes an ONNX file smaller with no source. The graph that it was made from is the model that it is judged by."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import onnx

from zoo.converters.onnx import files, four_bits, smaller
from zoo.converters.onnx.preparing import prepared, with_shapes
from zoo.converters.onnx.tables import quantize_tables
from zoo.converters.onnx.validity import require_valid
from zoo.errors import BadInput, CheckFailed
from zoo.models.batch import Batch
from zoo.options import ConvertOptions
from zoo.options.convert import INT4
from zoo.pipeline.convert import rounding
from zoo.pipeline.convert.judging import Judge
from zoo.pipeline.convert.origin import Origin
from zoo.pipeline.convert.result import Conversion
from zoo.pipeline.convert.to_weights import tensor_quality
from zoo.tasks.base import Samples, Task
from zoo.tasks.datasets import make_batch
from zoo.tasks.signatures import LeftOpen
from zoo.validate.backends import table
from zoo.validate.backends.onnx.session import OnnxRuntime
from zoo.validate.core.subject import Request
from zoo.validate.devices import accelerators

_SCALES_BY_CHANNEL = 13  # from this opset on


def options_used(asked: ConvertOptions, has_model: bool) -> Iterator[str]:
    if not rounding.kind_of(asked) or asked.strip_prefix or asked.key:
        raise BadInput("the source is ONNX already. Without its model, only --dtype fp16 and --quantize can change it.")
    return rounding.options_used(asked)


def convert(origin: Origin, dest: Path, asked: ConvertOptions, result: Conversion) -> None:
    accelerators.resolve(asked.device)
    source, kind = origin.weights.paths[0], rounding.kind_of(asked)
    judge = Judge(table.open_reference(source, Request()), asked, result, origin.base)
    task, runtime = judge.task, judge.reference.runtime
    assert isinstance(runtime, OnnxRuntime)
    if runtime.stored_type or (runtime.arithmetic == "int8" and kind == "float16"):
        raise BadInput(f"{source.name} computes in {runtime.arithmetic} already. Convert its float32 original.")
    graph = prepared(source, _SCALES_BY_CHANNEL if asked.quantize else 0)
    result.skipped, result.warnings = [], []  # They are about reading its weights alone.
    try:
        batch = make_batch(task, asked.batch_options)
    except LeftOpen as why:
        if asked.quantize != "int8-weights" or asked.input_shape or asked.data or asked.inputs is not None:
            raise
        return _without_a_run(graph, origin, dest, asked, result, why)
    calibration, test = _samples(task, asked)
    samples, ratios = calibration.pieces[0] if calibration else None, {}
    if kind == "float16":
        batches = rounding.to_survey([*test.pieces, batch, *(other for _, other in task.other_batches(batch))])
        feeds = [feed for one in batches for feed in runtime.feeds(one)]
        graph = rounding.in_float16(with_shapes(graph), feeds, asked.keep_float, "", result)
    elif asked.quantize == "int8-weights":
        ratios = smaller.with_int8_weights(graph, asked.keep_float)
    elif asked.quantize == INT4:
        _in_four_bits(graph, task, runtime, samples, asked, result)
    else:
        graph = rounding.in_int8(task, graph, runtime.feeds(samples) if samples else [], asked.keep_float, asked)

    def approve(path: Path) -> None:
        require_valid(path)
        judge.approve(path, [batch], kind, test)
        if result.quality:
            result.quality.calibrated_on = calibration.description if calibration else None
            result.quality.tensor_snr_db = ratios

    result.tensors = len(graph.graph.initializer)
    result.files = files.save(graph, dest, origin.provenance.final(), asked.force, approve)


def _samples(task: Task, asked: ConvertOptions) -> tuple[Samples | None, Samples]:
    """Four bits are calibrated where there are real samples."""
    with suppress(BadInput):
        if asked.quantize == INT4:
            return rounding.samples_for(task, asked, calibrates=True)
    return rounding.samples_for(task, asked, calibrates=asked.quantize == "int8-static")


def _in_four_bits(
    graph: onnx.ModelProto,
    task: Task,
    runtime: OnnxRuntime,
    samples: Batch | None,
    asked: ConvertOptions,
    result: Conversion,
) -> None:
    spared, feeds = smaller.spared_nodes(graph, asked.keep_float), runtime.feeds(samples) if samples else []
    result.notes += four_bits.quantize(
        graph, feeds, spared, task.config.vocab_size if task.name == "generate" else None
    )
    quantize_tables(graph.graph, spared)


def _without_a_run(
    graph: onnx.ModelProto, origin: Origin, dest: Path, asked: ConvertOptions, result: Conversion, why: LeftOpen
) -> None:
    result.quality = tensor_quality(smaller.with_int8_weights(graph, asked.keep_float), asked)
    written = {tensor.name: tensor.raw_data for tensor in graph.graph.initializer if tensor.name.endswith(".q_codes")}

    def check(path: Path) -> None:
        require_valid(path)
        OnnxRuntime(path)
        read_back = {tensor.name: tensor.raw_data for tensor in onnx.load(path, format="protobuf").graph.initializer}
        if any(read_back.get(name) != data for name, data in written.items()):
            raise CheckFailed("the written graph does not read back as it was written, so it was discarded")
        result.checks.append("read back, and loaded in ONNX Runtime")
        result.was_not_run(str(why).removesuffix("."))

    result.tensors = len(graph.graph.initializer)
    result.files = files.save(graph, dest, origin.provenance.final(), asked.force, check)
