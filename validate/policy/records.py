"""Tolerances recorded per model, in MODEL.toml. docs/validation.md describes the format."""

import math
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from zoo.checkpoints.checkpoint import listing
from zoo.checkpoints.io import atomic
from zoo.errors import BadInput, brief, warn
from zoo.options import STAGES
from zoo.validate.core.report import NODES, WHOLE_MODEL
from zoo.validate.policy import limits
from zoo.validate.policy.allowances import DERIVED, LIBRARY

VERSION = 2  # A record without accepted algorithms is written as version 1, which earlier releases read.
SHIPPED = Path(__file__).parents[1] / "tolerances"
DEFAULT_FOLDER = "tolerances"
Entry = dict[str, Any]


@dataclass(frozen=True)
class Conditions:
    """An entry applies where all of these are the same. Hardware and versions are what it is there to judge."""

    weights: str
    device: str
    precision: str
    executor: str
    algorithms: str
    batch: str
    inputs: str
    freeze_norm: bool


class Place(NamedTuple):
    check: str  # its key
    layer: str  # empty for a check of the whole run


class Lost(NamedTuple):
    error: float
    cause: str


def place_of(stage: str, check: str, tensor: str) -> Place:
    layers = {"layers": tensor.partition(": ")[0], "layer gradients": tensor.rpartition(".")[0] or WHOLE_MODEL}
    return Place(f"{stage}.{check}", layers.get("layers" if check in NODES.values() else check, ""))


@dataclass(frozen=True)
class Record:
    limits: Mapping[str, float] = field(default_factory=dict)  # by the keys of checks
    accepted: Mapping[Place, float] = field(default_factory=dict)  # limits, where a library's algorithm is the cause
    detail: str = ""  # in words: where they are from, or why there are none
    warning: str | None = None  # The user's own record is for nearly this run.
    is_for_other_weights: bool = False  # Then its limits hold only where the derived ones are not tighter.
    arithmetic: str = "fp32"  # of the runs that its limits are for


_AGAIN = "--record adds an entry for this run"
_ACCEPTED = {"check": str, "layer": str, "worst": float, "limit": float, "cause": str}
_MATCHED = {item.name: item.type for item in fields(Conditions)}


def file_name(model: str) -> str:
    return _as_file_name(_without_folders(model))


def _without_folders(model: str) -> str:
    """Records are committed. Two models of one name share a file, in which their weights tell them apart."""
    if model.startswith("hf:/"):
        return f"hf:{Path(model).name}"
    return model.rpartition("/")[2] if ".py:" in model.lower() else model


def _as_file_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name).strip("._") + ".toml"


def find(models: list[str], conditions: Conditions, folder: str | None) -> Record:
    """`models` are the names that one model's record may have."""
    found = [
        (path, entry, {key for key, value in asdict(conditions).items() if entry[key] != value})
        for model in models
        for path in paths(model, folder)
        for entry in read(path)
    ]
    accepted: dict[Place, float] = {}
    for _, entry, differing in found:  # Every executor calls the same library.
        for row in entry.get("accepted", ()) if differing <= {"executor"} else ():
            place = Place(row["check"], row["layer"])
            accepted[place] = max(row["limit"], accepted.get(place, 0.0))
    # A user's own record goes on judging their model when they train it further.
    applying = [one for one in found if not one[2]]
    applying += [one for one in reversed(found) if one[2] == {"weights"} and one[0].parent != SHIPPED]
    if applying:
        path, entry, differing = applying[0]
        noted = entry.get("measured", {})
        made = ", ".join(str(noted[key]) for key in ("date", "hardware") if key in noted)
        detail = f"from {_shown(path)} ({made}, torch {noted.get('torch', 'unknown')})"
        note = f"{_shown(path)} is for other weights, so the tighter of its limit and the derived one holds. {_AGAIN}"
        arithmetic = conditions.precision.removeprefix("stored-")
        return Record(_limits_of(entry), accepted, detail, note if differing else None, bool(differing), arithmetic)
    reasons, warning = [], None
    for path in dict.fromkeys(path for path, *_ in found):
        _, entry, differing = min((one for one in found if one[0] == path), key=lambda one: len(one[2]))
        other = (
            "other weights" if key == "weights" else f"{key} {str(entry[key]).lower()}" for key in sorted(differing)
        )
        reasons.append(f"{_shown(path)} is for {' and '.join(other)}")
        if path.parent != SHIPPED and differing <= {"weights", "batch", "inputs"}:
            warning = f"{reasons[-1]}, so it does not apply. {_AGAIN}"
    return Record({}, accepted, "; ".join(reasons) or f"there is no record of {models[0]}", warning)


