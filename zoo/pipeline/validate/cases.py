"""Turns the options into a case: the task, its batch, and the plan of what to observe."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

import numpy
import torch
from torch.utils._pytree import tree_map_only

from zoo.errors import BadInput
from zoo.models import sources
from zoo.models.batch import Batch
from zoo.models.losses import loss_of
from zoo.models.stored import stands_for_float32
from zoo.options import ABOUT_TRAINING, FLOORS, ONNX_EXECUTOR, BatchOptions, ValidateOptions
from zoo.pipeline.validate.subjects import ready_for
from zoo.tasks.base import Task
from zoo.tasks.datasets import calibration_and_test, make_batch, with_spare_photographs
from zoo.tasks.generate import WINDOW
from zoo.tasks.given import with_its_labels
from zoo.tasks.table import task_of
from zoo.validate.checks.expected import FIRST_OUTPUT
from zoo.validate.core.findings import Gap
from zoo.validate.core.report import Report
from zoo.validate.core.runtime import Setup, Tensors
from zoo.validate.core.stored import decoded
from zoo.validate.core.subject import Subject
from zoo.validate.measure.case import Case, Plan, rounding_of
from zoo.validate.policy import limits


def case_of(reference: Subject, candidate: Subject, asked: ValidateOptions, held: ExitStack) -> Case:
    if (longest := candidate.runtime.longest_text) and longest <= WINDOW and asked.inputs is None:
        asked = replace(asked, input_shape=asked.input_shape or (longest,))
    asked = replace(asked, task=asked.task or candidate.task)
    task, samples = task_for(reference, asked), None
    if reference.model.record.library == "onnx":
        asked.refuse(("save_run", "exact"), "the model is an ONNX graph")
    if not (rounding := rounding_of(candidate, reference.standard)):
        asked.refuse(FLOORS, "it is for a quantized or half-precision candidate")
    elif asked.inputs is None and not (asked.batch_size or asked.expect):
        samples = calibration_and_test(task, asked.batch_options, calibrates=False)[1]
        if rounding.startswith("int") and not candidate.declares_compensation:  # That takes calibration.
            samples = with_spare_photographs(task, samples)
    batch = batch_for(task, asked, asked.executor != ONNX_EXECUTOR and not candidate.runtime.why_not("training"))
    if samples and batch.kind == "noise" and not task.generates:
        batch = _labelled(samples.pieces[0], asked)
    candidate = ready_for(batch, candidate, task, asked, held)
    runtime = candidate.runtime
    if not (asked.data or asked.inputs is not None or asked.expect or runtime.judges_its_nodes or runtime.takes(batch)):
        with suppress(BadInput):  # A graph's inputs may be fixed to the model's own shape.
            if runtime.takes(plain := batch_for(Task(task.model, asked.input_shape), asked)):
                batch, samples = plain, None
    if why := runtime.why_not("training"):
        asked.refuse(ABOUT_TRAINING, why)
    if runtime.arithmetic == "int8":
        asked.refuse(
            ("exact", "expect", "save_run"), "the candidate is int8, and rounds its activations in its own way"
        )
    candidate = candidate.with_findings(*_unused(batch, candidate, asked))
    return Case(task, reference.standard, candidate, batch, plan_of(asked, batch), asked.seed, samples)


def task_for(reference: Subject, options: BatchOptions) -> Task:
    task = task_of(reference.model, options.batch_options)
    task.running = lambda batch: reference.standard.original.run(Setup(batch, reference.standard.weights))
    if stands_for_float32(reference.model.module):
        task.generating = partial(reference.standard.original.generate, Setup(Batch({}, 0), reference.standard.weights))
    return task


def plan_of(asked: ValidateOptions, batch: Batch) -> Plan:
    training = asked.steps, asked.optimizer, asked.freeze_norm, loss_of(asked.loss)
    exact, expected = (
        asked.algorithms if asked.exact else None,
        _expected(asked.expect, batch) if asked.expect else None,
    )
    probes = tuple(name.replace("-", " ") for name in asked.probe if name != "none") if asked.probe else None
    return Plan(tuple(asked.checks), *training, tuple(asked.output), exact, expected, bool(asked.save_run), probes)


def batch_for(task: Task, asked: ValidateOptions, may_train: bool = True) -> Batch:
    options = asked.batch_options
    if asked.expect and asked.inputs is None:
        options = replace(options, inputs=asked.expect)
    read_later = FIRST_OUTPUT if asked.expect and options.inputs is not None else ()
    batch = make_batch(task, options, read_later)
    if may_train:
        batch = task.with_targets(with_its_labels(batch, task.module, asked.loss is not None))
    return _labelled(batch, asked)


def unused_floors(report: Report) -> list[str]:
    """The options of the figures that this model does not have."""
    measured = [row.name for row in report.checks if row.name in limits.FLOORS and row.compared]
    return sorted(set(FLOORS) - {limits.FLOORS[name].option for name in measured}) if measured else []


def _expected(source: str, batch: Batch) -> Tensors:
    inputs = {*map(str.lower, batch.inputs), "input", "tensor", "labels"}
    with sources.open_file_source(source) as file:
        return {name: decoded(name, file[name]).values for name in file if name.lower() not in inputs}


def _unused(batch: Batch, candidate: Subject, asked: ValidateOptions) -> Iterator[Gap]:
    """What the user handed over, and no run takes."""
    yield Gap.of("inputs", batch.unread, "the model does not take them")
    if asked.labels is not None and ("training" not in asked.checks or candidate.runtime.why_not("training")):
        yield Gap.whole("labels", "only a training step uses them")
    if asked.tolerances and (candidate.is_port or asked.steps > 1):
        yield Gap.whole("--tolerances", "a record does not apply to other code, or to several steps")


def _labelled(batch: Batch, asked: ValidateOptions) -> Batch:
    if asked.labels is None:
        return batch
    as_given = asked.inputs is not None and not isinstance(asked.inputs, str)
    labels = tree_map_only(numpy.ndarray, torch.tensor, asked.labels) if as_given else torch.as_tensor(asked.labels)
    cut = replace(batch, inputs={}, labels=labels).mapped(lambda held: held[: asked.batch_size] if held.ndim else held)
    return replace(batch, labels=cut.labels)
