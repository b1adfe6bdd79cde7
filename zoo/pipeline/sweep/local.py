"""Runs jobs on this machine, several at once, and one to a GPU."""

import os
import shutil
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path

from zoo.errors import ZooError
from zoo.pipeline import processes
from zoo.pipeline.jobs import HUGE_PAGES, Job, Result

Earlier = list[str | None]  # for each job, the identity of a result that could be reused


def run_isolated(
    job: Job,
    earlier: str | None,
    timeout: float | None,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    is_abandoned: Callable[[], bool] = lambda: False,
) -> Result | None:
    request, started = {"model": job.model, "options": dict(job.options), "earlier": earlier}, time.monotonic()
    try:
        result, warnings = processes.call(
            "zoo.pipeline.sweep.worker:work", request, timeout, HUGE_PAGES | dict(env or {}), cwd, is_abandoned
        )
    except ZooError as error:
        return job.failure(str(error), error.exit_status, time.monotonic() - started)
    said = job.redactor({"notes": warnings})["notes"]
    return result and result | {"notes": list(dict.fromkeys(said + result["notes"]))}


def run_locally(
    jobs: list[Job], earlier: Earlier, at_once: int, timeout: float | None
) -> Generator[tuple[int, Result | None], None, None]:
    gpus = GpuPool(visible_gpus() if at_once > 1 and any(job.options["device"] != "cpu" for job in jobs) else [])
    threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // at_once))} if at_once > 1 else {}
    threads = {} if "OMP_NUM_THREADS" in os.environ else threads
    stopping = threading.Event()

    def run(index: int) -> tuple[int, Result | None]:
        with gpus.taken_for(jobs[index]) as env:
            if stopping.is_set():
                return index, None
            return index, run_isolated(jobs[index], earlier[index], timeout, threads | env, None, stopping.is_set)

    with ThreadPoolExecutor(at_once) as pool:
        try:
            yield from (done.result() for done in as_completed([pool.submit(run, index) for index in range(len(jobs))]))
        finally:
            stopping.set()


class GpuPool:
    def __init__(self, gpus: list[str]) -> None:
        self.gpus, self.free, self.changed = gpus, list(gpus), threading.Condition()

    @contextmanager
    def taken_for(self, job: Job) -> Iterator[dict[str, str]]:
        """Waits for the job's GPUs, and yields the environment that leads it to them."""
        device = job.options["device"]
        fixed = self.gpus[int(device.partition(":")[2]) :][:1] if ":" in device else None
        if job.options["executor"] == "data-parallel":
            fixed = self.gpus
        if device == "cpu" or not self.gpus:
            fixed = []
        with self.changed:
            self.changed.wait_for(lambda: self.free if fixed is None else set(fixed) <= set(self.free))
            taken = self.free[:1] if fixed is None else fixed
            self.free = [gpu for gpu in self.free if gpu not in taken]
        try:
            yield {"CUDA_VISIBLE_DEVICES": taken[0]} if fixed is None else {}
        finally:
            with self.changed:
                self.free += taken
                self.changed.notify_all()


def visible_gpus() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    from zoo.validate.devices.accelerators import gpu_count

    listed = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    return [listed[index] if listed else str(index) for index in range(gpu_count())]
