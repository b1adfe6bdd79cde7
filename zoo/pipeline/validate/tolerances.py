"""Finds the record that a case is judged by, and makes one with `--record`."""

import datetime
from dataclasses import replace

from zoo.checkpoints.checkpoint import listing
from zoo.errors import warn
from zoo.models import registry
from zoo.options import ValidateOptions
from zoo.pipeline.validate.cases import batch_for
from zoo.pipeline.validate.heading import heading_of
from zoo.pipeline.validate.saving import digest_of, saved_if_asked
from zoo.validate.core.report import Report
from zoo.validate.core.subject import Subject
from zoo.validate.devices.accelerators import is_gpu
from zoo.validate.engine.run import Outcome, validate
from zoo.validate.measure.case import Case
from zoo.validate.policy import limits, records
from zoo.validate.policy.judge import Policy
from zoo.validate.policy.records import Lost, Place, Record

RECORDED_SEEDS = 3


def find(reference: Subject, case: Case, asked: ValidateOptions) -> Record:
    names = registry.record_names(reference.model.record)
    missing = records.warn_of_missing([names], asked.tolerances, asked.strict)
    if (found := _applying(names, case, asked)).warning:
        warn(found.warning)
    moved = [
        key for key, one in found.limits.items() if limits.of(key.split(".")[1], found.arithmetic).clamped(one) != one
    ]
    clamped = f"the recorded limit of {listing(moved)} is outside the range that a record may set" * bool(moved)
    return replace(found, warning="; ".join(filter(None, (missing, found.warning, clamped))) or None)


def _applying(names: list[str], case: Case, asked: ValidateOptions) -> Record:
    why_not = (
        "a record does not apply to other code, or to several steps" * (case.candidate.is_port or asked.steps > 1)
        or "records are for all outputs" * bool(asked.output)
        or "the candidate is rounded, so floors judge how much it loses" * bool(case.rounding)
    )
    if why_not and not is_gpu(case.candidate.runtime.device):
        return Record(detail=why_not)
    found = records.find(names, _conditions(case, asked), asked.tolerances)
    return Record(accepted=found.accepted, detail=why_not) if why_not else found


def record(reference: Subject, first: Case, policy: Policy, asked: ValidateOptions) -> Report:
    """Every seed must pass by the derived limits, so that a record can't bless a broken run."""
    worst: dict[str, float] = {}
    losses: dict[Place, Lost] = {}
    reports = []

    def attempt(case: Case) -> Outcome:
        own = Record(
            accepted=records.accepted_limits(losses), detail="a run that is being recorded is not judged by a record"
        )
        return validate(case, replace(policy, record=own), heading_of(reference.model, case, own, asked.algorithms))

    for seed in range(first.seed, first.seed + RECORDED_SEEDS):
        plan = first.plan if seed == first.seed else replace(first.plan, expected=None, is_saved=False)
        outcome = attempt(
            case := replace(first, batch=batch_for(first.task, replace(asked, seed=seed)), plan=plan, seed=seed)
        )
        lost = {place: one for verdict in outcome.verdicts.values() for place, one in verdict.library_losses.items()}
        losses |= {place: max(one, losses.get(place, one)) for place, one in lost.items()}
        outcome = attempt(case) if lost and not outcome.report.passed else outcome
        reports.append(saved_if_asked(outcome, asked) if plan.is_saved else outcome.report)
        if not reports[-1].passed:
            reports[-1].notes.append(f"nothing was recorded: the run with seed {seed} did not pass")
            return reports[-1]
        for row in (row for verdict in outcome.verdicts.values() for row in (verdict.without_library or verdict).rows):
            if row.name in limits.END_TO_END and row.error is not None:
                worst[row.key] = max(worst.get(row.key, 0.0), row.error)
    found = reports[0].environment
    measured = {"date": datetime.date.today().isoformat(), "hardware": found.get("gpu", found["cpu"])}
    measured |= {"weights": reference.model.weights, "seeds": RECORDED_SEEDS}
    measured |= {name: found[name] for name in ("torch", "cuda", "cudnn", "driver") if found.get(name)}
    entry = records.accepting(records.new_entry(_conditions(first, asked), worst, measured), losses)
    reports[0].written.append(str(records.add(reference.model.record.name, entry, asked.tolerances)))
    return reports[0]


def _conditions(case: Case, asked: ValidateOptions) -> records.Conditions:
    runtime = case.candidate.runtime
    return records.Conditions(
        *(
            digest_of(case.reference.weights),
            runtime.device_name.partition(":")[0],
            runtime.precision,
            runtime.executor,
            asked.algorithms,
        ),
        *(case.batch.shape, case.batch.kind, asked.freeze_norm),
    )
