"""Runs jobs on a Dask cluster. The workers share no disk with the sweep, so each job's files travel with it."""

import logging
import os
import tempfile
import time
import warnings
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path

from zoo.checkpoints.reading import locate
from zoo.errors import BadInput, Unavailable, brief, install_hint, warn
from zoo.models import registry
from zoo.models.onnx.finding import folder_of
from zoo.pipeline.jobs import Job, Result
from zoo.pipeline.sweep import files
from zoo.pipeline.sweep.local import Earlier, run_isolated
from zoo.validate.policy import records

PATIENCE_SECONDS = 60.0  # for a cluster with no workers
QUIET_SECONDS = 5.0  # before a wait is explained
_CONNECT_SECONDS = 10


def run_on_cluster(
    jobs: list[Job], earlier: Earlier, address: str, timeout: float | None
) -> Generator[tuple[int, Result | None], None, None]:
    """The scheduler gives a dead worker's job to another."""
    try:
        import distributed
    except ImportError:
        raise Unavailable(f"--scheduler needs Dask: {install_hint('cluster')}") from None
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS)
    except ValueError as error:
        raise BadInput(f"--scheduler takes an address such as tcp://127.0.0.1:8786: {brief(error)}") from error
    except OSError as error:
        raise Unavailable(f"no Dask scheduler answers at {address}. Start one with `dask scheduler`.") from error
    with client, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        pending = {
            client.submit(run_packed, *pack(job), earlier[index], timeout, pure=False): index
            for index, job in enumerate(jobs)
        }
        workers_seen = work_seen = time.monotonic()
        has_explained = False
        while pending:
            with suppress(TimeoutError):
                distributed.wait(list(pending), timeout=1, return_when="FIRST_COMPLETED")
            for future in [future for future in pending if future.done()]:
                if future.cancelled():
                    raise Unavailable(f"the scheduler at {address} has gone. The same command resumes the sweep.")
                index = pending.pop(future)
                try:
                    result = future.result()
                except Exception as error:
                    result = jobs[index].failure(
                        f"the cluster could not run it: {brief(error)}", Unavailable.exit_status
                    )
                yield index, result
                work_seen = time.monotonic()
            has_workers = is_working = False
            with suppress(Exception):  # A scheduler that does not answer has no workers to offer.
                has_workers = bool(client.nthreads())
                is_working = any(future.done() for future in pending) or bool(client.call_stack(list(pending)))
            workers_seen = time.monotonic() if has_workers else workers_seen
            work_seen = time.monotonic() if is_working else work_seen
            if pending and not has_explained and time.monotonic() - work_seen > QUIET_SECONDS:
                has_explained = True
                why = (
                    "no worker has begun a job. They may be busy with other work"
                    if has_workers
                    else "it has no workers"
                )
                warn(f"waiting for the cluster at {address}: {why}")
            if pending and time.monotonic() - workers_seen > PATIENCE_SECONDS:
                raise Unavailable(f"the scheduler at {address} has had no workers for {PATIENCE_SECONDS:g} seconds.")


def pack(job: Job) -> tuple[Job, dict[str, bytes]]:
    """The job with its paths inside a folder of its own, and that folder's files."""
    options, shipped = dict(job.options), {}

    def ship_code(model: str, place: str) -> str:
        if os.path.isfile(model):  # a graph
            home = folder_of(Path(model))
            paths = {Path(place, one.absolute().relative_to(home)): one for one in files.files_of("model", model)}
            shipped.update({str(name): path.read_bytes() for name, path in paths.items()})
            return str(next(iter(paths)))
        if (folder := files.factory_folder(model)) is None or not folder.is_dir():
            return model
        is_file = ".py:" in model.lower()
        inside = Path(place if is_file else "")
        shipped.update(
            {str(inside / path.relative_to(folder)): path.read_bytes() for path in files.python_files(folder)}
        )
        return str(inside / Path(model).name) if is_file else model

    for name in files.PATH_OPTIONS:
        if value := options.get(name):
            path, inside = Path(value).expanduser().absolute(), Path(f"zoo-{name}")
            if found := files.files_of(name, value):
                shipped |= {str(inside / file.absolute().relative_to(path.parent)): file.read_bytes() for file in found}
                options[name] = str(inside / (path if path.exists() else locate(path)).name)
            elif name == "candidate":
                options[name] = ship_code(value, "zoo-candidate")
    names = registry.record_names(registry.resolve(job.model))
    for path in (path for name in names for path in records.paths(name, options.get("tolerances"))):
        if path.parent != records.SHIPPED:
            shipped[f"{records.DEFAULT_FOLDER}/{path.name}"] = path.read_bytes()
    return Job(ship_code(job.model, "zoo-model"), options | {"tolerances": None}), shipped


def run_packed(job: Job, shipped: dict[str, bytes], earlier: str | None, timeout: float | None) -> Result | None:
    """On a worker. Dask can't stop a task that has begun: when the sweep has gone, it only marks it."""
    import distributed

    worker = distributed.get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    with tempfile.TemporaryDirectory(prefix="zoo-") as folder:
        for name, content in shipped.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        return run_isolated(job, earlier, timeout, cwd=Path(folder), is_abandoned=lambda: task.state == "cancelled")
