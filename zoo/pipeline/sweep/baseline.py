"""What got worse since an earlier sweep."""

from collections.abc import Iterator
from typing import Any

from zoo.models.registry import REGISTRY, record_names
from zoo.pipeline.jobs import Result
from zoo.validate.core.report import FLOORED, GAPS, PASSED, show

_GROWTH = 3  # Honest errors vary by less than this from one machine to the next.
_NEGLIGIBLE = 0.05  # of the limit
_DROP = {"dB": 1.0, "share": 0.05, "cosine": 0.002}
_NAMED_BY = ("model", "device", "precision", "executor")


def worse_than(baseline: list[Result], results: list[Result]) -> list[dict[str, Any]]:
    changes = []
    for result in results:
        if earlier := next((old for old in baseline if _is_same_job(old, result)), None):
            names = {key: result[key] for key in _NAMED_BY}
            changes += [names | {"what": what} for what in _changes(earlier, result)]
    return changes


def without_baseline(baseline: list[Result], results: list[Result]) -> list[str]:
    return [result["model"] for result in results if not any(_is_same_job(old, result) for old in baseline)]


def _is_same_job(old: Result, new: Result) -> bool:
    """A job that failed to start never learned which device `auto` stands for."""
    names = record_names(REGISTRY[new["model"]]) if new["model"] in REGISTRY else [new["model"]]
    if old["model"] not in names or any(old[key] != new[key] for key in ("precision", "executor")):
        return False
    return bool(old["device"] == new["device"] or ((old["error"] or new["error"]) and old["job"] == new["job"]))


def _changes(old: Result, new: Result) -> Iterator[str]:
    if old["passed"] and not new["passed"]:
        yield f"it passed, and now: {new['summary']}"
        return
    before = {(check["stage"], check["name"]): check for check in old["checks"]}
    for check in new["checks"]:
        name, earlier = f"{check['stage']} {check['name']}", before.get((check["stage"], check["name"]))
        if earlier is None or earlier["status"] in GAPS:
            continue
        was, now, unit = earlier["error"], check["error"], check["unit"]
        if check["status"] != earlier["status"] and earlier["status"] == PASSED:
            yield f"{name} passed, and is now {check['status']}"
        elif was is not None and now is not None:
            grew = (
                now < was - _DROP[unit] if unit in FLOORED else now > max(_GROWTH * was, _NEGLIGIBLE * check["limit"])
            )
            if grew:
                yield f"{name} went from {show(was, unit)} to {show(now, unit)} (limit {show(check['limit'], unit)})"
