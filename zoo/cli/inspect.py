import json
from typing import Annotated, Any

from typer import Option

from zoo.cli import parameters
from zoo.cli.output import say, say_json, say_table
from zoo.plain import human_size

EXAMPLES = ("zoo inspect model.safetensors",)
_LONGEST = 100


def command(
    source: parameters.Source,
    key: parameters.Key = None,
    quick: Annotated[bool, Option("--quick", help="Read only the headers, and check no checksums.")] = False,
    as_json: parameters.Json = False,
) -> int:
    """Show a checkpoint's format, tensors, ties, quantization and provenance."""
    from zoo.checkpoints.checkpoint import listing
    from zoo.pipeline.describe import describe_source

    found = describe_source(source, key, quick)
    if as_json:
        say_json(found)
        return 0
    rows = [
        (item["name"], item["dtype"], list(item["shape"]), _scaling(item["quantization"]) or _encoding(item))
        for item in found["tensors"]
    ]
    columns = 4 if any(row[3] for row in rows) else 3
    if rows:
        say_table(("tensor", "dtype", "shape", "quantization")[:columns], (row[:columns] for row in rows))
    if has_settings := found["format"] == "gguf":
        say()
        say_table(("setting", "value"), ((name, _cut(value)) for name, value in found["metadata"].items()))
    made = found["provenance"] or {}
    summary = {
        "format": found["format"] + (f", {len(found['files'])} files" if len(found["files"]) > 1 else ""),
        "tensors": f"{found['tensor_count']:,}, with {found['values']:,} values in {human_size(found['bytes'])}",
        "dtypes": ", ".join(f"{count} {dtype}" for dtype, count in found["dtypes"].items()),
        "encodings": "; ".join(
            f"{item['weights']} in {item['name']}, {item['bits_per_weight']:.3g} bits per weight"
            for item in found["encodings"]
        ),
        "not decoded": found["undecodable"],
        "checksums": "verified" if found["checksums_verified"] else "",
        "weights under": found["key"],
        "other sets": ", ".join(found["other_sets"]),
        "skipped": listing([name for name in found["skipped"] if name not in found["other_sets"]], 12),
        "tied": "; ".join(" = ".join(group) for group in found["ties"]),
        "other entries": ", ".join(found["other_entries"]),
        "metadata": ", ".join(f"{name}={value[:80]}" for name, value in found["metadata"].items() if not has_settings),
        "made from": made and f"{made.get('source')} ({made.get('hash')}) by zoo {made.get('zoo')}",
        "with options": made.get("options") and json.dumps(made["options"]),
    }
    say()
    for label, text in summary.items():
        if text:
            say(f"{label + ':':15}{text}")
    return 0


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}... ({len(text):,} characters; --json has all)"


def _encoding(tensor: dict[str, Any]) -> str:
    if (encoding := tensor["encoding"]) is None:
        return ""
    if (encoding["weight"], encoding["shape"]) == (tensor["name"], tensor["shape"]):
        return f"{encoding['name']}, {encoding['bits_per_weight']:.3g} bits per weight"
    return f"{encoding['name']}, for {encoding['weight']} {list(encoding['shape'])}"


def _scaling(quantization: dict[str, Any] | None) -> str:
    if quantization is None:
        return ""
    scale, zero_point, axis = quantization["scale"], quantization["zero_point"], quantization["axis"]
    if axis is None:
        return f"scale {scale:.6g}, zero point {zero_point}"
    return f"per channel on axis {axis}" + (f", scales {min(scale):.3g} to {max(scale):.3g}" if scale else "")
