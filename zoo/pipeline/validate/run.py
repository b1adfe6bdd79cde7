"""`validate_model`: opens the two subjects, makes the batch, and has them judged."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import torch
from torch import nn

from zoo.errors import minding_the_machine
from zoo.flags import takes
from zoo.models import paging, sources
from zoo.models.adapters import config_of
from zoo.models.matching import Mismatch
from zoo.options import FLOORS, ValidateOptions
from zoo.pipeline.validate import adapters, bases, cases, memory, reproducing, saving, subjects, tolerances
from zoo.pipeline.validate.heading import heading_of
from zoo.validate.backends import table
from zoo.validate.backends.saved import file as saved_runs
from zoo.validate.core.findings import Fault
from zoo.validate.core.optimizers import OptimizerSpec
from zoo.validate.core.report import Report
from zoo.validate.core.runtime import RunFailed
from zoo.validate.core.subject import Subject
from zoo.validate.devices import accelerators
from zoo.validate.engine.run import validate
from zoo.validate.measure.case import Case
from zoo.validate.policy.judge import Policy
from zoo.validate.reports.text import describe_failure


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
    policy = Policy(floors=asked.floors, allowed=asked.allow, strict=asked.strict)
    with minding_the_machine(), _sparing_the_model(), torch.inference_mode(False), ExitStack() as held:
        saving.check_destination(asked)
        if not (adapter := config_of(model)):
            return _of_a_model(model, asked, policy)
        report = _of_a_model(*adapters.merged(adapter, asked, held), policy)
        return replace(
            report, model=sources.label(adapter.parent), weights="the adapter's, merged with its base's in float32"
        )


def _of_a_model(model: str | nn.Module, asked: ValidateOptions, policy: Policy) -> Report:
    if asked.server is not None:
        from zoo.pipeline.validate.served import validate_server

        return validate_server(model, asked, policy)
    if asked.candidate is None:
        asked.refuse(("base",), "it is for a --candidate or a --server, or for a MODEL that is an adapter")
    if asked.run:
        return _of_a_saved_run(model, asked, policy)
    report, why = accelerators.first_that_works(
        asked.device, lambda on: _here(model, replace(asked, device=on), policy)
    )
    if asked.device == "auto" and report.device == "cpu" and report.environment:
        report.why_on_the_cpu = why or "this kind of candidate runs only there"
    return report


@contextmanager
def _sparing_the_model() -> Iterator[None]:
    try:
        yield
    except RunFailed as failure:
        failure.unless_it_is_zoos()
        raise


def _here(model: str | nn.Module, asked: ValidateOptions, policy: Policy) -> Report:
    accelerators.check_precision(accelerators.resolve(asked.device), asked.precision)
    reference = subjects.reference_of(model, asked)
    with paging.for_a_model_of(memory.weights_in(reference) if asked.candidate is not None else 0):
        return _against(reference, asked, policy)


def _against(reference: Subject, asked: ValidateOptions, policy: Policy) -> Report:
    try:
        candidate = subjects.candidate_of(reference, asked)
    except Mismatch as error:
        rows = policy.judge(Fault("weights", "names and shapes", str(error))).rows
        return Report(
            reference.model.record.name, reference.model.weights, sources.label(asked.candidate), checks=[*rows]
        )
    with ExitStack() as held:
        held.callback(candidate.close)
        case = cases.case_of(reference, candidate, asked, held)
        held.enter_context(closing(case.candidate))
        case = case if asked.base is None else replace(case, base=bases.base_of(asked.base, reference))
        memory.before_running(case, asked)
        reproducing.check(case, asked)
        if asked.record:
            return tolerances.record(reference, case, policy, asked)
        report = _judged(reference, case, policy, asked)
    _mind_the_checkpoint(report, asked)
    asked.refuse(cases.unused_floors(report), "this model's outputs are not measured that way")
    return report


def _mind_the_checkpoint(report: Report, asked: ValidateOptions) -> None:
    if asked.checkpoint and isinstance(asked.candidate, str) and not table.is_file(asked.candidate):
        for row in (row for row in report.failed_checks if row.name == "tensors"):
            row.reason = "only MODEL gets --checkpoint, so the candidate has to load those weights itself"


def _of_a_saved_run(model: str | nn.Module, asked: ValidateOptions, policy: Policy) -> Report:
    saved = saved_runs.load(path := os.fspath(asked.run or ""))
    reference = subjects.reference_of(model, replace(asked, seed=asked.seed or saved.settings.seed))
    if reference.model.record.library == "onnx":
        asked.refuse(("run",), "the model is an ONNX graph")
    asked = saving.as_it_was_made(saved, reference, asked)
    asked.refuse(FLOORS, "the floors were judged where the run was made")
    carried = [row for row in saved.checks if row.stage in ("weights", *asked.checks) or row.fails]
    candidate = table.open_candidate(replace(saved, checks=carried), subjects.request_of(asked), reference)
    candidate = replace(candidate, label=f"{sources.label(path)}, {candidate.label}")
    task, plan = cases.task_for(reference, asked), cases.plan_of(asked, saved.batch)
    case = Case(task, reference.standard, candidate, saved.batch, plan, saved.settings.seed)
    return _judged(reference, case, policy, asked, saved.settings.environment)


def _judged(
    reference: Subject, case: Case, policy: Policy, asked: ValidateOptions, environment: dict[str, object] | None = None
) -> Report:
    record = tolerances.find(reference, case, asked)
    heading = heading_of(reference.model, case, record, asked.algorithms, environment)
    outcome = validate(case, replace(policy, record=record), heading)
    return saving.saved_if_asked(reproducing.if_asked(outcome, asked), asked)
