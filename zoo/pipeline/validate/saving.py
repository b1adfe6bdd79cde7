"""`--save-run` keeps what this machine computed, and `--run` judges it on another."""

import math
from dataclasses import replace
from pathlib import Path

import torch

from zoo.checkpoints import writing
from zoo.checkpoints.digest import weights_digest
from zoo.checkpoints.io import atomic
from zoo.checkpoints.tensor import CHUNK_BYTES, Tensor
from zoo.errors import BadInput
from zoo.models.torch_state import from_torch
from zoo.options import ValidateOptions
from zoo.pipeline.read_files import read_files
from zoo.redaction import Redactor
from zoo.validate.backends.module.state import placed
from zoo.validate.backends.saved import file as saved_runs
from zoo.validate.backends.saved.file import SavedRun, Settings
from zoo.validate.core import metrics
from zoo.validate.core.report import FLOAT_COPY, Check, Report
from zoo.validate.core.runtime import Tensors, widened
from zoo.validate.core.subject import Subject
from zoo.validate.engine.run import Outcome
from zoo.validate.policy.allowances import CONSTANTS, ROUNDING
from zoo.validate.policy.limits import GENERATION, OTHER_BATCHES, OTHER_STEPS

_ONLY_WHERE_IT_RAN = ("exact", "expected", "generation", *GENERATION, *OTHER_STEPS)
_DECODED_NEARLY = {ROUNDING.name, CONSTANTS.name}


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


def saved_if_asked(outcome: Outcome, options: ValidateOptions) -> Report:
    report, case, candidate = outcome.report, outcome.case, outcome.case.candidate
    if not options.save_run:
        return report
    runs = {stage: (found.run, found.watch) for stage, found in outcome.verdicts.items() if found.run and found.watch}
    rows = [row for verdict in outcome.verdicts.values() for row in verdict.rows]
    if not runs or any(row.fails and row.tensor is None for row in rows):
        report.notes.append("the run was not saved, because it did not finish")
        return report
    runtime = candidate.float_copy or candidate.runtime
    settings = Settings(
        *(
            report.model,
            digest_of(case.reference.weights),
            report.candidate,
            report.device,
            report.precision,
            report.executor,
        ),
        *(options.algorithms, runtime.replicas, options.optimizer, options.freeze_norm, case.seed),
        *(options.loss is not None, not case.meaning.why_no_layers),
        why_no_layers=runtime.why_no_layers or case.meaning.why_no_layers,
        environment=report.environment,
        arithmetic=runtime.arithmetic,
        is_float_copy=bool(candidate.float_copy),
        slack=max((row.limit or 0.0 for row in rows if _DECODED_NEARLY & {*row.allowances}), default=0.0),
    )
    differing = {
        name: t
        for name, t in candidate.weights.items()
        if name not in case.reference.weights
        or not metrics.same_bits(widened(t), widened(case.reference.weights[name]))
    }
    carried = outcome.beside + [
        replace(row, name=FLOAT_COPY * bool(candidate.float_copy) + row.name)
        for row in rows
        if row.name in _ONLY_WHERE_IT_RAN or _is_a_crash(row)
    ]
    probes = [one for verdict in outcome.verdicts.values() for one in verdict.probes]
    path = Path(options.save_run).expanduser()
    saved = SavedRun(settings, case.batch, runs, differing, case.meaning.decoded, carried, report.unchecked, probes)
    saved_runs.save(path, saved, Redactor(model_args=options.model_args))
    report.written.append(str(path))
    return report


def _is_a_crash(row: Check) -> bool:
    """A probe that raised has left nothing to save."""
    return row.name in OTHER_BATCHES and row.error == math.inf


def as_it_was_made(saved: SavedRun, reference: Subject, asked: ValidateOptions) -> ValidateOptions:
    made, weights = saved.settings, reference.standard.weights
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
            f"and {reference.model.record.name} is at {digest} here. Give the same model and --checkpoint."
        )
    return asked
