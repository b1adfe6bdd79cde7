"""A GPU library's fast algorithm, such as Winograd's, may lose more than float32 does. This tells it from a fault."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from zoo.validate.ledger import Finding
from zoo.validate.metrics import Explained, module_of
from zoo.validate.policy.records import Place
from zoo.validate.reports.report import FAILED, WHOLE_MODEL, Check

_MUCH_LESS, _NEAR_THE_LIMIT = 2, 3


def losses(findings: Sequence[Finding], without: Sequence[Finding], cause: str) -> dict[Place, Explained]:
    """Where the library's algorithm costs enough to fail, on this batch or on another."""
    plain = _by_place(without)
    limits = {found.row.key: found.row.limit or 0.0 for found in findings if found.row}
    return {
        place: Explained(error, cause)
        for place, error in _by_place(findings).items()
        if error > (limits[place.check] if error <= _MUCH_LESS * plain.get(place, 0.0) else 0)
        and (error > limits[place.check] / _NEAR_THE_LIMIT or not place.layer)
    }


def explained(findings: Sequence[Finding], accepted: Mapping[Place, float], cause: str) -> Iterator[Finding]:
    """The findings of a run that passes without the library. A row passes within the limits that a record accepts."""
    for finding in findings:
        if (row := finding.row) is None or row.status != FAILED or not finding.errors:
            yield finding
            continue
        limits = {name: max(accepted.get(_place(row, name), 0.0), row.limit or 0.0) for name in finding.errors}
        again = Check.of(row.stage, row.name, finding.errors, limits)
        source = row.limit_source if again.limit == row.limit else "accepted"
        again.cpu_error, again.direct_difference = row.cpu_error, row.direct_difference
        yield replace(finding, row=replace(again, limit_source=source, reason=cause))


def _by_place(findings: Sequence[Finding]) -> dict[Place, float]:
    worst: dict[Place, float] = {}
    for finding in findings:
        for name, error in finding.errors.items() if finding.row and finding.row.limit else ():
            place = _place(finding.row, name)
            worst[place] = max(worst.get(place, 0.0), float(error))
    return worst


def _place(row: Check | None, tensor: str) -> Place:
    assert row is not None
    layers = {"layers": tensor.partition(": ")[0], "layer gradients": module_of(tensor) or WHOLE_MODEL}
    return Place(row.key, layers.get(row.name, ""))
