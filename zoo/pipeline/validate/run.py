"""`validate_model`: builds the model, the candidate and the batch, and has them judged."""

import os
import warnings
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import numpy
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from zoo.errors import BadInput, minding_the_machine
from zoo.flags import takes
from zoo.models import registry, sources
from zoo.models.batch import Batch
from zoo.models.build import Model, build
from zoo.models.matching import Mismatch
from zoo.models.stored import stands_for_float32
from zoo.options import ABOUT_TRAINING, ModelOptions, ValidateOptions
from zoo.pipeline.validate import elsewhere, memory, resolving, tolerances
from zoo.pipeline.validate.heading import heading_of
from zoo.tasks.base import Task
from zoo.tasks.datasets import calibration_and_test, make_batch
from zoo.tasks.generate import WINDOW
from zoo.tasks.table import task_of
from zoo.validate import devices
from zoo.validate.case import Case, rounding_of
from zoo.validate.checks.expected import FIRST_OUTPUT
from zoo.validate.optimizers import OptimizerSpec
from zoo.validate.policy import records
from zoo.validate.procedure import conduct
from zoo.validate.reports.report import Check, Report
from zoo.validate.reports.text import describe_failure
from zoo.validate.runtimes import saved as saved_runs
from zoo.validate.runtimes.base import Setup
from zoo.validate.runtimes.borrowing import starting_weights
from zoo.validate.runtimes.eager import EagerRuntime
from zoo.validate.subject import Subject


@takes(ValidateOptions)
def validate_model(model: str | nn.Module, asked: ValidateOptions) -> Report:
    """Judge `candidate`, or else the model itself, against the model in float64.

    `inputs` is a tensor, a tuple of arguments, a dict of keyword arguments, or a file. `loss` is called as
    `loss(output, labels)`. `candidate_optimizer` makes the candidate's optimizer from its module. The other options
    are those of `zoo validate`, such as device="cpu", checks="inference" or executor="compile".
    The caller's modules, random state and torch flags are left as they were.
    """
    return _validate(model, asked)


@takes(ValidateOptions)
def assert_same_model(model: str | nn.Module, asked: ValidateOptions) -> Report:
    """As `validate_model`, and an AssertionError that shows the table and the culprit unless it passes."""
    __tracebackhide__ = True
    if not (report := _validate(model, asked)).passed:
        raise AssertionError(describe_failure(report))
    return report


def _validate(model: str | nn.Module, asked: ValidateOptions) -> Report:
    OptimizerSpec.parse(asked.optimizer)
    if asked.run:
        return _on_its_device(model, asked)
    report, why = devices.first_that_works(
        asked.device, lambda name: _on_its_device(model, replace(asked, device=name))
    )
    if asked.device == "auto" and report.device == "cpu" and report.environment:
        report.why_on_the_cpu = why or "this kind of candidate runs only there"
    return report


def _on_its_device(model: str | nn.Module, asked: ValidateOptions) -> Report:
    if not asked.run:
        devices.check_precision(devices.resolve(asked.device), asked.precision)
    with minding_the_machine(), torch.inference_mode(False), ExitStack() as held:
        elsewhere.check_destination(asked)
        if asked.run:
            saved = saved_runs.load(asked.run)
            reference = _reference(model, replace(asked, seed=asked.seed or saved.settings.seed))
            case = elsewhere.case_of(saved, reference, asked)
            return _judged(reference, case, saved.settings.environment)
        reference = _reference(model, asked)
        try:
            candidate = resolving.resolve(reference, asked)
        except Mismatch as error:
            if not resolving.is_file(asked.candidate):
                raise
            failure = Check.failure("weights", "names and shapes", str(error))
            return Report(reference.record.name, reference.weights, sources.label(asked.candidate), checks=[failure])
        case = _case(reference, candidate, asked, held)
        memory.before_running(case)
        if asked.record:
            return tolerances.record(reference, case, lambda seed: _batch(case.task, replace(asked, seed=seed)))
        return _judged(reference, case)


