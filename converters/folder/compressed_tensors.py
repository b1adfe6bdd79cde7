"""Four-bit weights as the library compressed-tensors stores them."""

import numpy as np

from zoo.checkpoints import arrays
from zoo.checkpoints.huggingface.configs import Config
from zoo.checkpoints.tensor import Tensor
from zoo.converters.weights import cast, int4_weights


def tensors(rows: np.ndarray, shape: tuple[int, ...], dtype: str) -> dict[str, Tensor]:
    codes, scales = int4_weights.Packed.of(rows, shape[1])
    return {
        "_packed": arrays.from_array(codes.reshape(shape[0], -1).view("<i4")),
        "_scale": cast.cast_tensor("a scale", arrays.from_array(scales), dtype),
        "_shape": arrays.from_array(np.array(shape, np.int64)),
    }


def scheme(ignored: list[str]) -> Config:
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": int4_weights.RUN}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "format": "pack-quantized", "weights": weights}},
        "ignore": ignored,
    }
