"""AWQ: GPTQ's three tensors, with the codes packed along the outputs and the zero points as they are."""

import numpy as np

from zoo.checkpoints.encodings import gptq, rows
from zoo.checkpoints.encodings.base import Stored
from zoo.checkpoints.encodings.grid import Grid, integers
from zoo.checkpoints.io.streams import viewed
from zoo.checkpoints.io.strided import transposed
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput

_SHIFTS = 4 * np.argsort([0, 2, 4, 6, 1, 3, 5, 7]).astype(np.int32)[:, None]  # of the eight outputs in a word
# In NeoX, Falcon, Bloom, MPT, GPT-J and StarCoder these take the activation, which AWQ wraps to divide by `scales`.
_AFTER_ACTIVATION = ("dense_4h_to_h", "down_proj", "fc_out", "c_proj")
_ACTIVATIONS = ("act", "gelu_impl")


def read(stored: Stored, layer: str) -> tuple[str, Tensor] | None:
    if stored.method != "awq":
        return None
    _check_layout(stored)
    packed, zeros, scales = gptq.take_parts(stored, layer)
    size = gptq.group_size(stored, packed.shape[0], scales.shape[0])
    values = rows.scaled(_outputs_first(packed), transposed(scales), (1, size), _outputs_first(zeros))
    if divisors := _activation_scales(stored, layer, values.shape[1]):
        factors = divisors.numpy().astype(np.float32)
        values = rows.by_rows(values, "float32", values.shape[1], lambda batch: batch / factors)
    weight = rows.coded(values, Grid("awq-int4", 4, integers(4), (1, size)), packed, zeros, scales, divisors)
    return layer + "weight", rows.transposed(weight) if stored.is_conv1d(layer) else weight


def _check_layout(stored: Stored) -> None:
    layouts = {name.rpartition(".")[2] for name in stored.layouts("version", "format", "checkpoint_format")} or {"gemm"}
    if "llm" in str(stored.config.get("backend")).lower():
        layouts = {"llm-awq"}
    bits = {settings.get("bits", settings.get("w_bit", 4)) for settings in stored.with_overrides()}
    if layouts != {"gemm"} or bits != {4}:
        width, layout = min(bits - {4} or bits), min(layouts - {"gemm"} or layouts)
        raise BadInput(f"zoo knows AWQ's 4-bit GEMM layout, not {width}-bit {layout!r}")


def _outputs_first(words: Tensor) -> Tensor:
    """Turning the words is an eighth of the work of turning their codes."""
    height, width = words.shape
    codes = rows.by_rows(transposed(words), "uint8", 8 * height, lambda batch: batch[:, None] >> _SHIFTS & 15)
    return viewed(codes, (8 * width, height))


def _activation_scales(stored: Stored, layer: str, inputs: int) -> Tensor | None:
    """The stock model has no such division, so it goes into the weight's columns."""
    parent, dot, own = layer.removesuffix(".").rpartition(".")
    for name in (f"{parent}{dot}{activation}.scales" for activation in _ACTIVATIONS):
        if own in _AFTER_ACTIVATION and (scales := stored.maybe(name)):
            if scales.shape != (inputs,) or not (scales.numpy().astype(np.float32) > 0).all():
                raise BadInput(f"{name} is not one positive scale for each of its {inputs} inputs")
            return scales
    return None
