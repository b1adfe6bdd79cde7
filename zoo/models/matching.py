"""Renames a checkpoint's entries to a module's. Nothing may be missing, left over or of another shape."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.digest import fingerprint
from zoo.checkpoints.dtypes import is_float
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput

_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_RENAMES = (
    (re.compile(r"parametrizations\.(\w+)\.original0$"), r"\1_g"),  # weight norm
    (re.compile(r"parametrizations\.(\w+)\.original1$"), r"\1_v"),
    (re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12])\."), r"\1\2."),  # torchvision's published DenseNets
    (re.compile(r"LayerNorm\.gamma$"), "LayerNorm.weight"),  # the first BERT files
    (re.compile(r"LayerNorm\.beta$"), "LayerNorm.bias"),
)
COUNTER = "num_batches_tracked"


class Mismatch(BadInput):
    """The file is readable, and does not hold this model's weights."""

    class_count: int | None = None  # set where another head is the only difference


def canonical(name: str) -> str:
    name = ".".join(part for part in name.split(".") if part not in _WRAPPERS)
    for pattern, replacement in _RENAMES:
        name = pattern.sub(replacement, name)
    return name


def pair_names(given: Iterable[str], wanted: Iterable[str]) -> dict[str, str]:
    """Wanted name to given name, for those that are equal but for wrappers."""
    given, wanted = list(given), list(wanted)
    exact = {name: name for name in set(given) & set(wanted)}
    left, right = _by_canonical(given), _by_canonical(wanted)
    readings = [exact | {right[key]: left[key] for key in left if key in right}]
    if prefix := _best_prefix(left, right):
        readings.append({name: left[prefix + key] for key, name in right.items() if prefix + key in left})
    if prefix := _best_prefix(right, left):
        readings.append({right[prefix + key]: name for key, name in left.items() if prefix + key in right})
    return max(readings, key=len)


def match(checkpoint: Checkpoint, model: Checkpoint, unsaved: Collection[str] = ()) -> tuple[Checkpoint, list[str]]:
    """The checkpoint under the model's names, and notes. `unsaved` are the buffers that the model makes itself."""
    pairs = pair_names(checkpoint.entries, [*model.entries, *unsaved])
    entries = {name: checkpoint.entries[pairs[name]] for name in model.entries if name in pairs}
    notes = []
    if remade := [pairs[name] for name in unsaved if name in pairs]:
        notes.append(f"left out buffers that the model makes itself: {listing(remade)}")
    for group in model.ties:
        present = [name for name in group if isinstance(entries.get(name), Tensor)]
        if len({entries[name] for name in present}) > 1 and len({fingerprint(entries[name]) for name in present}) > 1:
            raise Mismatch(f"{listing(present)} are one tensor in the model, and differ in the file")
        entries |= {name: entries[present[0]] for name in group if present}
    if counters := [name for name in model.entries if name not in entries and name.endswith(COUNTER)]:
        entries |= {name: Tensor.of_bytes("int64", (), bytes(8)) for name in counters}
        notes.append(f"the file has no {COUNTER}, so {len(counters)} batch-norm counters start at 0")
    used = set(pairs.values())
    _refuse_differences(entries, model, [name for name in checkpoint.entries if name not in used])
    ordered = {name: entries[name] for name in model.entries}
    return replace(checkpoint, entries=ordered, module_metadata=model.module_metadata, warnings=[]), notes


def _by_canonical(names: list[str]) -> dict[str, str]:
    """Names that would collide keep their wrappers."""
    keys = [canonical(name) for name in names]
    counts = Counter(keys)
    return {key if counts[key] == 1 else name: name for key, name in zip(keys, names, strict=True)}


def _best_prefix(longer: Collection[str], shorter: Collection[str]) -> str:
    votes = Counter(
        name[: dot.end()] for name in longer for dot in re.finditer(r"\.", name) if name[dot.end() :] in shorter
    )
    return votes.most_common(1)[0][0] if votes else ""


def _refuse_differences(entries: dict[str, Any], model: Checkpoint, extra: list[str]) -> None:
    missing = [name for name in model.entries if name not in entries]
    both = [(name, entry, model[name]) for name, entry in entries.items() if name in model]
    mistyped = [name for name, entry, own in both if not isinstance(entry, Tensor) or _holds(entry) < _holds(own)]
    mistyped += [name for name, entry, own in both if name not in mistyped and _holds(entry) == 2 > _holds(own)]
    misshapen = {name: (entry.shape, own.shape) for name, entry, own in both if name not in mistyped}
    misshapen = {name: shapes for name, shapes in misshapen.items() if shapes[0] != shapes[1]}
    found = {
        "missing from the file": missing,
        "not in the model": extra,
        "of another shape": [f"{name} (file {given}, model {own})" for name, (given, own) in misshapen.items()],
        "of a type that the model can't take": mistyped,
    }
    if not any(found.values()):
        return
    error = Mismatch("".join(f"\n  {what}: {listing(names)}" for what, names in found.items() if names))
    counts = {given[:1] for given, own in misshapen.values()}
    same_inputs = all(len(given) == len(own) and given[1:] == own[1:] for given, own in misshapen.values())
    if len(counts) == 1 and same_inputs and not (missing or extra or mistyped):
        error.class_count = counts.pop()[0]
    raise error


def _holds(tensor: Tensor) -> int:
    """0 for integers, 1 for reals, 2 for complex numbers. Plain integers in a real's place are codes with no scale."""
    return 2 if tensor.dtype.startswith("complex") else int(is_float(tensor.dtype) or bool(tensor.quantization))
