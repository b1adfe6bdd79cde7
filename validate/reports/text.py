"""A report as text, for the terminal and for an assertion's message."""

import os
from dataclasses import replace

from zoo.escaping import one_line
from zoo.validate.core.report import FLOAT_COPY, NOT_OBSERVED, Check, Report, show
from zoo.validate.reports.meanings import meaning_of

_MOST_SHOWN = 6


def table_of(report: Report) -> tuple[list[str], list[list[str]]]:
    """Its header and its rows."""
    on_gpu = any(check.cpu_error is not None for check in report.checks)
    rows = []
    for check in report.checks:
        limit = check.limit is not None and f"{show(check.limit, check.unit)} {_source_of_limit(check)}"
        detail = ": ".join(filter(None, (one_line(check.tensor or ""), (check.reason or "").partition("\n")[0])))
        rows.append(
            [
                f"{check.stage} {check.name}",
                check.status.upper() if check.fails else "allowed" if check.allowed else check.status,
                "rounding" if _is_only_rounded(check, report) else show(check.error, check.unit),
                *([show(check.cpu_error), show(check.direct_difference)] * on_gpu),
                limit or "",
                detail + (f" (step {check.step})" if check.step else ""),
            ]
        )
    return ["check", "result", "error", *(["CPU's error", "GPU - CPU"] * on_gpu), "limit", "worst tensor"], rows


def _source_of_limit(check: Check) -> str | None:
    """`ceiling` is also the most that an allowance may raise a limit to."""
    return "cap" if check.limit_source == "ceiling" and not check.unit else check.limit_source


def _is_only_rounded(check: Check, report: Report) -> bool:
    """The error of weights is what their rounding does not explain."""
    return check.name == "tensors" and check.error == 0 and any(row.unit == "dB" for row in report.checks)


def in_brief(report: Report) -> tuple[Report, list[str]]:
    """The first rows that did not pass, and the remarks that fit on a screen with them."""
    rows = [check for check in report.checks if check.fails or check.allowed]
    meanings = {check.name.removeprefix(FLOAT_COPY): meaning_of(check.name) for check in rows[:_MOST_SHOWN]}
    deciding = [one for one in report.quality if one.limit is not None or one.name.startswith("fine-tune")]
    gaps = [f"{gap.kind}: {gap.what} ({gap.why})" for gap in report.unchecked if gap.kind == NOT_OBSERVED]
    counts = f"{sum(check.compared > 0 and not check.fails for check in report.checks)} checks passed"
    counts += f", and {len(report.failed_checks)} did not" * bool(report.failed_checks)
    return replace(report, checks=rows[:_MOST_SHOWN]), [
        *(f"{name}: {text[0].lower()}{text[1:]}" for name, text in meanings.items() if text),
        *(f"quality: {figure}" for figure in deciding),
        *gaps[:_MOST_SHOWN],
        *[f"not observed: {len(gaps) - _MOST_SHOWN} more"] * (len(gaps) > _MOST_SHOWN),
        *(f"note: {note}" for note in report.notes[-2:] if not report.passed),  # They say what was not written.
        f"{counts}. --verbose shows each"
        + f", and {len(report.notes)} notes" * (len(report.notes) > 1)
        + ", and a note" * (len(report.notes) == 1),
    ]


def remarks_of(report: Report) -> list[str]:
    shown = {f"{check.stage} {check.name.removeprefix(FLOAT_COPY)}" for check in report.checks}
    needed = ((check, [name for name in check.allowances if name != check.limit_source]) for check in report.checks)
    return [
        *(f"quality: {figure}" for figure in report.quality),
        *(f"allowance in {check.stage} {check.name}: {', '.join(names)}" for check, names in needed if names),
        *(f"{entry.kind}: {entry.what} ({entry.why})" for entry in report.unchecked if entry.what not in shown),
        *(f"note: {note}" for note in report.notes),
    ]


def source_of(report: Report) -> list[str]:
    if not report.source:
        return []
    place = report.source.removeprefix(os.path.join(os.getcwd(), ""))
    lines = [f"the first wrong operator is {report.operator}, at {place}", f"  {report.source_line}"]
    return [one_line(line) for line in lines[: 1 + bool(report.source_line)]]


def verdict_of(report: Report) -> tuple[str, list[str]]:
    """The summary as one line, and where the failure's reason takes several, that reason."""
    first = next(iter(report.failed_checks), None)
    if first is None or "\n" not in (reason := first.reason or ""):
        return one_line(report.summary), []
    lines = reason.strip().split("\n")
    short = replace(report, checks=[replace(first, reason=lines[0].rstrip(".:"))])
    return one_line(short.summary), [f"  | {one_line(line)}" for line in lines]


def describe_failure(report: Report) -> str:
    header, rows = table_of(report)
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    table = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))
    verdict, details = verdict_of(report)
    return "\n".join(
        map(one_line, [verdict, *details, *source_of(report), "", *table, "", *remarks_of(report)])
    ).rstrip()
