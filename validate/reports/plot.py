"""The coordinates of the plots of error against depth and against position, on a log scale."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from zoo.validate.core.report import show
from zoo.validate.policy import limits

WIDTH, HEIGHT = 900, 230
LEFT, RIGHT, TOP, BOTTOM = 52, 790, 24, 200
NAMES_HEIGHT = 120
_LOWEST_DECADE, _MOST_NAMES, _LONGEST_NAME = -9, 48, 24
BY_POSITION = {"training": "cached decoding", "inference": "left padding", "gradient": "far positions"}  # by colour


@dataclass
class Point:
    x: float
    y: float
    series: str
    title: str
    beyond: bool


@dataclass
class Plot:
    points: list[Point]
    decades: list[tuple[float, str]]
    limits: list[tuple[float, str, str]]  # height, series and label
    culprit: float | None
    ticks: list[tuple[float, str]] = field(default_factory=list)
    accumulated: list[Point] = field(default_factory=list)


def plot_of(result: dict[str, Any]) -> Plot | None:
    """None where no layers were seen: then there is no depth."""
    if not result["layers"]:
        return None
    own = result["layers"][0].get("parameter_limit")  # A float copy's layers follow those in the candidate's own types.
    of_gradients = own or limits.of("layer gradients", result["precision"]).least
    alike = [layer for layer in result["layers"] if layer.get("parameter_limit") == own]
    of_values = min(layer.get("limit") or limits.of("layers", result["precision"]).least for layer in alike)
    values, sums, culprit = [], [], None
    first = [layer for layer in alike if layer["stage"] == alike[0]["stage"]]
    for stage in ("inference", "training"):
        layers = [layer for layer in alike if layer["stage"] == stage]
        for depth, layer in enumerate(layers):
            x = _across(depth, len(layers))
            if layer.get("accumulated") is not None:
                sums.append((x, layer["accumulated"], stage, f"{layer['name']}: accumulated in {stage}"))
            what = f"{layer['name']}: {stage} {layer['tensor']}"
            values.append((x, layer["error"], stage, what, layer.get("limit") or of_values))
            if layer["parameter"]:
                values.append(
                    (x, layer["parameter_error"], "gradient", f"gradient of {layer['parameter']}", of_gradients)
                )
            if result["culprit"] and f"{layer['name']}.".startswith(f"{result['culprit']}."):
                culprit = culprit or x
    height, decades = _scale([error for _, error, *_ in values] + [one[1] for one in sums], of_gradients)
    points = [
        Point(
            x,
            height(error),
            series,
            f"{what}: {show(error) or 'NaN or missing'}",
            error is None or error > limit,
        )
        for x, error, series, what, limit in values
    ]
    lines = [(height(of_values), "training", f"limit {show(of_values)}")]
    if any(point.series == "gradient" for point in points):
        lines.append((height(of_gradients), "gradient", f"limit {show(of_gradients)}"))
    named = range(0, len(first), math.ceil(len(first) / _MOST_NAMES))
    ticks = [(_across(at, len(first)), _shortened(first[at]["name"])) for at in named]
    accumulated = [Point(x, height(error), stage, f"{what}: {show(error)}", False) for x, error, stage, what in sums]
    return Plot(points, decades, lines, culprit, ticks, accumulated)


def _across(depth: int, count: int) -> float:
    return round(LEFT + (RIGHT - LEFT) * (depth + 0.5) / count, 1)


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else "…" + name[1 - _LONGEST_NAME :]


def plot_by_position(result: dict[str, Any]) -> Plot | None:
    """Of a language model. Positions are on a log scale too, since a few of them are very far."""
    if not (found := result.get("positions")):
        return None
    last = max(entry["position"] for entry in found)
    height, decades = _scale([entry["error"] for entry in found], max(entry["limit"] for entry in found))

    def across(position: int) -> float:
        return round(LEFT + 6 + (RIGHT - LEFT - 12) * math.log1p(position) / math.log1p(max(last, 1)), 1)

    def series(entry: dict[str, Any]) -> str:
        return next((series for series, name in BY_POSITION.items() if entry["check"].endswith(name)), "inference")

    points = [
        Point(
            across(entry["position"]),
            height(entry["error"]),
            series(entry),
            f"{entry['check']}, position {entry['position']}: {show(entry['error']) or 'NaN'}",
            entry["error"] is None or entry["error"] > entry["limit"],
        )
        for entry in found
    ]
    limits_met = {entry["limit"]: series(entry) for entry in found}
    lines = [(height(limit), name, f"limit {show(limit)}") for limit, name in limits_met.items()]
    ticks = [(across(at), f"{at:,}") for at in (0, *(10**power for power in range(8))) if at <= last]
    return Plot(points, decades, lines, None, ticks)


def _scale(errors: list[float | None], limit: float) -> tuple[Callable[[float | None], float], list[tuple[float, str]]]:
    """The height of an error, and that of each decade with its label."""
    highest = min(math.ceil(math.log10(max(limit, *filter(None, errors), 0) * 2)), 3)

    def height(error: float | None) -> float:
        decade = highest if error is None else math.log10(max(error, 10.0**_LOWEST_DECADE))
        return round(BOTTOM - (BOTTOM - TOP) * (min(decade, highest) - _LOWEST_DECADE) / (highest - _LOWEST_DECADE), 1)

    return height, [(height(10.0**decade), f"1e{decade}") for decade in range(_LOWEST_DECADE, highest + 1)]
