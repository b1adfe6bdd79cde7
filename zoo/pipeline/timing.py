"""Times one setting of `zoo bench`."""

import statistics
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from zoo.checkpoints.checkpoint import listing
from zoo.errors import minding_the_machine, warn
from zoo.models.build import build
from zoo.models.onnx.finding import graph_of
from zoo.options import STORED, ValidateOptions
from zoo.pipeline.validate import subjects
from zoo.tasks.datasets import make_batch
from zoo.tasks.table import task_of
from zoo.validate.backends import table
from zoo.validate.backends.module.opening import of_model
from zoo.validate.core.objective import Objective
from zoo.validate.core.optimizers import OptimizerSpec
from zoo.validate.core.runtime import Runtime, Setup
from zoo.validate.core.subject import Request
from zoo.validate.devices import accelerators
from zoo.validate.devices.profiling import peak_memory, profile_of
from zoo.validate.measure.case import rounding_of

_BUILDS_A_GRAPH = ("compile", "export", "onnxruntime")


def measure(request: Mapping[str, Any]) -> dict[str, Any]:
    asked = ValidateOptions(**request["options"])
    return accelerators.wherever_it_works(
        asked.device, lambda name: _on_its_device(request, replace(asked, device=name))
    )


def _on_its_device(request: Mapping[str, Any], asked: ValidateOptions) -> dict[str, Any]:
    accelerators.check_precision(accelerators.resolve(asked.device), asked.precision)
    optimizer = OptimizerSpec.parse(asked.optimizer, sgd_rate=1e-4)  # Weights that blow up would change the timing.
    options, how = asked.model_options(asked.checkpoint), Request() if asked.candidate else subjects.request_of(asked)
    if graph_of(request["model"], options):
        reference = table.open_reference(request["model"], replace(how, building=options))
    else:
        reference = of_model(build(request["model"], options, as_stored=asked.precision == STORED), how)
    task = task_of(reference.model, asked.batch_options)
    batch = make_batch(task, asked.batch_options)
    candidate = subjects.candidate_of(reference, asked)
    lossy = rounding_of(candidate, reference.standard)
    with minding_the_machine(), ExitStack() as opened:
        started = time.perf_counter()
        candidate = subjects.ready_for(batch, candidate, task, asked, opened)
        exporting, runtime = time.perf_counter() - started, candidate.runtime
        opened.callback(runtime.close)
        rows = []
        for stage in asked.checks:
            setup = Setup(batch, candidate.weights, freeze_norm=asked.freeze_norm)
            reason = runtime.why_not(stage)
            if stage == "training":
                setup = replace(setup, objective=Objective(in_float64=False), optimizer=optimizer)
                reason = reason or (f"{lossy} weights are for inference" if lossy else None)
            row = {"stage": stage, "device": runtime.device_name, "executor": runtime.executor, "not_run": reason}
            row |= {"precision": lossy or asked.precision, "algorithms": asked.algorithms}
            rows.append(
                row | ({"kernels": [], "events": []} if reason else _measure(runtime, setup, request, exporting))
            )
    for gap in (gap for gap in runtime.gaps if gap.applies):
        warn(f"{gap.items[0].kind}: {listing([item.name for item in gap.items])} ({gap.why})")
    return {"rows": rows, "batch": batch.shape, "environment": accelerators.environment(runtime.device)}


def _measure(runtime: Runtime, setup: Setup, request: Mapping[str, Any], exporting: float) -> dict[str, Any]:
    seconds = []
    with runtime.repeating(setup) as work:
        for _ in range(request["warmup"] + request["runs"]):
            started = time.perf_counter()
            work()
            seconds.append(time.perf_counter() - started)
        with peak_memory(runtime.device, with_children=runtime.replicas > 1) as so_far:  # apart: it costs time
            work()
            peak = so_far()
    timed = sorted(seconds[request["warmup"] :])
    median, profile = statistics.median(timed), profile_of(runtime, setup)
    quartiles = statistics.quantiles(timed, method="inclusive") if len(timed) > 1 else timed * 3
    total = sum(profile.seconds.values()) or 1.0
    kernels = sorted(profile.seconds.items(), key=lambda pair: -pair[1])
    counted_by_torch = runtime.executor not in ("onnxruntime", "data-parallel")
    return {
        "median_ms": median * 1e3,
        "spread_ms": (quartiles[2] - quartiles[0]) * 1e3,  # between the quartiles
        "runs": len(timed),
        "samples_per_second": setup.batch.size / median,
        "peak_memory_bytes": peak.resident,
        "peak_gpu_memory_bytes": peak.gpu if counted_by_torch else None,
        "compile_seconds": exporting + max(seconds[0] - median, 0) if runtime.executor in _BUILDS_A_GRAPH else None,
        "kernels": [{"name": name, "share": spent / total} for name, spent in kernels],
        "events": profile.events if request["trace"] else [],
    }
