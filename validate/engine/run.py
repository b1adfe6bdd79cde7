"""A validation from top to bottom. docs/validation.md has the method."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from zoo.validate.checks import table
from zoo.validate.core import ledger
from zoo.validate.core.findings import Evidence, Gap, Item, Measurement, Note, items
from zoo.validate.core.metrics import broken
from zoo.validate.core.report import FLOAT_COPY, Check, PositionResult, Report
from zoo.validate.core.subject import Meaning
from zoo.validate.engine import culprit, trajectory
from zoo.validate.engine.culprit import Culprit
from zoo.validate.engine.verdict import Verdict, judge
from zoo.validate.measure.case import Case
from zoo.validate.measure.trial import Trial
from zoo.validate.policy.judge import Judged, Policy
from zoo.validate.policy.limits import GENERATION
from zoo.validate.probes.table import PROBES
from zoo.validate.weights.absent import LACKING
from zoo.validate.weights.comparison import compare
from zoo.validate.weights.misplaced import misplaced

_ONLY_IN_FLOAT = ("update", "optimizer state", "equal replicas", "stable loss", "step")


@dataclass(frozen=True)
class Outcome:
    report: Report
    case: Case  # with what its weights mean
    verdicts: dict[str, Verdict]  # by stage, of the trial in float32 if there is one
    beside: list[Check]  # the rows that those verdicts don't hold
    culprits: list[Culprit]  # The report names the first.


def validate(case: Case, policy: Policy, heading: Report) -> Outcome:
    """`heading` says what is being judged. No report comes out while the ledger has an open item."""
    findings = [finding for check in case.candidate.checks for finding in check()]
    case, of_weights = compare(case)
    findings += [*of_weights, *(finding for check in table.OF_A_CASE for finding in check(case))]
    judged = list(map(policy.judge, findings))
    beside = [row for one in judged for row in one.rows]

    verdicts, main = [], {}
    for stage in case.plan.stages:
        native, main[stage] = list(_in_its_own_arithmetic(case, policy, stage)), _in_float(case, policy, stage)
        beside += [row for verdict in native for row in verdict.rows]
        is_copy = case.candidate.float_copy or case.candidate.runtime.is_float_copy
        verdicts += [*native, _as_a_copy(main[stage]) if is_copy else main[stage]]
    judged = list(_blaming_weights(judged, verdicts, case, policy))
    judged += [one for verdict in verdicts for one in verdict.judged]

    runtimes = (case.candidate.runtime, case.reference.exact)
    judged += [policy.judge(gap) for runtime in runtimes for gap in runtime.gaps]

    opened = (*_handed_over(case), *(item for verdict in verdicts for item in verdict.produced))
    unchecked = policy.unchecked(ledger.gaps_in(opened, [one.finding for one in judged]))
    rows = [*(row for one in judged for row in one.rows), *policy.strictly(unchecked)]
    culprits = [*filter(None, (culprit.of_weights(rows, case.reference), *(one.culprit for one in verdicts)))]
    found = next(iter(culprits), None)
    report = replace(heading, checks=rows, unchecked=unchecked, culprit=found.name if found else None)
    if found and found.operator:
        report.operator, report.source, report.source_line = found.operator[:3]
    return Outcome(_filled_in(report, case, judged, verdicts), case, main, beside, culprits)


def _blaming_weights(judged: list[Judged], verdicts: list[Verdict], case: Case, policy: Policy) -> Iterator[Judged]:
    """What looks like a fault in the code may be a tensor in the wrong part of a joined one, or a lost one."""
    operator = next((one.culprit.operator for one in verdicts if one.culprit and one.culprit.operator), None)
    for one in judged:
        if isinstance(found := one.finding, Measurement) and found.name == "tensors" and not one.rows[0].fails:
            errors = misplaced(case, operator.weights) if operator else {}
            if case.candidate.forms is not None and any(row.fails for verdict in verdicts for row in verdict.rows):
                errors |= dict.fromkeys(found.evidence.get(Evidence.FOLDED) or (), broken(LACKING))  # type: ignore[arg-type]
            one = policy.judge(replace(found, errors={**found.errors, **errors})) if errors else one
        yield one


def _handed_over(case: Case) -> Iterator[Item]:
    if case.candidate.stored is not None:
        yield from (*items("weights", case.reference.saved), *items("extra state", case.reference.extra_state))


def _in_its_own_arithmetic(case: Case, policy: Policy, stage: str) -> Iterator[Verdict]:
    """Of a candidate that has a float copy, which is judged beside it."""
    runtime = case.candidate.runtime
    if case.gap_in(stage) or not case.candidate.float_copy:
        return
    if runtime.arithmetic == "int8" and (own := case.candidate.reference):  # Only it rounds as the candidate does.
        alone = replace(case, reference=own, plan=replace(case.plan, probes=()), meaning=Meaning())
        yield judge(Trial(alone, runtime, case.setup(stage), own.weights), policy)
    elif runtime.arithmetic == "int8":
        why = "no reference rounds as the candidate does, so the floors judge what that loses"
        yield Verdict([policy.judge(Gap.whole("the rounding of activations", why, applies=False))])
    else:
        yield judge(Trial(case, runtime, replace(case.setup(stage), optimizer=None), case.meant_weights), policy)


def _in_float(case: Case, policy: Policy, stage: str) -> Verdict:
    if gap := case.gap_in(stage):
        return Verdict([policy.judge(gap)])
    copy = case.candidate.float_copy
    trial = Trial(case, copy or case.candidate.runtime, case.setup(stage), case.meant_weights, bool(copy))
    return trajectory.follow(trial, policy) if stage == "training" and case.plan.steps > 1 else judge(trial, policy)


def _as_a_copy(verdict: Verdict) -> Verdict:
    def renamed(row: Check) -> Check:
        return row if row.name in _ONLY_IN_FLOAT else replace(row, name=FLOAT_COPY + row.name)

    return replace(verdict, judged=[one._replace(rows=list(map(renamed, one.rows))) for one in verdict.judged])


def _filled_in(report: Report, case: Case, judged: list[Judged], verdicts: list[Verdict]) -> Report:
    runtimes = filter(None, (case.candidate.runtime, case.candidate.float_copy))
    notes = [*report.notes, *(one.finding.text for one in judged if isinstance(one.finding, Note))]
    notes += [*(note for runtime in runtimes for note in runtime.notes), *_sensitivity(report)]
    report.notes = list(dict.fromkeys(notes))
    report.layers = [layer for verdict in verdicts for layer in verdict.layers]
    report.quality = [figure for one in judged for figure in one.figures]
    report.positions = [
        PositionResult(rows[0].name, position, error, limits[where])
        for finding, rows, limits, _ in judged
        for where, position, error in (finding.positions if isinstance(finding, Measurement) else ())
    ]
    names = (row.name.removeprefix(FLOAT_COPY) for row in report.checks if row.compared)
    report.probes = list(dict.fromkeys(name for name in names if name in (*PROBES, *GENERATION)))
    report.steps = [step for verdict in verdicts for step in verdict.steps]
    report.repeatable = next((verdict.repeatable for verdict in verdicts if verdict.repeatable is not None), None)
    report.tolerances = "recorded" if any(row.limit_source == "recorded" for row in report.checks) else "derived"
    if not any(row.stage == "training" and row.name == "update" and row.compared for row in report.checks):
        report.optimizer = None
    return report


def _sensitivity(report: Report) -> Iterator[str]:
    limits = {f"{row.stage} {row.name.removeprefix(FLOAT_COPY)}": row.limit for row in report.checks if row.compared}
    ends = {key: limit for key, limit in limits.items() if key.split()[1:] in (["outputs"], ["gradients"])}
    if ends and not any(key.endswith((" layers", " nodes")) for key in limits):
        sizes = " or the ".join(f"{key} by {limit:.0e}" for key, limit in ends.items())
        yield f"judged end to end only: a fault shows once it moves the {sizes}"
