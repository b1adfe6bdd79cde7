"""Turns names, patterns and lists of settings into jobs."""

import os
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import product
from typing import Any

from zoo.checkpoints.checkpoint import listing
from zoo.errors import BadInput, warn
from zoo.flags import parse_devices, some_of
from zoo.models import registry
from zoo.models.onnx.finding import graph_of
from zoo.options import ABOUT_TRAINING, EXECUTORS, ONNX_EXECUTOR, PRECISIONS, STORED, ValidateOptions
from zoo.pipeline.jobs import Job
from zoo.validate.policy import records


def plan(names: Sequence[str], everything: bool, options: Mapping[str, Any]) -> list[Job]:
    """In `options`, the device, executor and precision are lists with commas."""
    models = _models(["*", *names] if everything else names)
    if not models:
        raise BadInput("name the models to sweep, or give --all.")
    settings = runnable_settings(options)
    weightless = [name for name, named in models.items() if not named and registry.REGISTRY[name].weights is None]
    if options.get("checkpoint") or options.get("random_weights"):
        weightless = []
    if weightless:
        warn(f"{listing(weightless)} have no public weights, so they run with --random-weights")
    jobs = [
        Job(
            name,
            _applicable({**options, **setting}, len(settings) > 1)
            | ({"random_weights": True} if name in weightless else {}),
        )
        for name in models
        for setting in settings
    ]
    jobs[0].check_options()
    if not options.get("record"):
        record_names = (registry.record_names(registry.resolve(name)) for name in models)
        records.warn_of_missing(record_names, options.get("tolerances"), bool(options.get("strict")))
    return jobs


def runnable_settings(options: Mapping[str, Any]) -> list[dict[str, str]]:
    """Every combination that can exist. Where none can, they all stay, so that each says why."""
    lists = {
        "device": parse_devices(options["device"]),
        "executor": some_of("--executor", options["executor"], EXECUTORS),
        "precision": some_of("--precision", options["precision"], (*PRECISIONS, STORED)),
    }
    settings = [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]
    impossible = [
        setting
        for setting in settings
        if (setting["device"], setting["precision"]) == ("cpu", "tf32")
        or (setting["executor"] == "onnxruntime" and setting["precision"] in ("bf16", "fp16"))
        or (setting["executor"] != "eager" and setting["precision"] == STORED)
    ]
    if not impossible or impossible == settings:
        return settings
    warn(f"left out what does not exist: {listing([' '.join(setting.values()) for setting in impossible])}")
    return [setting for setting in settings if setting not in impossible]


def _applicable(options: dict[str, Any], among_others: bool) -> dict[str, Any]:
    """ONNX Runtime does not train, and would refuse what is meant for the other executors."""
    defaults = vars(ValidateOptions())
    dropped = [name for name in ABOUT_TRAINING if options.get(name, defaults[name]) != defaults[name]]
    if not (among_others and dropped and options["executor"] == ONNX_EXECUTOR):
        return options
    warn(f"{ONNX_EXECUTOR} does not train, so its jobs run without {listing([f'--{name}' for name in dropped])}")
    return {name: value for name, value in options.items() if name not in dropped}


def _models(names: Sequence[str]) -> dict[str, bool]:
    """Each model, and whether it was named and not only matched."""
    found: dict[str, bool] = {}
    for name in names:
        if graph := ":" not in name and graph_of(name):  # A folder stands for its graph.
            found[str(graph) if os.path.isdir(name) else name] = True
        elif ":" in name or not set(name) & set("*?["):
            found[registry.resolve(name).name] = True
        elif matches := [known for known in registry.REGISTRY if fnmatchcase(known, name.lower())]:
            found |= {known: found.get(known, False) for known in matches}
        else:
            raise BadInput(f"no model matches {name!r}. `zoo list` shows the names.")
    return found