def _judged(reference: Model, case: Case, environment: dict[str, object] | None = None) -> Report:
    with closing(replace(case, record=tolerances.find(reference, case))) as case:
        return elsewhere.saved_if_asked(case, conduct(case, heading_of(reference, case, environment)))


def _reference(model: str | nn.Module, asked: ValidateOptions) -> Model:
    """--key and --map say how to read the checkpoint, or where there is none, the candidate."""
    if resolving.is_file(asked.candidate) and not asked.checkpoint:
        asked = replace(asked, key=None, map_file=None)
    options: ModelOptions = asked.model_options(asked.checkpoint)
    if not isinstance(model, nn.Module):
        with warnings.catch_warnings(action="ignore"):  # `build` says how it reads the name.
            record = replace(registry.resolve(os.fspath(model)), without_head=options.without_head)
        memory.before_building(record, asked)
        return build(os.fspath(model), options, as_stored=True)
    if options.checkpoint or options.model_args or options.random_weights:
        raise BadInput(
            "a module has its own weights: checkpoint=, model_args= and random_weights= need a model's name."
        )
    return Model.of_module(model)


def _case(reference: Model, candidate: Subject, asked: ValidateOptions, held: ExitStack) -> Case:
    if (longest := candidate.runtime.longest_text) and longest <= WINDOW and asked.inputs is None:
        asked = replace(asked, input_shape=asked.input_shape or (longest,))
    task, samples = task_of(reference, asked.batch_options), None
    if stands_for_float32(reference.module):
        setup = Setup(Batch({}, 0), starting_weights(reference.module))
        task.generating = partial(EagerRuntime(reference.module).generate, setup)
    if rounding_of(candidate, reference.module) and asked.inputs is None and not (asked.batch_size or asked.expect):
        samples = calibration_and_test(task, asked.batch_options, calibrates=False)[1]
    batch = _batch(task, asked)
    if samples and batch.kind == "noise" and not task.generates:
        batch = _labelled(samples.pieces[0], asked)
    candidate = resolving.ready_for(batch, candidate, task, asked, held)
    runtime = candidate.runtime
    if why := runtime.why_not("training"):
        asked.refuse(ABOUT_TRAINING, why)
    if runtime.arithmetic == "int8":
        asked.refuse(
            ("exact", "expect", "save_run"), "the candidate is int8, and rounds its activations in its own way"
        )
    case = Case(task, starting_weights(reference.module), candidate, batch, asked, asked.seed, samples=samples)
    return _on_a_plain_batch(case) or case


def _on_a_plain_batch(case: Case) -> Case | None:
    """A record or a graph may have been made for the batch that a model of no known task gets."""
    asked, model, runtime = case.options, case.task.model, case.candidate.runtime
    if asked.data or asked.inputs is not None or asked.expect or asked.record or not case.task.has_own_batches:
        return None
    try:
        plain = replace(case, batch=_batch(Task(model, asked.input_shape), asked), samples=None)
    except BadInput:
        return None
    if not runtime.takes(case.batch):
        return plain if runtime.takes(plain.batch) else None
    if case.rounding or not list(records.paths(model.record.name, asked.tolerances)):
        return None
    return plain if tolerances.find(model, plain).limits and not tolerances.find(model, case).limits else None


def _batch(task: Task, asked: ValidateOptions) -> Batch:
    options = asked.batch_options
    if asked.expect and asked.inputs is None:
        options = replace(options, inputs=asked.expect)
    read_later = FIRST_OUTPUT if asked.expect and options.inputs is not None else ()
    return _labelled(make_batch(task, options, read_later), asked)


def _labelled(batch: Batch, asked: ValidateOptions) -> Batch:
    if asked.labels is None:
        return batch
    as_given = asked.inputs is not None and not isinstance(asked.inputs, str)
    labels = tree_map_only(numpy.ndarray, torch.tensor, asked.labels) if as_given else torch.as_tensor(asked.labels)
    cut = replace(batch, inputs={}, labels=labels).mapped(lambda held: held[: asked.batch_size] if held.ndim else held)
    return replace(batch, labels=cut.labels)
