"""Measures speed and memory. Each setting runs in a process of its own, so that none inherits another's memory."""

import re
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from zoo.checkpoints.io import atomic
from zoo.errors import BadInput, warn
from zoo.flags import some_of
from zoo.options import ALGORITHMS, STAGES
from zoo.pipeline import processes
from zoo.pipeline.sweep.plan import runnable_settings
from zoo.plain import to_json
from zoo.progress import progress
from zoo.redaction import Redactor

LISTED_KERNELS = 5
_LIBRARY_NAMES = {
    "onednn": "mkldnn|onednn|dnnl",
    "integer": "qlinear|integer|qgemm|quantized::|int8",
    "int8": "qlinear|integer|qgemm|quantized::|int8",
}


def bench(
    model: str, options: Mapping[str, Any], runs: int, warmup: int, expect_kernels: str | None, profile: str | None
) -> dict[str, Any]:
    """In `options`, the device, executor, precision and algorithms are lists with commas."""
    if runs < 1 or warmup < 1:
        raise BadInput("--runs and --warmup must be at least 1.")
    trace = Path(profile).expanduser() if profile else None
    if trace:
        if trace.is_file() and not _is_trace(trace):
            raise BadInput(f"{trace} exists and is not a trace, so it is not replaced. Choose another name.")
        atomic.check_destination(trace, force=True)
    stages = some_of("--checks", options["checks"], STAGES)
    algorithms = some_of("--algorithms", options["algorithms"], ALGORITHMS)
    settings = [setting | {"algorithms": choice} for setting in runnable_settings(options) for choice in algorithms]
    rows, events, unmatched = [], [], []
    with progress("measuring", len(settings)) as advance:
        for setting in settings:
            request: dict[str, Any] = {"model": model, "runs": runs, "warmup": warmup, "trace": trace is not None}
            request["options"] = {**options, **setting, "checks": stages}
            found, warnings = processes.call("zoo.pipeline.timing:measure", request)
            for message in warnings:
                warn(message)
            kernels = [kernel["name"] for row in found["rows"] for kernel in row["kernels"]]
            if expect_kernels is not None and not any(_matches(expect_kernels, name) for name in kernels):
                unmatched.append(" ".join(setting.values()))
            for row in found["rows"]:
                label = " ".join([*setting.values(), row["stage"]])
                events += [event | {"pid": f"{label} ({event.get('pid')})"} for event in row.pop("events")]
                rows.append(row | {"kernels": row["kernels"][:LISTED_KERNELS]})
            advance(1)
    if trace:
        atomic.write_text(trace, to_json(Redactor()({"traceEvents": events})))
    measured = any(row["not_run"] is None for row in rows)
    outcome = {"passed": measured and not unmatched, "model": model, "without_expected_kernels": unmatched}
    return outcome | {"batch": found["batch"], "environment": found["environment"], "results": rows}


def _matches(pattern: str, kernel: str) -> bool:
    """As a regular expression, or else with wildcards."""
    with suppress(re.error):
        if re.search(_LIBRARY_NAMES.get(pattern.lower(), pattern), kernel, re.I):
            return True
    return fnmatch(kernel.lower(), pattern.lower())


def _is_trace(path: Path) -> bool:
    with open(path, "rb") as file:
        return b'"traceEvents"' in file.read(64)
