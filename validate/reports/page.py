"""One self-contained HTML page. It has no script, and fetches nothing."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from zoo.escaping import printable
from zoo.validate.core.report import show
from zoo.validate.reports import plot
from zoo.validate.reports.junit import describe


def render(summary: dict[str, Any]) -> str:
    results = sorted(summary["results"], key=lambda result: result["passed"])
    columns: dict[str, dict[str, None]] = {"weights": {}, "inference": {}, "training": {}}
    for result in sorted(results, key=lambda result: -len(result["checks"])):
        for check in result["checks"]:
            columns[check["stage"]][check["name"]] = None
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    page = template.render(
        summary=summary,
        results=results,
        columns={stage: list(names) for stage, names in columns.items() if names},
        show=show,
        describe=describe,
        plot=plot,
    )
    return printable(page)
