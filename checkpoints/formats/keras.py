"""Keras's three forms: the `.keras` zip, `.weights.h5`, and the legacy HDF5 file. Kernels keep Keras's layout."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.formats import hdf5
from zoo.checkpoints.io import json_text
from zoo.checkpoints.io.paths import beside
from zoo.checkpoints.io.regions import FileRegion
from zoo.checkpoints.io.zips import Archive
from zoo.checkpoints.pickles.weights import WHOLE_FILE
from zoo.errors import BadInput

_WEIGHTS, _CONFIG = "model.weights.h5", "config.json"
_TRAINING_STATE = re.compile(r"(optimizer|optimizer_weights|_?metrics|_compile_metrics|_loss_tracker)(/|$)")
_SHARD = re.compile(r".*_\d{5}\.weights\.h5", re.I)
# For a class, its variables in the order in which they are stored.
_VARIABLES = {
    r"Dense|EinsumDense|(Depthwise)?Conv\dD(Transpose)?": ("kernel", "bias"),
    r"SeparableConv\dD": ("depthwise_kernel", "pointwise_kernel", "bias"),
    r"BatchNormalization": ("gamma", "beta", "moving_mean", "moving_variance"),
    r"(Layer|Group)Normalization": ("gamma", "beta"),
    r"RMSNormalization": ("scale",),
    r"Normalization": ("mean", "variance", "count"),
    r"Embedding": ("embeddings",),
    r"PReLU": ("alpha",),
    r"(LSTM|GRU|SimpleRNN)Cell": ("kernel", "recurrent_kernel", "bias"),
}
_SWITCHES = {"bias": "use_bias", "gamma": "scale", "beta": "center"}
_INNER_CLASSES = {"cell": "LSTMCell", "dense": "EinsumDense"}  # by how the attribute that holds an inner layer ends
Layers = dict[str, tuple[str, dict[str, Any]]]  # for a group's path, the layer's class and settings


def read(region: FileRegion, key: str | None) -> Checkpoint:
    checkpoint = _read(region, key, {})
    if _SHARD.fullmatch(str(region.file.name)):
        checkpoint.warnings.append("by its name it is one shard of a Keras model, and holds only some of the weights")
    return checkpoint


def read_shards(index: Path, listed: dict[str, str | list[str]]) -> Checkpoint:
    """What `save_weights(max_shard_size=...)` writes. Its index lists the files of each group of variables."""
    weight_map = {path: [names] if isinstance(names, str) else names for path, names in listed.items()}
    whole, groups = Checkpoint({}), dict[str, set[str]]()
    with ExitStack() as opened:
        for name in dict.fromkeys(name for names in weight_map.values() for name in names):
            file = opened.enter_context(open(beside(index, name, "shard"), "rb"))
            shard = opened.enter_context(_read(FileRegion(file), None, {}))
            if not whole.entries.keys().isdisjoint(shard.entries):
                raise BadInput(f"{name} holds variables of another shard: the files are not from one save")
            whole.absorb(shard)
            whole.files.append(file)
            whole.entries |= shard.entries
            whole.metadata |= shard.metadata
            groups[name] = {variable.rpartition(".")[0] for variable in shard}
        for path, names in weight_map.items():
            group = path.strip("/").replace("/", ".")
            if not _TRAINING_STATE.match(path.lstrip("/")) and not any(group in groups[name] for name in names):
                raise BadInput(f"the index puts {path} in {listing(names)}, which does not hold it")
        opened.pop_all()
    return whole


def read_archive(archive: Archive, key: str | None) -> Checkpoint | None:
    """None for a zip that only wraps a file of weights."""
    root = min((name for name in archive.infos if name.endswith(_WEIGHTS)), key=len).removesuffix(_WEIGHTS)
    if root + _CONFIG not in archive.infos:
        return None
    layers = dict(_layers("", json_text.loads(archive.read(root + _CONFIG), _CONFIG)))
    region = archive.member(root + _WEIGHTS).whole()
    with ExitStack() as on_failure:
        spooled = [on_failure.enter_context(region.file)] if region.file is not archive.region.file else []
        checkpoint = _read(region, key, layers)
        on_failure.pop_all()
    checkpoint.unpacked += spooled
    checkpoint.skip(
        [name for name in archive.infos if name.removeprefix(root) not in (_WEIGHTS, _CONFIG, "metadata.json")]
    )
    checkpoint.checksummed = True
    return checkpoint


def _read(region: FileRegion, key: str | None, layers: Layers) -> Checkpoint:
    tree = hdf5.read_tree(region)
    checkpoint = Checkpoint({}, unpacked=tree.unpacked, key=key if key == WHOLE_FILE else None)
    legacy = next((path for path in ("model_weights", "") if "layer_names" in tree.attributes.get(path, ())), None)
    is_keras = legacy is not None or any(path.rpartition("/")[2] == "vars" for path in tree.attributes)
    training = [path for path in tree.tensors if is_keras and key != WHOLE_FILE and _TRAINING_STATE.match(path)]
    names = dict(_names_in_config(tree, layers) if legacy is None else _legacy_names(tree, legacy))
    uses, left_out = Counter(names.values()), set(training)
    for path in dict.fromkeys([*names, *tree.tensors]):
        name = names[path] if path in names and uses[names[path]] == 1 else path.replace("/", ".")
        if name in checkpoint.entries or path not in tree.tensors:
            checkpoint.close()
            raise BadInput(f"the dataset {path} is {'named twice' if path in tree.tensors else 'listed, and missing'}")
        if path not in left_out:
            checkpoint.entries[name] = tree.tensors[path]
    checkpoint.format = "keras" if is_keras else "hdf5"
    if is_keras:
        checkpoint.metadata["framework"] = "keras"
    checkpoint.skip(list(dict.fromkeys(path.partition("/")[0] for path in training)) + tree.skipped)
    return checkpoint


def _legacy_names(tree: hdf5.Tree, top: str) -> Iterator[tuple[str, str]]:
    for layer in tree.attributes[top]["layer_names"] or ():
        group = f"{top}/{layer}".lstrip("/")
        if group not in tree.attributes:
            raise BadInput(f"the layer {layer!r} is listed, and missing")
        for weight in tree.attributes[group].get("weight_names") or ():
            # It starts with the names of the models around the layer, and TensorFlow ends it in :0.
            inner = f"/{weight.removesuffix(':0')}".split(f"/{layer}/", 1)[-1].lstrip("/")
            yield f"{group}/{weight}", f"{layer}/{inner}".replace("/", ".")


def _layers(path: str, model: dict[str, Any]) -> Iterator[tuple[str, tuple[str, dict[str, Any]]]]:
    """A model stores each layer under its class in snake case, and numbers the second and later ones."""
    seen: Counter[str] = Counter()
    for layer in model.get("config", {}).get("layers") or ():
        kind = str(layer.get("class_name", "")).rpartition(">")[2]
        snake = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", kind).lower()
        group = f"{path}layers/{snake}" + (f"_{seen[snake]}" if seen[snake] else "")
        seen[snake] += 1
        yield group, (kind, layer.get("config", {}))
        yield from _layers(f"{group}/", layer)
        if kind == "TimeDistributed" and isinstance(inner := layer.get("config", {}).get("layer"), dict):
            yield f"{group}/layer", (str(inner.get("class_name")), inner.get("config", {}))


def _names_in_config(tree: hdf5.Tree, layers: Layers) -> Iterator[tuple[str, str]]:
    """Where a class or its number of variables is not as expected, they keep their numbers."""
    counts = Counter(path.rpartition("/")[0] for path in tree.tensors)
    by_layer: dict[str, list[str]] = {}
    for group in (path.removesuffix("/vars") for path in counts if path.endswith("/vars")):
        steps = [group[: slash.start()] for slash in re.finditer("/|$", group)]
        if owner := next((step for step in reversed(steps) if step in layers), None):
            by_layer.setdefault(owner, []).append(group)
    for owner, (kind, settings) in layers.items():
        for group in by_layer.get(owner, ()):
            inner = _INNER_CLASSES.get(re.split("[/_]", group)[-1], "")
            known = next(
                (
                    names
                    for known, names in _VARIABLES.items()
                    if re.fullmatch(known, kind if group == owner else inner)
                ),
                (),
            )
            variables = [name for name in known if settings.get(_SWITCHES.get(name, ""), True)]
            paths = [f"{group}/vars/{index}" for index in range(counts[f"{group}/vars"])]
            if not all(path in tree.tensors for path in paths):
                continue
            if len(variables) != len(paths) or tree.tensors[paths[0]].dtype.endswith("int8"):
                variables = [f"vars.{index}" for index in range(len(paths))]
            prefix = ".".join(_layer_names(group, tree, layers))
            yield from ((path, f"{prefix}.{variable}") for path, variable in zip(paths, variables, strict=True))


def _layer_names(group: str, tree: hdf5.Tree, layers: Layers) -> Iterator[str]:
    for slash in re.finditer("/|$", group):
        step = group[: slash.start()]
        if step in layers or f"{step}/vars" in tree.attributes:
            stored = tree.attributes.get(f"{step}/vars", {}).get("name")
            yield str(stored or layers.get(step, ("", {}))[1].get("name") or step.rpartition("/")[2])
