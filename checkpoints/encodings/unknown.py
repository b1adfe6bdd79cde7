"""Notices codes of a scheme that zoo does not know, which must not be taken for numbers."""

import re
from collections.abc import Mapping

from zoo.checkpoints.checkpoint import listing
from zoo.checkpoints.dtypes import FP4_PAIRS, is_float
from zoo.checkpoints.tensor import Tensor

_CODE_TYPES = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "float8_e4", "float8_e5", FP4_PAIRS)
_SCALE_WORD = re.compile(
    r"(?:^|[._/])(?:[qw]?(?:scal(?:es?|ers?|ing)|zeros?|zp|offsets?|deltas?|steps?|mins?|maxs?)|a(?:bs)?max|scb|alphas?"
    r"|codebooks?|centroids|lut|lookup|palette|qparams|quant_(?:map|state)|exponents?|s[uv]h?|sf)(?![a-z])"
    r"(?:_?(?:inv|points?|factors?|table|\d))*",
    re.I,
)
_NO_CODES = re.compile(r"mask|position|(^|_)ids?$|(^|\.)bias$|_extra_state|rng|g_idx$|shape$", re.I)
_NO_SCALES = re.compile(r"(bias|weight|kernel|embed\w*|running_\w+|inv_freq)$|(input|output|act)\w*scale|_extra_state")
_CODES_BY_NAME = re.compile(r"(^|\.)(qweight|W_q|trellis)$|(weight_packed|_qdata|_quantized)$|\.vars\.\d+$")
_CODE_WORD = re.compile(r"(^|_)([qw]|qw|qs|codes?|packed|quant[a-z]*|q?data|q?weights?|kernel|u?int\d)($|_)", re.I)
_WEIGHT = re.compile(r"(^|\.)(weight|kernel)$")


def undecoded(tensors: Mapping[str, Tensor], is_quantized: bool) -> str | None:
    """What looks like codes, in words. `is_quantized`: a config, or another weight, says that the model is."""
    plain = {name: tensor for name, tensor in tensors.items() if not (tensor.quantization or tensor.coding)}
    scales = [name for name in plain if _SCALE_WORD.search(_leaf(name)) or _SCALE_WORD.match(name)]
    owners: dict[str, list[str]] = {}
    for name in scales:
        stem = _SCALE_WORD.sub("", name).strip("._/")
        for owner in {_layer(name), stem} - {""}:
            owners.setdefault(owner, []).append(name)
    loose = [name for name in scales if not _layer(name)]
    floats = _floats_by_layer(plain)
    for name, tensor in plain.items():
        if not tensor.dtype.startswith(_CODE_TYPES) or tensor.size < 2 or _NO_CODES.search(name):
            continue
        if _SCALE_WORD.search(_leaf(name)):
            continue
        starts = [name[: mark.start()] for mark in re.finditer(r"[._]|$", name) if mark.start() >= len(_layer(name))]
        beside = [scale for start in starts for scale in owners.get(start, ())]
        is_matrix = len(tensor.shape) > 1
        if is_matrix and not _layer(name):
            beside += loose
        if is_matrix and not beside and _CODE_WORD.search(_leaf(name)):  # Its scales may have any name.
            beside = [other for other in floats.get(_own_layer(name), ()) if plain[other].size < tensor.size]
        seen = f"{name} is {tensor.dtype} of shape {tensor.shape}"
        if beside:
            return f"{seen} beside {listing(list(dict.fromkeys(beside)))}, like codes with their scales"
        expected = _WEIGHT.search(name) and (is_quantized or not is_float(tensor.dtype))
        if tensor.dtype == FP4_PAIRS or (is_matrix and (expected or _CODES_BY_NAME.search(name))):
            return f"{seen}, like codes, and no scales are found for it"
    if orphans := [name for name in scales if name.endswith(("weight_scale_inv", ".absmax", ".qzeros"))]:
        return f"{listing(orphans)} look like scales, and no codes are found for them"
    return None


def _floats_by_layer(tensors: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """What could be a scale: in the layer itself, or in a part of it such as its quantizer."""
    found: dict[str, list[str]] = {}
    for name, tensor in tensors.items():
        if is_float(tensor.dtype) and not _NO_SCALES.search(name):
            for layer in {_layer(name), _layer(_layer(name))} - {""}:
                found.setdefault(layer, []).append(name)
    return found


def _own_layer(name: str) -> str:
    """Past the attributes that a tensor subclass is flattened into, as in fc.weight._data._data."""
    return _layer(re.sub(r"(\._\w+)+$", "", name))


def _layer(name: str) -> str:
    return name.rpartition(".")[0]


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]