def _shown(path: Path) -> str:
    return "the shipped record" if path.parent == SHIPPED else str(path)


def recorded_devices(model: str, folder: str | None = None) -> list[str]:
    return sorted({entry["device"] for path in paths(model, folder) for entry in read(path)})


def new_entry(conditions: Conditions, worst: dict[str, float], measured: dict[str, Any]) -> Entry:
    entry: Entry = asdict(conditions) | {"measured": measured}
    for key, error in worst.items():
        stage, kind = key.split(".")
        limit = limits.of(kind, conditions.precision).clamped(DERIVED.times * error)
        entry.setdefault(stage, {})[kind] = {"worst": float(f"{error:.1e}"), "limit": float(f"{limit:.1e}")}
    return entry


def accepted_limits(losses: Mapping[Place, Lost]) -> dict[Place, float]:
    return {place: float(f"{min(LIBRARY.times * lost.error, _ceiling(place)):.1e}") for place, lost in losses.items()}


def accepting(entry: Entry, losses: Mapping[Place, Lost]) -> Entry:
    allowed = accepted_limits(losses)
    rows = [
        place._asdict() | {"worst": float(f"{error:.1e}"), "limit": allowed[place], "cause": cause}
        for place, (error, cause) in losses.items()
    ]
    return entry | {"accepted": rows} if rows else entry


def _ceiling(place: Place) -> float:
    return (LIBRARY.most or 0.0) * (1 if place.layer else 10)


def add(model: str, entry: Entry, folder: str | None) -> Path:
    """Add or replace one entry, and keep the others and all comments."""
    from tomlkit.exceptions import TOMLKitError

    from zoo.validate.policy import record_text

    path = Path(folder or DEFAULT_FOLDER).expanduser() / file_name(model)
    path.parent.mkdir(parents=True, exist_ok=True)
    path = _existing(path) or path
    with atomic.staging(path) as staged, atomic.locked(path.parent):
        entries = read(path) if path.exists() else []
        name = _without_folders(model)
        text = path.read_text(encoding="utf-8-sig") if path.exists() else record_text.heading(name)
        index = next((at for at, old in enumerate(entries) if all(old[key] == entry[key] for key in _MATCHED)), None)
        if index is None:
            entries.append(entry)
        else:
            entry = entries[index] = {key: value for key, value in entries[index].items() if key != "accepted"} | entry
        version = VERSION if any(item.get("accepted") for item in entries) else 1
        try:
            (staged / path.name).write_text(record_text.with_entry(text, index, entry, version), encoding="utf-8")
            if read(staged / path.name) != entries:
                raise ValueError("it would not read back as meant")
        except (BadInput, ValueError, TOMLKitError) as error:
            raise BadInput(
                f"{path} is laid out in a way that zoo can't edit, and is left as it was ({brief(error)}). "
                "Record into another folder with --tolerances, and copy the entry over."
            ) from error
        atomic.publish(staged / path.name, path)
    return path


def read(path: Path) -> list[Entry]:
    try:
        record = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise BadInput(f"{path} is not valid UTF-8 TOML: {error}") from None
    if record.get("version") not in (1, VERSION):
        raise BadInput(f"{path} has version {record.get('version')!r}, and this zoo reads records of version 1 and 2")
    entries = record.get("entry", [])
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise BadInput(f"{path}: each entry must start with [[entry]]")
    _refuse_unknown(path, record, ("version", "model", "entry"))
    for entry in entries:
        _check_entry(path, entry)
    conditions = [tuple(entry[key] for key in _MATCHED) for entry in entries]
    if len(set(conditions)) < len(conditions):
        raise BadInput(f"{path}: two entries are for the same weights and settings. Remove one.")
    return entries


