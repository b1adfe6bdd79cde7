"""`--save-run` keeps what this machine computed, and `--run` judges it on another."""

from dataclasses import replace
from pathlib import Path

import torch

from zoo.checkpoints import atomic, writing
from zoo.checkpoints.digest import weights_digest
from zoo.checkpoints.tensor import CHUNK_BYTES, Tensor
from zoo.errors import BadInput
from zoo.models import sources
from zoo.models.build import Model
from zoo.models.torch_state import from_torch
from zoo.options import ValidateOptions
from zoo.pipeline.read_files import read_files
from zoo.redaction import Redactor
from zoo.tasks.table import task_of
from zoo.validate import metrics
from zoo.validate.case import Case
from zoo.validate.checks import generation
from zoo.validate.ledger import Finding
from zoo.validate.procedure import Outcome
from zoo.validate.reports.report import FAILED, Report
from zoo.validate.runtimes import saved as saved_runs
from zoo.validate.runtimes.base import Tensors
from zoo.validate.runtimes.borrowing import placed, starting_weights, widened
from zoo.validate.runtimes.saved import SavedRun, SavedRuntime, Settings
from zoo.validate.subject import Meaning, Subject
from zoo.validate.weights.held import held_in

_ONLY_WHERE_IT_RAN = ("exact", "expected", "generation", *generation.NAMES)


def digest_of(weights: Tensors) -> str:
    """In float32, so that a model is the same one after `.double()`."""
    return weights_digest({name: _in_float32(tensor) for name, tensor in weights.items()})


def _in_float32(tensor: torch.Tensor) -> Tensor:
    if tensor.element_size() > 4:
        return from_torch(placed(tensor, tensor.device, torch.float32))
    if not tensor.is_floating_point() or tensor.element_size() == 4:
        return from_torch(tensor)
    blocks = tensor.reshape(-1).split(CHUNK_BYTES // 4)
    return Tensor("float32", tuple(tensor.shape), lambda: (block.float().numpy().tobytes() for block in blocks))


def check_destination(asked: ValidateOptions) -> None:
    if asked.save_run:
        path = Path(asked.save_run).expanduser()
        if path.is_file() and not saved_runs.is_saved_run(path):
            raise BadInput(f"{path} exists and is not a saved run, so it is not replaced. Choose another name.")
        if index := writing.outputs_of(path, is_sharded=False)[1:]:
            raise BadInput(f"{path} stands for the shards of {index[0].name}. Choose another name for the run.")
        atomic.check_destination(path, force=True, sources=read_files(None, asked))


def saved_if_asked(case: Case, outcome: Outcome) -> Report:
    report, options, candidate = outcome.report, case.options, case.candidate
    if not options.save_run:
        return report
    runs = {stage: (found.run, found.watch) for stage, found in outcome.verdicts.items() if found.run and found.watch}
    rows = [row for verdict in outcome.verdicts.values() for row in verdict.rows]
    if not runs or any(row.status == FAILED and row.tensor is None for row in rows):
        report.notes.append("the run was not saved, because it did not finish")
        return report
    runtime = case.float_copy or candidate.runtime
    settings = Settings(
        *(report.model, digest_of(case.weights), report.candidate, report.device, report.precision, report.executor),
        *(options.algorithms, runtime.replicas, options.optimizer, options.freeze_norm, case.seed),
        *(options.loss is not None, candidate.same_layers),
        why_no_layers=runtime.why_no_layers or case.meaning.why_no_layers,
        environment=report.environment,
        arithmetic=runtime.arithmetic,
        is_float_copy=bool(case.float_copy),
        slack=case.meaning.slack,
    )
    differing = {
        name: t
        for name, t in candidate.start.items()
        if name not in case.weights or not metrics.same_bits(widened(t), widened(case.weights[name]))
    }
    carried = outcome.beside + [row for row in rows if row.name in _ONLY_WHERE_IT_RAN]
    path = Path(options.save_run).expanduser()
    saved = SavedRun(settings, case.batch, runs, differing, case.meaning.decoded, carried, report.unchecked)
    saved_runs.save(path, saved, Redactor(model_args=options.model_args))
    report.written.append(str(path))
    return report


def case_of(saved: SavedRun, reference: Model, asked: ValidateOptions) -> Case:
    made, weights = saved.settings, starting_weights(reference.module)
    for name in ("precision", "executor", "algorithms", "freeze_norm", "optimizer"):
        if getattr(asked, name) not in (getattr(ValidateOptions(), name), getattr(made, name)):
            raise BadInput(f"{asked.run} has {name.replace('_', '-')} {getattr(made, name)}: leave that option out.")
        if name != "optimizer" or "training" in asked.checks:
            asked = replace(asked, **{name: getattr(made, name)})
    if made.custom_loss != (asked.loss is not None) and "training" in asked.checks:
        raise BadInput(
            f"{asked.run} was made {'with' if made.custom_loss else 'without'} loss=: judge it the same way."
        )
    if (digest := digest_of(weights)) != made.weights:
        raise BadInput(
            f"{asked.run} was made with other weights: {made.model} at {made.weights}, "
            f"and {reference.record.name} is at {digest} here. Give the same model and --checkpoint."
        )
    subject = _subject(saved, weights, asked)
    task = task_of(reference, asked.batch_options)
    return Case(task, weights, subject, saved.batch, asked, made.seed, counts_masked=saved.version == 1)


def _subject(saved: SavedRun, weights: Tensors, asked: ValidateOptions) -> Subject:
    made, start = saved.settings, weights | saved.own_weights
    label = f"{sources.label(str(asked.run))}, a saved run of {made.candidate or made.model}"
    found = (
        Finding(note="each layer was judged where the run was made; the end-to-end checks were computed here"),
        *(Finding(row=row) for row in saved.checks if row.stage in ("weights", *asked.checks) or row.status == FAILED),
        *(Finding.unchecked(entry.what, [""], entry.why) for entry in saved.unchecked),
    )
    subject = Subject(
        SavedRuntime(saved), start, None, label, made.candidate is not None, made.same_layers, None, found
    )
    if saved.version > 1:
        return replace(subject, meaning=Meaning(saved.decoded, made.slack))
    # Version 1 holds the candidate's differing weights, and no verdict on them.
    return replace(subject, held=held_in(start, {name: name for name in weights})) if made.candidate else subject
