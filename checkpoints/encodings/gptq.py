"""GPTQ: `qweight`, `qzeros` and `scales`, all stored as [inputs, outputs], with the codes packed along the inputs."""

import re

import numpy as np

from zoo.checkpoints.encodings import gptq_zeros, rows
from zoo.checkpoints.encodings.base import Stored
from zoo.checkpoints.encodings.grid import Grid, integers
from zoo.checkpoints.io.strided import transposed
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput

# GPTQModel packs a table of tokens as if the tokens were a layer's inputs.
_TOKEN_TABLE = re.compile(r"(^|\.)(embed_tokens\w*|embed_in|wte|(\w+_)?embeddings?)\.$")


def read(stored: Stored, layer: str) -> tuple[str, Tensor] | None:
    if stored.method != "gptq":
        return None
    config, layout = stored.config, _layout(stored)
    packed, packed_zeros, scales = take_parts(stored, layer)
    groups, (count, outputs) = stored.maybe(layer + "g_idx"), scales.shape
    bits = _bits(stored, packed_zeros, outputs)
    codes = rows.unpacked(transposed(packed), bits, None if groups is None else groups.size)
    inputs = codes.shape[1]
    if -(-inputs * bits // 32) != packed.shape[0]:
        raise BadInput(f"codes of shape {packed.shape} do not fit {inputs} inputs of {bits} bits")
    if layout == "gptq":
        zeros = gptq_zeros.restored(packed_zeros, bits, outputs, config)
    else:
        zeros = rows.unpacked(packed_zeros, bits, outputs)
    if groups is None and config.get("desc_act") and not config.get("static_groups") and count > 1:
        raise BadInput(f"the config says that the groups are shuffled, and {layer}g_idx is missing")
    size = group_size(stored, inputs, count, is_listed=groups is not None)
    shuffled = None if groups is None or np.array_equal(groups.numpy(), np.arange(inputs) // size) else groups
    values = rows.scaled(codes, transposed(scales), (1, size), transposed(zeros), groups=shuffled)
    grid = Grid(f"gptq-int{bits}", bits, integers(bits), (1, size if shuffled is None else inputs))
    weight = rows.coded(values, grid, packed, packed_zeros, scales, groups)
    is_table = _TOKEN_TABLE.search(layer) and gptq_zeros.gptqmodel_version(config) is not None
    return layer + "weight", rows.transposed(weight) if is_table or stored.is_conv1d(layer) else weight


def take_parts(stored: Stored, layer: str) -> tuple[Tensor, Tensor, Tensor]:
    packed, zeros, scales = (stored.take(layer + part) for part in ("qweight", "qzeros", "scales"))
    if {packed.dtype, zeros.dtype} != {"int32"} or {len(part.shape) for part in (packed, zeros, scales)} != {2}:
        raise BadInput(f"its codes are {packed.dtype} of shape {packed.shape}, not a matrix of int32")
    return packed, zeros, scales


def group_size(stored: Stored, inputs: int, count: int, is_listed: bool = False) -> int:
    size: int = stored.config.get("group_size", stored.config.get("q_group_size", -1))
    if size > 0 and -(-inputs // size) == count:
        return size
    if not is_listed and inputs % count:  # A config may give some layers a size of their own.
        raise BadInput(f"{count} groups of the config's size {size} do not fit {inputs} inputs")
    return -(-inputs // count)


def _layout(stored: Stored) -> str:
    layouts = {"marlin"} if stored.config.get("is_marlin_format") else stored.layouts("checkpoint_format", "format")
    if layouts not in (set(), {"gptq"}, {"gptq_v2"}):
        raise BadInput(
            f"zoo knows GPTQ's layouts gptq and gptq_v2, one to a model, not {' with '.join(sorted(layouts))}"
        )
    return layouts.pop() if layouts else "gptq"


def _bits(stored: Stored, zeros: Tensor, outputs: int) -> int:
    """`dynamic` may give a layer other bits. The width of its zero points shows which."""
    stated = {settings.get("bits") for settings in stored.with_overrides()}
    fitting = [bits for bits in range(2, 9) if bits in stated and -(-outputs * bits // 32) == zeros.shape[1]]
    if len(fitting) != 1:
        bits = stored.config.get("bits")
        raise BadInput(f"zero points of shape {zeros.shape} do not fit {outputs} outputs of {bits} bits")
    if fitting[0] in (5, 6, 7):
        raise BadInput(f"zoo does not know the bit planes in which GPTQModel packs {fitting[0]} bits")
    return fitting[0]
