"""Turns the options into the two subjects."""

import os
import tempfile
import warnings
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from zoo.errors import BadInput
from zoo.flags import given
from zoo.models import registry
from zoo.models.batch import Batch
from zoo.models.onnx.finding import graph_of
from zoo.options import ABOUT_TRAINING, ONNX_EXECUTOR, ValidateOptions
from zoo.pipeline.validate import memory
from zoo.progress import progress
from zoo.tasks.base import Task
from zoo.validate.backends import table
from zoo.validate.backends.module.eager import EagerRuntime
from zoo.validate.core.runtime import Setup
from zoo.validate.core.subject import Request, Subject

_ONLY_IN_TORCH = ("executor", "precision", "exact", "save_run", "expect", "freeze_norm", *ABOUT_TRAINING)


def request_of(asked: ValidateOptions) -> Request:
    """The candidate's. --key and --map say how to read the checkpoint, or where there is none, the candidate."""
    flags = given(asked, *_ONLY_IN_TORCH) + ["--checks training"] * ("inference" not in asked.checks)
    flags += [f"--device {asked.device}"] * (asked.device not in ("auto", "cpu"))
    how = asked.device, asked.precision, asked.executor, asked.algorithms, asked.candidate_optimizer
    reading = (None, None) if asked.checkpoint else (asked.key, asked.map_file)
    building = replace(asked, key=None, map_file=None).model_options(None)
    return Request(*how, building, *reading, next(iter(flags), None), asked.provider, asked.allow)


def reference_of(model: str | nn.Module, asked: ValidateOptions) -> Subject:
    is_its_own_candidate = asked.candidate is None and not asked.run
    if table.is_file(asked.candidate) and not asked.checkpoint:
        asked = replace(asked, key=None, map_file=None)
    options = asked.model_options(asked.checkpoint)
    if isinstance(model, nn.Module):
        if options.checkpoint or options.model_args or options.random_weights:
            raise BadInput(
                "a module has its own weights: checkpoint=, model_args= and random_weights= need a model's name."
            )
    elif not (os.path.isfile(model) or graph_of(model, options)):
        with warnings.catch_warnings(action="ignore"):  # Building it says how the name is read.
            record = replace(registry.resolve(os.fspath(model)), without_head=options.without_head)
        memory.before_building(record, asked)
    return table.open_reference(
        model, replace(request_of(asked) if is_its_own_candidate else Request(), building=options)
    )


@progress("reading the candidate")
def candidate_of(reference: Subject, asked: ValidateOptions) -> Subject:
    return reference if asked.candidate is None else table.open_candidate(asked.candidate, request_of(asked), reference)


def ready_for(batch: Batch, subject: Subject, task: Task, asked: ValidateOptions, held: ExitStack) -> Subject:
    """Under the executor onnxruntime a module becomes a temporary ONNX file."""
    runtime = subject.runtime
    if asked.executor != ONNX_EXECUTOR or not isinstance(runtime, EagerRuntime):
        if runtime.executor != ONNX_EXECUTOR:
            asked.refuse(("provider",), "it is for an ONNX graph, or for --executor onnxruntime")
        return subject
    from zoo.converters.onnx import files
    from zoo.converters.onnx.export import export
    from zoo.validate.backends.onnx.providers import Provider
    from zoo.validate.backends.onnx.session import OnnxRuntime

    provider = Provider.of(request_of(asked))  # before the export, which takes a while
    path = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="zoo-")), "export.onnx")
    with EagerRuntime(runtime.module, pairing=runtime.pairing, dtype=torch.float32).prepared(
        Setup(batch, subject.weights)
    ):
        files.write(export(runtime.module, batch, axes=task.axes(batch), may_be_fixed=True).graph, path)
    return replace(subject, runtime=OnnxRuntime(path, provider))
