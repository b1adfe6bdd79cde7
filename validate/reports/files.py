"""The folder that `--out` names: results.json, junit.xml and report.html."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from zoo.checkpoints.io import atomic
from zoo.errors import BadInput, ZooError
from zoo.plain import to_json
from zoo.validate.core.report import NOT_OBSERVED, with_todays_status
from zoo.validate.reports import junit, page

VERSION = 2
RESULTS = "results.json"
Result = dict[str, Any]
# How every release has begun each of the other two.
_STARTS = {
    "junit.xml": rb'<\?xml [^>]*>\n<testsuites name="zoo" ',
    "report.html": rb"<!doctype html>.*<title>zoo: (not )?passed</title>",
}


def prepare(folder: Path, baseline: Path | None = None) -> Path:
    """Fails now, not after the work, where the folder can't be written or holds another program's reports."""
    if _holds(folder, baseline):
        raise BadInput(f"--out {folder} would replace the baseline. Name another folder for --out.")
    folder.mkdir(parents=True, exist_ok=True)
    for name in (RESULTS, *_STARTS):
        _check_replaceable(folder / name)
    with atomic.staging(folder / RESULTS):
        return folder


def withdraw(folder: Path, baseline: Path | None) -> None:
    """Marks an earlier run's reports as not passed, before anything can go wrong. Other programs' files stay."""
    for name, text in _rendered(summary_of([], unfinished=1)).items():
        with suppress(ZooError, OSError):
            if (folder / name).exists() and not _holds(folder, baseline):
                _check_replaceable(folder / name)
                atomic.write_text(folder / name, text)


def _holds(folder: Path, baseline: Path | None) -> bool:
    if baseline is None or not (folder / RESULTS).exists():
        return False
    read = baseline / RESULTS if baseline.is_dir() else baseline
    return read.exists() and read.samefile(folder / RESULTS)


def _check_replaceable(path: Path) -> None:
    if not os.path.lexists(path):
        return
    atomic.check_destination(path, force=True)
    if path.name == RESULTS:
        read_results(path)
        return
    with open(path, "rb") as file:
        if not re.match(_STARTS[path.name], file.read(1024), re.S):
            raise BadInput(f"{path} is not zoo's report, so it is not replaced. Name another folder for --out.")


def summary_of(results: list[Result], unfinished: int = 0, worse: list[Result] | None = None) -> dict[str, Any]:
    passed = bool(results) and not unfinished and all(result["passed"] for result in results)
    return {"version": VERSION, "passed": passed, "unfinished": unfinished, "worse": worse, "results": results}


def write_reports(folder: Path, summary: dict[str, Any]) -> list[Path]:
    texts = _rendered(summary)
    for name in texts:
        _check_replaceable(folder / name)
    for name, text in texts.items():
        atomic.write_text(folder / name, text)
    return [folder / name for name in texts]


def _rendered(summary: dict[str, Any]) -> dict[str, str]:
    return {RESULTS: to_json(summary) + "\n", "junit.xml": junit.render(summary), "report.html": page.render(summary)}


def read_results(place: Path) -> list[Result]:
    path = place / RESULTS if place.is_dir() else place
    try:
        summary = json.loads(path.read_bytes())
        if summary["version"] > VERSION:
            raise BadInput(f"{path} is in version {summary['version']} of zoo's format: upgrade zoo to read it")
        is_summary = summary_of([]).keys() <= summary.keys()
        if is_summary and all({"model", "passed", "checks", "job"} <= result.keys() for result in summary["results"]):
            return list(map(migrated, summary["results"]))
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise BadInput(f"{path} does not hold zoo's results. Name a folder that --out wrote, or a new one for --out.")


def migrated(result: Result) -> Result:
    """Version 1 has three statuses, and no allowances."""
    checks = [with_todays_status({"allowances": [], "allowed": False} | row) for row in result["checks"]]
    return result | {
        "checks": checks,
        "unchecked": [{"kind": NOT_OBSERVED} | gap for gap in result.get("unchecked", ())],
    }
