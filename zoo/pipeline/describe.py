"""What `zoo inspect` and `zoo list` show, as plain data."""

from collections import Counter
from fnmatch import fnmatch
from typing import Any

from zoo.checkpoints import notes, parsing
from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.dtypes import DTYPES
from zoo.checkpoints.huggingface.configs import QUANTIZATION
from zoo.checkpoints.pickles.weights import WHOLE_FILE, SeveralSets
from zoo.checkpoints.table import GGUF
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput, warn
from zoo.models import sources
from zoo.pipeline.load import open_checkpoint
from zoo.progress import progress


def describe_source(source: str, key: str | None, quick: bool) -> dict[str, Any]:
    try:
        checkpoint = open_checkpoint(source, key=key)
    except SeveralSets as error:
        warn(f"{error} All of them are shown.")
        checkpoint = open_checkpoint(source, key=WHOLE_FILE)
    except BadInput:  # A GGUF file may hold only settings and a tokenizer.
        if not (path := sources.existing(source)).is_file() or parsing.file_format(path) != GGUF or key:
            raise
        with parsing.naming(path):
            checkpoint = parsing.read_file(path, None)
    with checkpoint:
        distinct = {tensor: name for name, tensor in checkpoint.items()}
        verified = checkpoint.checksummed and not quick
        if verified:
            _read_through(distinct)
        encoded, owners, undecodable = _encoded_weights(checkpoint)
        return {
            "format": checkpoint.format,
            "files": [str(path) for path in checkpoint.paths],
            "key": checkpoint.key,
            "other_sets": checkpoint.other_sets,
            "tensor_count": len(checkpoint),
            "values": sum(tensor.size for tensor in distinct),
            "bytes": sum(tensor.stored_bytes for tensor in distinct),
            "dtypes": dict(Counter(map(_stored_as, checkpoint.values()))),
            "ties": checkpoint.ties,
            "checksums_verified": verified,
            "provenance": checkpoint.provenance,
            "metadata": checkpoint.metadata,
            "other_entries": _other_entries(checkpoint),
            "skipped": checkpoint.skipped,
            "warnings": checkpoint.warnings,
            "encodings": _encodings(encoded),
            "undecodable": undecodable,
            "tensors": [
                _describe_tensor(name, tensor) | {"encoding": _encoding(owners.get(name, name), encoded)}
                for name, tensor in checkpoint.items()
            ],
        }


def describe_models(pattern: str) -> list[dict[str, Any]]:
    from zoo.models import pretrained, registry
    from zoo.validate.policy import records

    wildcard = pattern.lower() if set(pattern) & set("*?[") else f"*{pattern.lower()}*"
    return [
        {
            "name": record.name,
            "library": "zoo" if record.library == "factory" else record.library,
            "input_shape": record.input_shape,
            "public_weights": record.weights is not None,
            "cached": pretrained.is_cached(record),
            "recorded_on": records.recorded_devices(record.name),
            "aliases": [alias for alias in record.aliases if alias != record.name],
        }
        for record in registry.REGISTRY.values()
        if any(fnmatch(name.lower(), wildcard) for name in (record.name, *record.aliases))
    ]


def _read_through(tensors: dict[Tensor, str]) -> None:
    with progress("checking", sum(tensor.nbytes for tensor in tensors), in_bytes=True) as advance:
        for tensor, name in tensors.items():
            try:
                for chunk in tensor.stream():
                    advance(len(chunk))
            except BadInput as error:
                raise BadInput(f"{error} (tensor {name!r})") from error


def _encoded_weights(checkpoint: Checkpoint) -> tuple[dict[str, Tensor], dict[str, str], str | None]:
    """The weights that are stored as codes, the weight of each stored tensor, and why some can't be decoded."""
    encoded = {name: tensor for name, tensor in checkpoint.items() if tensor.coding or tensor.quantization}
    only_floats = all(tensor.dtype in ("float32", "float16", "bfloat16", "int64") for tensor in checkpoint.values())
    if only_floats and not any(key.endswith(QUANTIZATION) for key in checkpoint.metadata):
        return encoded, {}, None  # The decoders import NumPy, which takes longer than all the rest.
    from zoo.checkpoints.encodings.table import Undecodable, recognise

    try:
        found = recognise(checkpoint)
    except Undecodable as error:
        warn(f"{error}. The stored tensors are shown.")
        return encoded, {}, str(error)
    return encoded | found.weights, found.owners, None


def _encoding(name: str, encoded: dict[str, Tensor]) -> dict[str, Any] | None:
    if name not in encoded:
        return None
    return {"weight": name, "shape": encoded[name].shape, **_cost([encoded[name]])}


def _encodings(encoded: dict[str, Tensor]) -> list[dict[str, Any]]:
    by_name: dict[str, list[Tensor]] = {}
    for weight in dict.fromkeys(encoded.values()):
        by_name.setdefault(_cost([weight])["name"], []).append(weight)
    return [{**_cost(weights), "weights": len(weights)} for weights in by_name.values()]


def _cost(weights: list[Tensor]) -> dict[str, Any]:
    """Of weights in one encoding. `bits` is the width of a code, and `bits_per_weight` counts the scales too."""
    first = weights[0]
    name, bits = (
        (first.coding.encoding.name, first.coding.encoding.bits)
        if first.coding
        else (first.dtype, 8 * DTYPES[first.dtype].size)
    )
    scalings = [weight.quantization for weight in weights if weight.quantization]
    stored = sum(weight.stored_bytes for weight in weights) + sum(
        scaling.scale.nbytes + scaling.zero_point.nbytes for scaling in scalings
    )
    return {
        "name": name,
        "bits": bits,
        "bits_per_weight": round(8 * stored / max(1, sum(weight.size for weight in weights)), 4),
    }


def _stored_as(tensor: Tensor) -> str:
    return tensor.coding.encoding.name if tensor.coding else tensor.dtype


def _other_entries(checkpoint: Checkpoint) -> dict[str, Any]:
    return {key: notes.describe(entry) for key, entry in checkpoint.entries.items() if key not in checkpoint}


def _describe_tensor(name: str, tensor: Tensor) -> dict[str, Any]:
    described: dict[str, Any] = {"name": name, "dtype": tensor.dtype, "shape": tensor.shape, "quantization": None}
    if scaling := tensor.quantization:
        scale, zero_point = scaling.scale.numpy().tolist(), scaling.zero_point.numpy().tolist()
        described["quantization"] = {"axis": scaling.axis, "scale": scale, "zero_point": zero_point}
    return described
