"""Finds the record that a case is judged by, and makes one with `--record`."""

import datetime
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from zoo.checkpoints.checkpoint import listing
from zoo.errors import warn
from zoo.models import registry
from zoo.models.batch import Batch
from zoo.models.build import Model
from zoo.pipeline.validate.elsewhere import digest_of, saved_if_asked
from zoo.pipeline.validate.heading import heading_of
from zoo.validate.case import Case
from zoo.validate.metrics import Explained
from zoo.validate.policy import limits, records
from zoo.validate.policy.records import Place, Record
from zoo.validate.procedure import Outcome, conduct
from zoo.validate.reports.report import Report

RECORDED_SEEDS = 3


def find(reference: Model, case: Case) -> Record:
    names = registry.record_names(reference.record)
    missing = records.warn_of_missing([names], case.options.tolerances, case.options.strict)
    if (found := _applying(reference, case)).is_for_other_weights:
        warn(str(found.note))
    return replace(found, note="; ".join(filter(None, (missing, found.note))) or None)


def _applying(reference: Model, case: Case) -> Record:
    why_not = (
        "records are for one step of the model's own code" * (case.candidate.is_port or case.options.steps > 1)
        or "records are for all outputs" * bool(case.options.output)
        or "the candidate is rounded, so floors judge how much it loses" * bool(case.rounding)
    )
    if why_not and case.candidate.runtime.device.type == "cpu":
        return Record(detail=why_not)
    found = records.find(registry.record_names(reference.record), _conditions(case), case.options.tolerances)
    if why_not:
        return Record(accepted=found.accepted, detail=why_not)
    bounds = limits.BY_PRECISION[case.candidate.runtime.precision]
    if moved := [key for key, limit in found.limits.items() if bounds.bounded(key.split(".")[1], limit) != limit]:
        return replace(
            found, note=found.note or f"the floor or ceiling replaces the recorded limit of {listing(moved)}"
        )
    return found


def record(reference: Model, first: Case, batch_for: Callable[[int], Batch]) -> Report:
    """Every seed must pass by the derived limits, so that a record can't bless a broken run."""
    worst: dict[str, float] = {}
    losses: dict[Place, Explained] = {}
    reports = []
    for seed in range(first.seed, first.seed + RECORDED_SEEDS):
        options = first.options if seed == first.seed else replace(first.options, save_run=None, expect=None)
        case = replace(first, batch=batch_for(seed), seed=seed, options=options)
        outcome = _accepting_the_library(reference, case, losses)
        reports.append(saved_if_asked(case, outcome))
        if not reports[-1].passed:
            reports[-1].notes.append(f"nothing was recorded: the run with seed {seed} did not pass")
            return reports[-1]
        for row in (row for verdict in outcome.verdicts.values() for row in (verdict.without_library or verdict).rows):
            if row.name in limits.END_TO_END and row.error is not None:
                worst[row.key] = max(worst.get(row.key, 0.0), row.error)
    found = reports[0].environment
    measured = {"date": datetime.date.today().isoformat(), "hardware": found.get("gpu", found["cpu"])}
    measured |= {"weights": reference.weights, "seeds": RECORDED_SEEDS}
    measured |= {name: found[name] for name in ("torch", "cuda", "cudnn", "driver") if found.get(name)}
    entry = records.accepting(records.new_entry(_conditions(first), worst, measured), losses)
    reports[0].written.append(str(records.add(reference.record.name, entry, first.options.tolerances)))
    return reports[0]


def _accepting_the_library(reference: Model, case: Case, losses: dict[Place, Explained]) -> Outcome:
    """Adds to `losses` what the library's algorithms cost on this batch."""

    def attempt() -> Outcome:
        detail = "a run that is being recorded is not judged by a record"
        with closing(replace(case, record=Record(accepted=records.accepted_limits(losses), detail=detail))) as judged:
            return conduct(judged, heading_of(reference, judged))

    outcome = attempt()
    found = {place: error for verdict in outcome.verdicts.values() for place, error in verdict.library_losses.items()}
    losses |= {place: max(error, losses.get(place, error)) for place, error in found.items()}
    return attempt() if found and not outcome.report.passed else outcome


def _conditions(case: Case) -> records.Conditions:
    runtime, options = case.candidate.runtime, case.options
    return records.Conditions(
        *(digest_of(case.weights), runtime.device.type, runtime.precision, runtime.executor, options.algorithms),
        *(case.batch.shape, case.batch.kind, options.freeze_norm),
    )
