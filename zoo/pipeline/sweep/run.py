"""Runs a sweep's jobs, saves each result as it comes, and resumes from what is saved."""

import json
import math
import shlex
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from zoo.checkpoints.checkpoint import listing
from zoo.checkpoints.digest import hash_chunks
from zoo.checkpoints.io import atomic
from zoo.errors import BadInput, warn
from zoo.pipeline.jobs import Job, Result
from zoo.pipeline.sweep import baseline as baselines
from zoo.pipeline.sweep.cluster import run_on_cluster
from zoo.pipeline.sweep.local import run_locally
from zoo.plain import to_json
from zoo.redaction import Redactor
from zoo.validate.policy import records
from zoo.validate.reports import files


def sweep(
    jobs: list[Job],
    out: Path,
    *,
    at_once: int = 1,
    timeout: float | None = None,
    scheduler: str | None = None,
    baseline: Path | None = None,
    fresh: bool = False,
    announce: Callable[[Result, int], None] = lambda result, done: None,
) -> dict[str, Any]:
    """What results.json holds. `announce` hears of each result, and how many there are so far."""
    if at_once < 1 or (timeout is not None and not 0 < timeout < math.inf):
        raise BadInput("--jobs and --timeout take a number above 0.")
    if scheduler and at_once != 1:
        raise BadInput("on a cluster the workers decide how many jobs run at once: leave --jobs out.")
    before = None if baseline is None else Redactor()(files.read_results(baseline))  # It may hold paths.
    (files.prepare(out, baseline) / "jobs").mkdir(exist_ok=True)
    paths = [out / "jobs" / _file_name(job) for job in jobs]
    saved = [None if fresh else _read_saved(path) for path in paths]
    earlier = [result.get("identity") if result else None for result in saved]
    results: dict[int, Result] = {}

    def publish() -> dict[str, Any]:
        done = [results[index] for index in sorted(results)]
        summary = files.summary_of(
            done, len(jobs) - len(done), None if before is None else baselines.worse_than(before, done)
        )
        files.write_reports(out, summary)
        return summary

    publish()  # An earlier sweep's "passed" must not outlive a kill.
    running = (
        run_on_cluster(jobs, earlier, scheduler, timeout) if scheduler else run_locally(jobs, earlier, at_once, timeout)
    )
    with closing(running):
        for index, fresh_result in running:
            job, result = jobs[index], fresh_result or saved[index]
            assert result is not None
            result |= {"model": job.redactor(job.model), "command": job.command, "reused": fresh_result is None}
            for entry in result.get("recorded", ()):
                result["written"] = [job.redactor(str(records.add(job.model, entry, job.options.get("tolerances"))))]
            atomic.write_text(paths[index], to_json({"version": files.VERSION, "result": result}))
            results[index] = result
            publish()
            announce(result, len(results))
    if before is not None and (new := baselines.without_baseline(before, list(results.values()))):
        warn(f"the baseline has no result to compare with for {listing(new)}")
    return publish()


def _file_name(job: Job) -> str:
    """The digest tells apart two jobs whose published commands are the same."""
    name = records.file_name(job.redactor(job.model)).removesuffix(".toml")[:60]
    return f"{name}-{hash_chunks([ascii(shlex.join(job.words)).encode()])[:12]}.json"


def _read_saved(path: Path) -> Result | None:
    """What can't be read is run again."""
    try:
        saved = json.loads(path.read_bytes())
        return files.migrated(saved["result"]) if saved["version"] <= files.VERSION else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
