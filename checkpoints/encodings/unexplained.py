"""What comes with weights of a known scheme and may change their meaning: settings, and other tensors."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from zoo.checkpoints.checkpoint import listing

_NOT_APPLIED = re.compile(r"\w*(rotat|hadamard)\w*|(\w+_)?transforms?(_\w+)?|moe_sparsity_config", re.I)
# A layer's own, whatever its weight is. Routers of experts have the last two.
_OF_ANY_LAYER = ("bias", "_extra_state", "e_score_correction_bias", "expert_bias")
_ON_THE_WAY_IN = re.compile(r"(^|\.)scales$|smooth\w*scale|pre_quant|hadamard|(^|\.)had_K$")


def setting(config: Mapping[str, Any]) -> str | None:
    """One that is on, at any depth. `meta` only records how the quantizer ran."""
    for key, value in config.items():
        if value and _NOT_APPLIED.fullmatch(key):
            return key
        if key != "meta" and isinstance(value, dict) and (inner := setting(value)):
            return inner
    return None


def tensors(rest: Collection[str], decoded: Collection[str]) -> str | None:
    """In words. `rest` names the tensors that no scheme took."""
    layers = {name.removesuffix("weight"): name for name in decoded if name.rpartition(".")[2] == "weight"}
    # A module of experts has several weights, such as gate_up_proj, and names the parts of each after it.
    layers |= {name + mark: name for name in decoded if name.rpartition(".")[2] != "weight" for mark in "._"}
    for name in rest:
        for end in [mark.end() for mark in re.finditer(r"[._]", name)] + [0] * ("." not in name):
            if name[:end] in layers and name[end:] not in _OF_ANY_LAYER:
                return f"{name} is beside the quantized {layers[name[:end]]}, and may change what it means"
    if decoded and (scales := list(filter(_ON_THE_WAY_IN.search, rest))):
        return f"{listing(scales)} may scale or rotate what a quantized layer takes"
    return None