def _check_entry(path: Path, entry: Entry) -> None:
    _refuse_unknown(path, entry, (*_MATCHED, "measured", "accepted", *STAGES))
    _check_accepted(path, entry.get("accepted", []))
    for key, kind in _MATCHED.items():
        if type(entry.get(key)) is not kind:
            raise BadInput(f"{path}: an entry needs {key}, as {'true or false' if kind is bool else 'text in quotes'}")
        if kind is str:
            entry[key] = entry[key].strip().lower()
    _refuse_unknown(path, entry.get("measured", {}), None)
    for stage in STAGES:
        _refuse_unknown(path, entry.get(stage, {}), limits.END_TO_END)
        for kind, values in entry.get(stage, {}).items():
            _refuse_unknown(path, values, ("worst", "limit"))
            for key, value in ({"limit": None} | values).items():
                if type(value) not in (int, float) or not 0 <= value < math.inf:
                    raise BadInput(f"{path}: the {key} of {stage}.{kind} must be a finite number from 0, not {value!r}")


def _check_accepted(path: Path, rows: Any) -> None:
    if not isinstance(rows, list):
        raise BadInput(f"{path}: each accepted limit must start with [[entry.accepted]]")
    for row in rows:
        _refuse_unknown(path, row, tuple(_ACCEPTED))
        if any(type(row.get(key)) is not kind for key, kind in _ACCEPTED.items()):
            raise BadInput(f"{path}: each [[entry.accepted]] needs {', '.join(_ACCEPTED)}, as --record writes them")
        if not 0 <= row["limit"] <= (ceiling := _ceiling(Place(row["check"], row["layer"]))):
            raise BadInput(f"{path}: the accepted limit of {row['check']} must be from 0 to {ceiling:g}")


def _refuse_unknown(path: Path, table: Any, known: tuple[str, ...] | None) -> None:
    if not isinstance(table, dict):
        raise BadInput(f"{path}: {table!r} stands where a table should, such as {{ limit = 1e-4 }}")
    if known and (unknown := [key for key in table if key not in known]):
        raise BadInput(f"{path}: {unknown[0]!r} is not one of {', '.join(known)}")


def _limits_of(entry: Entry) -> dict[str, float]:
    return {f"{stage}.{kind}": values["limit"] for stage in STAGES for kind, values in entry.get(stage, {}).items()}


def paths(model: str, folder: str | None) -> list[Path]:
    own = Path(folder or DEFAULT_FOLDER).expanduser()
    if folder and own.exists() and not own.is_dir():
        raise BadInput(f"--tolerances takes the folder that holds {file_name(model)}, and {folder} is a file")
    names = dict.fromkeys((file_name(model), _as_file_name(model)))  # A stored record may be named after a whole path.
    return [path for place in (own, SHIPPED) for name in names if (path := _existing(place / name))]


def warn_of_missing(models: Iterable[list[str]], folder: str | None, strict: bool) -> str | None:
    """A folder that was named and holds nothing for a model may be mistyped. Returns what was said."""
    if not (message := missing_from(folder, models)):
        return None
    if strict:
        raise BadInput(f"{message}. With --strict, no other limits take the place of those asked for.")
    warn(told := f"{message}, so shipped or derived limits apply")
    return told


def missing_from(folder: str | None, models: Iterable[list[str]]) -> str | None:
    """Each model comes with all the names that its record may have, its own first."""
    if not folder:
        return None
    place = Path(folder).expanduser()
    if not place.exists():
        return f"--tolerances: there is no folder {folder}"
    absent = [
        names[0] for names in models if all(path.parent != place for name in names for path in paths(name, folder))
    ]
    return f"--tolerances: {folder} holds no {listing(list(map(file_name, absent)))}" if absent else None


def _existing(path: Path) -> Path | None:
    if path.is_file() or not path.parent.is_dir():
        return path if path.is_file() else None
    return next((other for other in sorted(path.parent.iterdir()) if other.name.lower() == path.name.lower()), None)
