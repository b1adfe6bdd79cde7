"""Gives each finding its status. Nothing else does."""

import difflib
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from zoo.checkpoints.checkpoint import listing
from zoo.errors import BadInput
from zoo.options import Floors
from zoo.tasks.figures import TOP1, Figure
from zoo.validate.core.findings import Divergence, Fault, Finding, FineTune, Floored, Gap, Loss, Measurement, Size
from zoo.validate.core.report import (
    FAILED,
    FLOAT_COPY,
    FLOORED,
    INCONCLUSIVE,
    NOT_APPLICABLE,
    NOT_OBSERVED,
    PASSED,
    Check,
    Unchecked,
)
from zoo.validate.policy import allowances, estimates, limits
from zoo.validate.policy.allowances import DERIVED, LIBRARY, Allowance
from zoo.validate.policy.records import Record, place_of

_WITHOUT_A_LIMIT = ("step", "generation", "llama.cpp", "weights", "inputs", *estimates.CHECKS)  # for --allow
_NO_FLOAT_COPY = "its integer operators have no float form, so zoo can't tell their rounding from a fault"
_NO_CLOSER_CHECK = "this arithmetic alone moves this model as far, and the run shows no layers that could tell"


class Granted(NamedTuple):
    limit: float
    source: str = "fixed"
    allowance: Allowance | None = None


class Judged(NamedTuple):
    finding: Finding
    rows: Sequence[Check] = ()
    limits: Mapping[str, float] = {}  # by tensor
    figures: Sequence[Figure] = ()  # with their limits


