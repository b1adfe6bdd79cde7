"""Exports to ONNX, and runs the written graphs in ONNX Runtime before they get their names."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx

from zoo.checkpoints.checkpoint import listing
from zoo.checkpoints.table import FOLDER, ONNX
from zoo.converters.onnx import files, float16, smaller
from zoo.converters.onnx.editing import weighted_only_for
from zoo.converters.onnx.static import quantize_static
from zoo.converters.onnx.tables import quantize_tables
from zoo.converters.onnx.validity import require_valid, tidied
from zoo.errors import BadInput, CheckFailed, blaming
from zoo.models.batch import Batch
from zoo.options import FLOORS, ConvertOptions
from zoo.options.convert import INT4, OF_A_BATCH
from zoo.pipeline.convert import graphs
from zoo.pipeline.convert.int4_graph import GraphPlan
from zoo.pipeline.convert.judging import Judge
from zoo.pipeline.convert.origin import Origin
from zoo.pipeline.convert.photographs import with_shipped_photographs
from zoo.pipeline.convert.result import Conversion
from zoo.pipeline.convert.to_weights import tensor_quality
from zoo.tasks.base import Task
from zoo.tasks.datasets import calibration_and_test
from zoo.tasks.media.text import Text
from zoo.validate.backends.onnx.feeding import feeds_of
from zoo.validate.backends.onnx.session import OnnxRuntime
from zoo.validate.devices import accelerators
from zoo.validate.probes.generation import CACHED, PADDED

_LOUDER = 10


def options_used(asked: ConvertOptions, has_model: bool) -> Iterator[str]:
    if asked.quantize and asked.dtype not in (None, "float32"):
        raise BadInput(f"--quantize {asked.quantize} computes in float32 here: leave --dtype out.")
    if asked.dtype == "bfloat16":
        raise BadInput("ONNX Runtime can't run a bf16 graph, so it could not be checked. Use --dtype fp16.")
    if has_model:
        yield from ("opset", "dynamic", "kv_cache", "device", *OF_A_BATCH)
    if asked.quantize or asked.dtype == "float16":
        yield from FLOORS if has_model else ("min_snr",)
    if asked.quantize == "int8-static":
        yield "reduce_range"


def convert(origin: Origin, dest: Path, asked: ConvertOptions, result: Conversion) -> None:
    if origin.model is None:
        return _quantize_graph_alone(origin, dest, asked, result)
    if asked.strip_prefix and not origin.weights.paths:
        raise BadInput("--strip-prefix is for the names in a file of weights.")
    accelerators.resolve(asked.device)
    judge = Judge(origin.model(), asked, result)
    task, is_folder = judge.task, result.format == FOLDER
    graphs.check_options(task, asked, is_folder)
    kind = asked.quantize[:4] if asked.quantize else "float16" if asked.dtype == "float16" else None
    if asked.quantize == INT4:
        plan = GraphPlan(task, asked)
    test = None
    if kind:
        calibration, test = calibration_and_test(task, asked.batch_options, asked.quantize == "int8-static")
        calibration = with_shipped_photographs(task, calibration) if calibration and asked.data else calibration
        calibrated_on = calibration.description if calibration else None
    made = graphs.exported(task, asked)
    result.notes += made.notes

    def approve(path: Path) -> None:
        for written in (path if path.is_dir() else path.parent).glob("*.onnx") if is_folder else [path]:
            require_valid(written)
        judge.approve(path, made.batches[:1] if kind else made.batches, kind, test)
        if result.quality:
            result.quality.calibrated_on = calibrated_on
        skipped = [
            row for row in judge.report.checks if row.name.endswith((CACHED, PADDED, "generation")) and not row.compared
        ]
        if asked.kv_cache and skipped:
            raise CheckFailed(
                f"the graph's {skipped[0].name} could not be checked, so it was discarded: {skipped[0].reason}"
            )

    if kind:
        # The float graphs are checked first: the noise of rounding would hide an exporter's fault.
        with tempfile.TemporaryDirectory(prefix="zoo-") as folder:
            written = {name: files.write(graph, Path(folder, name)) for name, graph in made.graphs.items()}
            judge.approve(first := next(iter(written.values()))[0], made.batches)
            if kind == "float16":
                with judge.opened(first) as exported:
                    feeds = feeds_of(exported.runtime, _to_survey([*(test.pieces if test else ()), *made.batches]))
            result.checks[:] = [f"before rounding, {text}" for text in result.checks]
            made.graphs |= {name: onnx.load(paths[0]) for name, paths in written.items() if len(paths) > 1}
        samples = calibration.pieces[0] if calibration else None
        for name, patterns in smaller.patterns_for_each(made.graphs, asked.keep_float).items():
            spared = (
                [*patterns, *weighted_only_for(made.graphs[name].graph, made.derived)] if made.derived else patterns
            )
            if asked.quantize == INT4:
                calibrated_on, test = plan.quantize(made.graphs[name], spared, result), plan.held_out or test
            elif kind == "float16":
                nodes = smaller.spared_nodes(made.graphs[name], spared)
                made.graphs[name], kept = float16.halved(made.graphs[name], feeds[name], nodes)
                _say_what_was_kept(kept, f"{name}: " * (len(made.graphs) > 1), result)
            else:
                made.graphs[name] = _made_smaller(task, made.graphs[name], samples, spared, asked)
    result.tensors = sum(len(graph.graph.initializer) for graph in made.graphs.values())
    if is_folder:
        result.files = graphs.save_folder(made.graphs, dest, origin, asked, approve)
    else:
        result.files = files.save(made.graphs[graphs.ALONE], dest, origin.provenance.final(), asked.force, approve)


def _to_survey(batches: list[Batch]) -> list[Batch]:
    """Noise says nothing of how large real inputs are, so louder noise joins it."""
    if batches[0].kind != "noise":
        return batches
    return [*batches, batches[0].mapped(lambda tensor: tensor * _LOUDER if tensor.is_floating_point() else tensor)]


def _say_what_was_kept(kept: dict[str, str], file: str, result: Conversion) -> None:
    result.kept_in_float32 |= {file + node: why for node, why in kept.items()}
    for why in dict.fromkeys(kept.values()):
        result.notes.append(f"{file}kept in float32 ({why}): {listing([node for node in kept if kept[node] == why])}")


def _made_smaller(
    task: Task, graph: onnx.ModelProto, calibration: Batch | None, keep_float: list[str], asked: ConvertOptions
) -> onnx.ModelProto:
    if asked.quantize == "int8-weights":
        smaller.with_int8_weights(graph, keep_float)
        return graph
    spared = smaller.spared_nodes(graph, keep_float)
    if calibration is None:
        graph = smaller.with_dynamic_int8(
            graph, keep_float, by_token=bool(task.main_input) or isinstance(task.medium, Text)
        )
    else:
        samples = {name: tensor.numpy() for name, tensor in calibration.tensors.items()}
        are_the_users = asked.data is not None or asked.inputs is not None
        quantize_static(graph, samples, keep_float, asked.reduce_range, are_the_users)
    quantize_tables(graph.graph, spared)
    return graph


def _quantize_graph_alone(origin: Origin, dest: Path, asked: ConvertOptions, result: Conversion) -> None:
    if origin.weights.format != ONNX:
        raise BadInput("a file of weights has no graph. Say which model they belong to: add --model MODEL.")
    if asked.quantize != "int8-weights" or asked.strip_prefix:
        raise BadInput("the source is ONNX already, and only --quantize int8-weights can change it without its model.")
    with blaming(f"{origin.weights.paths[0]} is not a valid ONNX file"):
        graph = tidied(onnx.load(origin.weights.paths[0], format="protobuf"))
    result.quality = tensor_quality(smaller.with_int8_weights(graph, asked.keep_float), asked)
    written = {tensor.name: tensor.raw_data for tensor in graph.graph.initializer if tensor.name.endswith(".q_codes")}

    def check(path: Path) -> None:
        require_valid(path)
        OnnxRuntime(path)
        read_back = {tensor.name: tensor.raw_data for tensor in onnx.load(path, format="protobuf").graph.initializer}
        if any(read_back.get(name) != data for name, data in written.items()):
            raise CheckFailed("the written graph does not read back as it was written, so it was discarded")
        result.checks.append("read back, and loaded in ONNX Runtime")
        result.was_not_run()

    result.tensors = len(graph.graph.initializer)
    result.files = files.save(graph, dest, origin.provenance.final(), asked.force, check)
