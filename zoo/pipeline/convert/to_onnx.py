"""Exports to ONNX, and runs the written graphs in ONNX Runtime before they get their names."""

import tempfile
from pathlib import Path

import onnx
import torch

from zoo.checkpoints.checkpoint import listing
from zoo.checkpoints.table import FOLDER, ONNX
from zoo.converters.onnx import files, float16, smaller
from zoo.converters.onnx.editing import weighted_only_for
from zoo.converters.onnx.static import quantize_static
from zoo.converters.onnx.tables import quantize_tables
from zoo.converters.onnx.validity import require_valid, tidied
from zoo.errors import BadInput, CheckFailed, blaming
from zoo.models.batch import Batch
from zoo.options import ConvertOptions, ValidateOptions
from zoo.options.convert import INT4
from zoo.pipeline.convert import graphs
from zoo.pipeline.convert.origin import Origin
from zoo.pipeline.convert.quality import measure_quality
from zoo.pipeline.convert.result import Conversion
from zoo.pipeline.convert.to_int4_graph import GraphPlan
from zoo.pipeline.convert.to_int8 import tensor_quality
from zoo.pipeline.convert.topping_up import topped_up
from zoo.pipeline.validate import resolving
from zoo.progress import progress
from zoo.tasks.base import Task
from zoo.tasks.datasets import calibration_and_test
from zoo.tasks.media.text import Text
from zoo.tasks.table import task_of
from zoo.validate import devices
from zoo.validate.case import Case
from zoo.validate.checks.generation import CACHED, PADDED
from zoo.validate.procedure import conduct
from zoo.validate.reports.report import PASSED, Check, Report
from zoo.validate.runtimes.borrowing import starting_weights
from zoo.validate.runtimes.onnx.feeding import feeds_of
from zoo.validate.runtimes.onnx.session import OnnxRuntime
from zoo.validate.subject import Subject

_LOUDER = 10


def convert_to_onnx(origin: Origin, dest: Path, asked: ConvertOptions, result: Conversion) -> None:
    if origin.model is None:
        return _quantize_graph_alone(origin, dest, asked, result)
    if asked.strip_prefix and not origin.weights.paths:
        raise BadInput("--strip-prefix is for the names in a file of weights.")
    devices.resolve(asked.device)
    task, is_folder = task_of(origin.model(), asked.batch_options), result.format == FOLDER
    graphs.check_options(task, asked, is_folder)
    kind = asked.quantize[:4] if asked.quantize else "float16" if asked.dtype == "float16" else None
    if asked.quantize == INT4:
        plan = GraphPlan(task, asked)
    if kind:
        calibration, test = calibration_and_test(task, asked.batch_options, asked.quantize == "int8-static")
        calibration = topped_up(task, calibration) if calibration and asked.data else calibration
        calibrated_on = calibration.description if calibration else None
    made = graphs.exported(task, asked)
    result.notes += made.notes

    def check_export(path: Path) -> None:
        result.checks += _check_against(task, path, asked, made.batches)

    def check_quality(path: Path) -> None:
        assert kind is not None
        result.quality = measure_quality(task, _subject(task, path, asked).runtime, {}, test, kind, asked)
        result.quality.calibrated_on = calibrated_on
        if kind == "float16":
            result.checks.append("its quality was measured in true float16")
            if asked.kv_cache:  # Its quality is measured in one pass, with the cache empty.
                result.checks.append(f"in float16, {_check_against(task, path, asked, made.batches[:1])[-1]}")

    def approve(path: Path) -> None:
        for written in [path.with_name(name) for name in made.graphs] if is_folder else [path]:
            require_valid(written)
        (check_quality if kind else check_export)(path)

    if kind:
        # The float graphs are checked first: the noise of rounding would hide an exporter's fault.
        with tempfile.TemporaryDirectory(prefix="zoo-") as folder:
            written = {name: files.write(graph, Path(folder, name)) for name, graph in made.graphs.items()}
            check_export(first := next(iter(written.values()))[0])
            if kind == "float16":
                feeds = feeds_of(_subject(task, first, asked).runtime, _to_survey([*test.pieces, *made.batches]))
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
    return [*batches, batches[0].mapped(lambda held: held * _LOUDER if held.is_floating_point() else held)]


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


def _subject(task: Task, path: Path, asked: ConvertOptions) -> Subject:
    """`path` is the graph, or the first of two."""
    options = ValidateOptions(device=asked.device, checks="inference")
    in_parts = asked.kv_cache and task.has_a_decoder and resolving.of_parts(task.model, path, options)
    return in_parts or resolving.of_graph(task.model, path, options)


@progress("checking the graph")
def _check_against(task: Task, path: Path, asked: ConvertOptions, batches: list[Batch]) -> list[str]:
    """As `zoo validate` would, weights included."""
    options, rows = ValidateOptions(device=asked.device, checks="inference"), list[Check]()
    subject, weights = _subject(task, path, asked), starting_weights(task.module)
    case = Case(task, weights, subject, batches[0], options)
    for batch in batches:
        try:
            report = conduct(case if batch is case.batch else case.on(batch), Report(task.model.record.name)).report
        except BadInput as error:
            raise CheckFailed(f"the exported graph does not run, so it was discarded: {error}") from error
        if not report.passed:
            raise CheckFailed(
                f"the exported graph differs from the model on a batch of shape {batch.shape}, "
                f"so it was discarded: {report.summary.removeprefix('FAILED: ')}"
            )
        rows += report.checks
    shapes = " and ".join(str(list(next(iter(batch.tensors.values())).shape)) for batch in batches)
    where = "the GPU" if subject.runtime.device != torch.device("cpu") else "the CPU"
    said = [f"ran in ONNX Runtime on {where} at {shapes}: {_worst(rows, 'outputs')}"]
    if asked.kv_cache:
        if undone := [row for row in rows if row.name in (CACHED, PADDED, "generation") and row.status != PASSED]:
            raise CheckFailed(
                f"the graph's {undone[0].name} could not be checked, so it was discarded: {undone[0].reason}"
            )
        padded = ", also with a left-padded batch" * isinstance(task.medium, Text)
        said.append(f"a greedy loop with the cache matches the model{padded}: {_worst(rows, CACHED, PADDED)}")
    return said


def _worst(rows: list[Check], *names: str) -> str:
    worst = max((row for row in rows if row.name in names), key=lambda row: row.error or 0.0)
    return f"off by {worst.error:.1e} (limit {worst.limit:.1e})"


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

    result.tensors = len(graph.graph.initializer)
    result.files = files.save(graph, dest, origin.provenance.final(), asked.force, check)