@dataclass(frozen=True)
class Policy:
    record: Record = field(default_factory=Record)
    floors: Floors = field(default_factory=Floors)
    allowed: Sequence[str] = ()
    strict: bool = False

    def __post_init__(self) -> None:
        checks = [*(name for row in limits.LIMITS for name in row.checks), *limits.FLOORS, *_WITHOUT_A_LIMIT]
        known = [_spelled(name) for name in checks]
        for name in (name for name in self.allowed if _without_stage(_spelled(name)) not in known):
            nearest = "".join(f" Did you mean {one}?" for one in difflib.get_close_matches(_spelled(name), known, 1))
            raise BadInput(f"--allow takes the name of a check, not {name!r}.{nearest} They are {', '.join(known)}.")

    def judge(self, finding: Finding, library: str | None = None) -> Judged:
        """`library` is a GPU kernel without which the run passes."""
        match finding:
            case Measurement():
                judged = self._measured(finding, library)
            case Loss():
                judged = self._lost(finding)
            case Floored(figure, of_what, hint, beside):
                figure = replace(figure, limit=self.floor(figure.name, "int8"))
                row = replace(_against_its_floor(figure, of_what), reason=None if figure.passed else hint)
                judged = Judged(finding, [row], figures=beside)
            case FineTune():
                pairs = list(estimates.of_a_fine_tune(finding))
                judged = Judged(finding, [row for row, _ in pairs], figures=[figure for _, figure in pairs])
            case Divergence():
                row, figure = estimates.of_a_server(finding, self.floors.max_kl)
                judged = Judged(finding, [row], figures=[figure])
            case Fault(stage, name, reason):
                judged = Judged(finding, [Check(stage, name, FAILED, reason=reason)])
            case Gap(check=(stage, name)):
                judged = Judged(finding, [Check(stage, name, self._kind(finding), reason=finding.why)])
            case Check():
                judged = Judged(
                    finding, [replace(finding, status=FAILED, allowed=False) if finding.allowed else finding]
                )
            case _:
                return Judged(finding)
        return judged._replace(rows=list(map(self._if_allowed, judged.rows)))

    def unchecked(self, gaps: Sequence[tuple[str, Gap]]) -> list[Unchecked]:
        return [Unchecked(what, gap.why, self._kind(gap)) for what, gap in gaps]

    def strictly(self, unchecked: Sequence[Unchecked]) -> list[Check]:
        kinds = dict.fromkeys(gap.what.partition(":")[0] for gap in unchecked if gap.kind == NOT_OBSERVED)
        missed = [kind for kind in kinds if self.strict and not self._allows(kind)]
        return [Check("strict", "check", FAILED, reason=f"not observed: {listing(missed)}")] if missed else []

    def floor(self, name: str, rounding: str) -> float:
        given: float | None = getattr(self.floors, limits.FLOORS[name].option)
        return limits.FLOORS[name].of(rounding) if given is None else given

    def _kind(self, gap: Gap) -> str:
        return NOT_OBSERVED if gap.applies else NOT_APPLICABLE

    def _allows(self, check: str) -> bool:
        name = _spelled(check.replace(FLOAT_COPY, "").removeprefix("the ").removeprefix("candidate's "))
        return bool({name, _without_stage(name)} & set(map(_spelled, self.allowed)))

    def _if_allowed(self, row: Check) -> Check:
        is_allowed = row.fails and self._allows(f"{row.stage} {row.name}")
        return replace(row, status=PASSED, allowed=True) if is_allowed else row

    def _measured(self, found: Measurement, library: str | None) -> Judged:
        granted = self._limits(found)
        for name, error in found.errors.items() if library else ():
            accepted = self.record.accepted.get(place_of(found.stage, found.name, name), 0.0)
            if granted[name].limit < min(error, accepted):
                granted[name] = Granted(accepted, LIBRARY.name, LIBRARY)
        # What an allowance explains whole leaves no error, and no limit to show.
        errors = {name: 0.0 if granted[name].limit == math.inf else error for name, error in found.errors.items()}
        worst = max(errors, key=lambda name: (math.isnan(errors[name]), errors[name] / (granted[name].limit or 1.0)))
        least = limits.of(found.name, found.arithmetic).least
        limit, source, _ = granted[worst] if granted[worst].limit < math.inf else Granted(least)
        row = Check(found.stage, found.name, PASSED, worst, float(errors[worst]), limit, source, compared=len(errors))
        row.failures = [name for name, error in errors.items() if not error <= granted[name].limit]
        needed = [one.allowance for name, one in granted.items() if least < found.errors[name] <= one.limit]
        row.allowances = list(dict.fromkeys(one.name for one in needed if one))
        row.cpu_error, row.direct_difference = found.on_the_cpu or (None, None)
        row.reason = getattr(errors[worst], "reason", None)
        if library and (row.failures or LIBRARY in needed):
            row.reason = library
        if row.failures:
            is_certain = found.arithmetic != "int8" or found.has_a_closer_check or not math.isfinite(errors[worst])
            row.status, row.reason = (
                (FAILED, "; ".join(filter(None, (row.reason, found.hint))) or None)
                if is_certain
                else (INCONCLUSIVE, _NO_FLOAT_COPY)
            )
        elif not found.has_a_closer_check and any(one and one.needs_a_closer_check for one in needed):
            row.status, row.reason, row.limit_source = INCONCLUSIVE, _NO_CLOSER_CHECK, "ceiling"
            row.limit, row.allowances = limits.of(found.name, found.arithmetic).most, []
        return Judged(found, [row], {name: one.limit for name, one in granted.items()})

    def _limits(self, found: Measurement) -> dict[str, Granted]:
        bounds, record = limits.of(found.name, found.arithmetic), self.record
        key = f"{found.stage}.{limits.row_of(found.name).recorded_as}"
        limit = record.limits.get(key) if record.arithmetic == found.arithmetic else None
        recorded = None if limit is None else Granted(bounds.clamped(limit), "recorded")
        rules = bool(recorded) and not record.is_for_other_weights
        granted = dict.fromkeys(found.errors, recorded if recorded and rules else Granted(bounds.least))
        for allowance in (one for one in _allowances_of(found) if one.beside_a_record or not rules):
            granted |= _raised(granted, found, allowance, bounds)
        for name, one in granted.items():
            if recorded and recorded.limit <= one.limit and not (one.allowance and one.allowance.beside_a_record):
                granted[name] = recorded
        return granted

    def _lost(self, loss: Loss) -> Judged:
        rows, figures = [], []
        for figure in loss.figures:
            if figure.name in limits.FLOORS:
                figure = replace(figure, limit=self.floor(figure.name, loss.rounding))
                rows.append(_against_its_floor(figure, loss.tensor))
            if figure.name == TOP1 and not figure.passed and self.floors.min_agreement is None:
                figure = replace(figure, limit=_beside_near_ties(figure, loss))
                rows[-1] = _against_its_floor(figure, loss.tensor, allowances.NEAR_TIES)
            figures.append(figure)
        ratio = Figure(limits.SNR, loss.snr_db, "dB", limit=self.floor(limits.SNR, loss.rounding))
        convince = any(row.name != TOP1 or (row.error or 0) >= allowances.CONVINCING for row in rows)
        if loss.figures_decide and convince and self.floors.min_snr is None:
            needed = None if ratio.passed else allowances.FIGURES_DECIDE
            first = _against_its_floor(replace(ratio, limit=allowances.LEAST_SNR_DB), loss.tensor, needed)
        else:
            first = _against_its_floor(ratio, loss.tensor)
        return Judged(loss, [first, *rows], figures=figures)


