"""Exports to ONNX, and runs the written graphs in ONNX Runtime before they get their names."""

import gc
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx

from zoo.checkpoints.table import FOLDER
from zoo.converters.onnx import files, smaller
from zoo.converters.onnx.editing import weighted_only_for
from zoo.converters.onnx.validity import require_valid
from zoo.errors import BadInput, CheckFailed
from zoo.models.paging import return_free_memory
from zoo.options import ConvertOptions
from zoo.options.convert import INT4
from zoo.pipeline.convert import graphs, rounding
from zoo.pipeline.convert.int4_graph import GraphPlan
from zoo.pipeline.convert.judging import Judge
from zoo.pipeline.convert.origin import Origin
from zoo.pipeline.convert.result import Conversion
from zoo.validate.backends.onnx.feeding import feeds_of
from zoo.validate.devices import accelerators
from zoo.validate.probes.generation import CACHED, PADDED


def options_used(asked: ConvertOptions, has_model: bool) -> Iterator[str]:
    yield from rounding.options_used(asked)
    if has_model:
        yield from ("opset", "dynamic", "kv_cache")


def convert(origin: Origin, dest: Path, asked: ConvertOptions, result: Conversion) -> None:
    if origin.model is None:
        raise BadInput("a file of weights has no graph. Say which model they belong to: add --model MODEL.")
    if asked.strip_prefix and not origin.weights.paths:
        raise BadInput("--strip-prefix is for the names in a file of weights.")
    accelerators.resolve(asked.device)
    judge = Judge(origin.model(), asked, result, origin.base)
    task, is_folder = judge.task, result.format == FOLDER
    graphs.check_options(task, asked, is_folder)
    kind = rounding.kind_of(asked)
    if asked.quantize == INT4:
        plan = GraphPlan(task, asked)
    if asked.quantize in (INT4, "int8-static"):
        origin.note_weights(task.module)
    test = None
    if kind:
        calibration, test = rounding.samples_for(task, asked, calibrates=asked.quantize == "int8-static")
        calibrated_on = calibration.description if calibration else None
    made = graphs.exported(task, asked)
    result.notes += made.notes
    gc.collect()  # The exporter's own graph has cycles, and copies of the weights.
    return_free_memory()

    def approve(path: Path) -> None:
        for written in (path if path.is_dir() else path.parent).rglob("*.onnx") if is_folder else [path]:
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
                    feeds = feeds_of(
                        exported.runtime, rounding.to_survey([*(test.pieces if test else ()), *made.batches])
                    )
            result.checks[:] = [f"before rounding, {text}" for text in result.checks]
            made.graphs |= {name: onnx.load(paths[0]) for name, paths in written.items() if len(paths) > 1}
        samples = (
            [{name: held.numpy() for name, held in one.tensors.items()} for one in calibration.pieces]
            if calibration
            else []
        )
        for name, patterns in smaller.patterns_for_each(made.graphs, asked.keep_float).items():
            spared = (
                [*patterns, *weighted_only_for(made.graphs[name].graph, made.derived)] if made.derived else patterns
            )
            if asked.quantize == INT4:
                calibrated_on, test = plan.quantize(made.graphs[name], spared, result), plan.held_out or test
            elif kind == "float16":
                file = f"{name}: " * (len(made.graphs) > 1)
                made.graphs[name] = rounding.in_float16(made.graphs[name], feeds[name], spared, file, result)
            else:
                made.graphs[name] = rounding.in_int8(task, made.graphs[name], samples, spared, asked)
    result.tensors = sum(len(graph.graph.initializer) for graph in made.graphs.values())
    if is_folder:
        result.files = graphs.save_folder(made.graphs, dest, origin, asked, approve)
    else:
        result.files = files.save(made.graphs.pop(graphs.ALONE), dest, origin.provenance.final(), asked.force, approve)
