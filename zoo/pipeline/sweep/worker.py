"""What runs inside a job's process."""

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import zoo
from zoo import checkpoints, converters, validate
from zoo.checkpoints.digest import hash_chunks, weights_digest
from zoo.models import registry, sources
from zoo.options import ModelOptions
from zoo.pipeline.jobs import Job, Result
from zoo.pipeline.sweep.files import PATH_OPTIONS, files_of
from zoo.validate.policy import records


def work(request: Mapping[str, Any]) -> Result | None:
    """None where all that the result depends on is as it was for the earlier one."""
    job, started = Job(request["model"], request["options"]), time.monotonic()
    identity = identify(job)
    if identity == request["earlier"]:
        return None
    # A worker may have no disk in common with the sweep, so a new record travels back inside the result.
    with tempfile.TemporaryDirectory(prefix="zoo-") as folder:
        report = Job(
            job.model, {**job.options, "tolerances": folder} if job.options.get("record") else job.options
        ).validate()
        recorded = [entry for path in report.written for entry in records.read(Path(path))]
    report.written.clear()
    return job.result(report, time.monotonic() - started) | {"identity": identity, "recorded": recorded}


def identify(job: Job) -> str:
    """A digest of the weights, options, code and versions."""
    options = {name: value for name, value in job.options.items() if name != "tolerances"}
    for name in PATH_OPTIONS:
        if (value := options.get(name)) and name == "candidate" and sources.is_model(value):
            options[name] = _built(value, {**job.options, "checkpoint": None})
        elif value:
            paths = [sources.local_path(value)] if sources.is_url(value) else files_of(name, value)
            options[name] = [(path.parent.name if name == "data" else "", path.name, _hash([path])) for path in paths]
    record = registry.resolve(job.model)
    # A registry model's weights are pinned in zoo's own code. Any other model has to be built to be known.
    model = record.name if record.registered else _built(job.model, job.options)
    names, folder = registry.record_names(record), job.options.get("tolerances")
    tolerances = [] if options.get("record") else [path for name in names for path in records.paths(name, folder)]
    if not options.get("record"):  # A result's notes tell of this.
        options["missing"] = records.missing_from(folder, [names])
    installed = sorted(f"{package.name}=={package.version}" for package in metadata.distributions())
    packages = (zoo, checkpoints, converters, validate)
    code = [path for package in packages for path in sorted(Path(package.__path__[0]).rglob("*.py"))]
    facts = (model, sorted(options.items()), _hash(tolerances), _hash(code), installed, sys.version)
    return hash_chunks([ascii((facts, options["device"] != "cpu" and _gpus())).encode()])


def _built(name: str, options: Mapping[str, Any]) -> tuple[str, str, str]:
    from zoo.models.build import build
    from zoo.models.torch_state import from_torch
    from zoo.validate.runtimes.borrowing import starting_weights

    keys = (
        "model_args",
        "random_weights",
        "seed",
        *(("checkpoint", "key", "map_file") if options.get("checkpoint") else ()),
    )
    module = build(name, ModelOptions(**{key: options[key] for key in keys if key in options})).module
    weights = weights_digest({key: from_torch(tensor) for key, tensor in starting_weights(module).items()})
    installed = (sys.prefix, sys.base_prefix, str(Path(zoo.__file__).parent))
    files = {str(vars(loaded).get("__file__")) for loaded in list(sys.modules.values()) if hasattr(loaded, "__dict__")}
    own = [Path(file) for file in files if file.endswith(".py") and not file.startswith(installed)]
    code = sorted(_hash([path]) for path in own if path.is_file() and "site-packages" not in path.parts)
    return weights, f"{name.rpartition(':')[2]} {module} {getattr(module, 'config', '')}".split(" at 0x")[0], str(code)


def _hash(paths: Iterable[Path]) -> str:
    def chunks() -> Iterable[bytes]:
        for path in paths:
            with open(path, "rb") as file:
                yield from iter(lambda: file.read(1 << 20), b"")

    return hash_chunks(chunks())


def _gpus() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    return sorted(set(subprocess.run(query, capture_output=True, text=True, check=False).stdout.splitlines()))