def _allowances_of(found: Measurement) -> Iterator[Allowance]:
    """One that alone would leave a run inconclusive comes last."""
    for one in sorted(allowances.ALLOWANCES, key=lambda one: one.needs_a_closer_check):
        if one.evidence in found.evidence and found.name in one.scope and found.stage in one.stages:
            yield from [one] * (found.arithmetic in one.arithmetics)


def _raised(
    granted: Mapping[str, Granted], found: Measurement, allowance: Allowance, bounds: limits.Bounds
) -> Iterator[tuple[str, Granted]]:
    """Evidence may cost a run, so it is asked for only where it could help. A derived limit is worth showing too."""
    assert allowance.evidence is not None
    evidence, most = found.evidence[allowance.evidence], allowance.most or bounds.most
    beyond = [name for name, error in found.errors.items() if granted[name].limit < error < math.inf]
    if allowance is DERIVED:
        beyond = list(granted) if beyond or not callable(evidence) else []
    elif not (beyond := [name for name in beyond if found.errors[name] <= most]):
        return
    sizes: Size = (evidence() if callable(evidence) else evidence) if beyond else 0.0
    for name in beyond:
        size = sizes.get(name, 0.0) if isinstance(sizes, Mapping) else sizes
        if allowance.least_share * bounds.most < size < math.inf:
            limit = min(allowance.times * size, most)
            if limit > granted[name].limit:
                yield name, Granted(limit, "ceiling" if limit == bounds.most else allowance.name, allowance)


def _against_its_floor(figure: Figure, tensor: str, needed: Allowance | None = None) -> Check:
    status, source = PASSED if figure.passed else FAILED, "floor" if figure.unit in FLOORED else "ceiling"
    row = Check("inference", figure.name, status, tensor, figure.value, figure.limit, source, figure.unit, 1)
    row.allowances = [needed.name] if needed and figure.passed else []
    return row


def _beside_near_ties(agreement: Figure, loss: Loss) -> float:
    near = allowances.TIE_MARGINS[limits.ROUNDINGS.index(loss.rounding)]
    ties = sum(0 < margin <= near for margin in loss.margins) / max(len(loss.margins), 1)
    return max(round((agreement.limit or 0.0) - ties, 9), allowances.LEAST_AGREEMENT)


def _spelled(name: str) -> str:
    return re.sub(r"[\s_.-]+", "-", name.strip().lower())


def _without_stage(name: str) -> str:
    return re.sub(r"^(weights|inference|training)-", "", name)
