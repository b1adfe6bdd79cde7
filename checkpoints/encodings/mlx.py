"""MLX: codes in uint32 beside `scales`, and for affine groups `biases`."""

from collections.abc import Mapping
from typing import Any

from zoo.checkpoints.encodings import rows, scaled_floats
from zoo.checkpoints.encodings.base import Stored
from zoo.checkpoints.encodings.grid import Grid, integers
from zoo.checkpoints.io.streams import viewed
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput


def read(stored: Stored, layer: str) -> tuple[str, Tensor] | None:
    name = layer + "weight"
    if stored.method != "mlx" or name not in stored.tensors or stored.tensors[name].dtype != "uint32":
        return None
    packed, scale = stored.take(name), stored.take(layer + "scales")
    settings = _settings(stored, layer.removesuffix("."))
    bits, length, mode = settings["bits"], settings["group_size"], settings.get("mode", "affine")
    if packed.shape[-1] * 32 != scale.shape[-1] * length * bits:
        raise BadInput(
            f"codes of shape {packed.shape} and scales of shape {scale.shape} are not {bits} bits in groups of {length}"
        )
    block = rows.along_rows(packed.shape, length)
    if mode == "affine":
        offset = stored.take(layer + "biases")
        values = rows.scaled(rows.unpacked(packed, bits), scale, block, offset=offset)
        return name, rows.coded(values, Grid(f"mlx-int{bits}", bits, integers(bits), block), packed, scale, offset)
    if (mode, bits) == ("mxfp8", 8):
        return name, scaled_floats.fp8(viewed(rows.as_bytes(packed), dtype="float8_e4m3fn"), scale, block)
    if (mode, bits) in (("mxfp4", 4), ("nvfp4", 4)):
        scale = viewed(scale, dtype="float8_e4m3fn") if mode == "nvfp4" else scale
        return name, scaled_floats.fp4(packed, scale, length=length)
    raise BadInput(f"zoo does not know MLX's mode {mode!r}")


def _settings(stored: Stored, path: str) -> Mapping[str, Any]:
    """A layer may have its own. Shapes can't check them: 8 bits in groups of 32 look like 4 in groups of 64."""
    if isinstance(own := stored.config.get(path), dict):
        return own
    renamed = [  # The file's names may have lost a prefix, or gained one.
        own
        for key, own in stored.config.items()
        if isinstance(own, dict)
        and (key.endswith(f".{path}") or path.endswith(f".{key}"))
        and f"{key}.scales" not in stored.tensors
    ]
    if any(own != renamed[0] for own in renamed):
        raise BadInput("its config has several settings that may be this layer's")
    return renamed[0] if renamed else stored.config
