"""What runs inside a job's process."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from zoo.checkpoints.digest import hash_chunks, hash_files, weights_digest
from zoo.checkpoints.huggingface.model_files import CONFIG
from zoo.checkpoints.io import atomic
from zoo.download import urls
from zoo.models import registry, sources
from zoo.models.companions import companions_in
from zoo.models.onnx.finding import graph_of
from zoo.models.records import HubFile, ModelRecord
from zoo.options import ModelOptions
from zoo.options.shared import Building
from zoo.pipeline.jobs import Job, Result
from zoo.pipeline.sweep.files import PATH_OPTIONS, files_of
from zoo.pipeline.sweep.reads import ZOO_FOLDERS, Reads, state_of
from zoo.validate.policy import records

# They start the names of variables that choose a library's kernels.
_ARITHMETIC = ("ATEN_", "CUBLAS", "CUDNN_", "DNNL_", "MKL_", "NVIDIA_TF32", "ONEDNN_", "ORT_", "TORCH_")
_OF_WEIGHTS = ("checkpoint", "random_weights", "model_args")


def work(request: Mapping[str, Any]) -> Result | None:
    """None where all that the result depends on is as it was for the earlier one."""
    job, started = Job(request["model"], request["options"]), time.monotonic()
    given = _given_files(job)
    reads = Reads((path for paths in given.values() for path in paths), job.redactor.arguments)
    known = identify(job, given)
    # The list holds this machine's paths, so it stays out of the sweep's folder, which people publish.
    listed = urls.cache_folder() / "sweeps" / f"{known}.json"
    with suppress(OSError, ValueError):
        if _identity(known, {name: state_of(name) for name in json.loads(listed.read_bytes())}) == request["earlier"]:
            return None
    if _identity(known, {}) == request["earlier"]:
        return None
    # A worker may have no disk in common with the sweep, so a new record travels back inside the result.
    with tempfile.TemporaryDirectory(prefix="zoo-") as folder:
        report = Job(
            job.model, {**job.options, "tolerances": folder} if job.options.get("record") else job.options
        ).validate()
        recorded = [entry for path in report.written for entry in records.read(Path(path))]
    report.written.clear()
    states, has_own_code = dict(reads.states), any(name.endswith(".py") for name in reads.states)
    is_known = reads.is_complete and not (has_own_code and report.executor == "data-parallel")
    if is_known and states:
        with suppress(OSError):  # Without the list, the job is run again.
            listed.parent.mkdir(parents=True, exist_ok=True)
            atomic.write_text(listed, json.dumps(list(states)))
    identity = _identity(known, states) if is_known else None
    return job.result(report, time.monotonic() - started) | {"identity": identity, "recorded": recorded}


def _identity(known: str, states: Mapping[str, str | None]) -> str:
    return hash_chunks([ascii((known, sorted(states.items()))).encode()])


def _given_files(job: Job) -> dict[str, list[Path]]:
    return {
        name: files_of(name, str(sources.local_path(value)) if sources.is_url(value) else value)
        for name in PATH_OPTIONS
        if (value := job.options.get(name)) and not (name == "candidate" and sources.is_model(value))
    }


def identify(job: Job, given: Mapping[str, list[Path]] | None = None) -> str:
    """A digest of what is known before the job runs: the weights, options, zoo's code and versions."""
    options = {name: value for name, value in job.options.items() if name != "tolerances"}
    for name, paths in (_given_files(job) if given is None else given).items():
        options[name] = [(path.parent.name if name == "data" else "", path.name, hash_files([path])) for path in paths]
    if isinstance(candidate := options.get("candidate"), str):
        options["candidate"] = _built(candidate, {**job.options, "checkpoint": None})
    record = registry.resolve(job.model)
    # A registry model's weights are pinned in zoo's own code. Any other model has to be built to be known.
    model = record.name if record.registered else _built(job.model, job.options)
    names, folder = registry.record_names(record), job.options.get("tolerances")
    tolerances = [] if options.get("record") else [path for name in names for path in records.paths(name, folder)]
    if not options.get("record"):  # A result's notes tell of this.
        options["missing"] = records.missing_from(folder, [names])
    installed = sorted(f"{package.name}=={package.version}" for package in metadata.distributions())
    own = [path for folder in ZOO_FOLDERS for kind in ("*.py", "samples/*") for path in sorted(folder.rglob(kind))]
    variables = sorted(pair for pair in os.environ.items() if pair[0].startswith(_ARITHMETIC))
    facts = (model, sorted(options.items()), hash_files(tolerances), hash_files(own), installed, sys.version, variables)
    return hash_chunks([ascii((facts, options["device"] != "cpu" and _gpus())).encode()])


def _built(name: str, options: Mapping[str, Any]) -> tuple[str, str, str]:
    if graph := graph_of(name, Building(**{key: options[key] for key in _OF_WEIGHTS if options.get(key)})):
        return hash_files(files_of("model", str(graph))), graph.name, ""
    from zoo.models.build import build
    from zoo.models.torch_state import from_torch
    from zoo.validate.backends.module.state import starting_weights

    keys = (
        "model_args",
        "random_weights",
        "seed",
        *(("checkpoint", "key", "map_file") if options.get("checkpoint") else ()),
    )
    model = build(name, ModelOptions(**{key: options[key] for key in keys if key in options}))
    weights = weights_digest({key: from_torch(tensor) for key, tensor in starting_weights(model.module).items()})
    layers = f"{name.rpartition(':')[2]} {model.module} {getattr(model.module, 'config', '')}".split(" at 0x")[0]
    return weights, layers, _companions(model.record)


def _companions(record: ModelRecord) -> str:
    """What stands for a model's tokenizer, processor and configs: their digest, or the commit of their repo."""
    if record.library != "hf" or not isinstance(record.weights, HubFile):
        return ""
    if (folder := Path(record.architecture)).is_dir():
        return ascii([(name, hash_files([path])) for name, path in companions_in(folder).files.items()])
    from zoo.download import hub

    return hub.fetch(replace(record.weights, filename=CONFIG, sha256=None)).parent.name


def _gpus() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    return sorted(set(subprocess.run(query, capture_output=True, text=True, check=False).stdout.splitlines()))
