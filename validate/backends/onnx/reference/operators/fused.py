"""What ONNX Runtime's optimizers make of several nodes, apart from attention."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from zoo.validate.backends.onnx.reference.operators.plain import gelu, group_norm, layer_norm, rms_norm, sigmoid
from zoo.validate.backends.onnx.reference.operators.windows import conv, max_pool

Array = np.ndarray
_SKIP_EPSILON = 1e-12
ACTIVATIONS: dict[str, Any] = {
    "": lambda x: x,
    "Relu": lambda x: np.maximum(x, 0),
    "Tanh": np.tanh,
    "Sigmoid": sigmoid,
    "LeakyRelu": lambda x, alpha=0.01: np.where(x < 0, alpha * x, x),
    "Clip": np.clip,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: np.clip(alpha * x + beta, 0, 1),
}


def added(*terms: Any) -> Array:
    return np.asarray(sum(term for term in terms if term is not None))


def fast_gelu(x: Array, bias: Array | None = None) -> Array:
    return gelu(added(x, bias), approximate="tanh")


def quick_gelu(x: Array, *, alpha: float = 1.702) -> Array:
    return np.asarray(x * sigmoid(alpha * x))


def bias_split_gelu(x: Array, bias: Array) -> Array:
    values, gate = np.split(x + bias, 2, -1)
    return np.asarray(values * gelu(gate))


def fused_conv(
    x: Array,
    w: Array,
    b: Any = None,
    z: Any = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **how: Any,
) -> Any:
    return ACTIVATIONS[activation](added(conv(x, w, b, **how), z), *activation_params)


def nhwc_conv(x: Array, w: Array, b: Any = None, **how: Any) -> Array:
    return np.moveaxis(conv(np.moveaxis(x, -1, 1), np.moveaxis(w, -1, 1), b, **how), 1, -1)


def nhwc_max_pool(x: Array, **how: Any) -> Array:
    return np.moveaxis(np.asarray(max_pool(np.moveaxis(x, -1, 1), results=1, **how)), 1, -1)


def gemm(
    a: Array, b: Array, c: Any = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Array:
    return added(alpha * ((a.T if transA else a) @ (b.T if transB else b)), None if c is None else beta * c)


def fused_gemm(*operands: Any, activation: str = "", **how: Any) -> Any:
    settings = {name: how.pop(key) for name in ("alpha", "beta") if (key := f"activation_{name}") in how}
    return ACTIVATIONS[activation](gemm(*operands, **how), **settings)


def fused_matmul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    def turned(x: Array, of_the_batch: int, of_the_matrix: int) -> Array:
        x = np.moveaxis(x, 0, -2) if of_the_batch else x
        return x.mT if of_the_matrix and x.ndim > 1 else x

    return np.asarray(alpha * (turned(a, transBatchA, transA) @ turned(b, transBatchB, transB)))


def skip_layer_norm(
    x: Array, skip: Array, scale: Array, shift: Any = None, bias: Any = None, *, epsilon: float = _SKIP_EPSILON
) -> tuple[Array, ...]:
    total = added(x, skip, bias)
    return *layer_norm(total, scale, shift, epsilon=epsilon), total


def skip_rms_norm(
    x: Array, skip: Array, scale: Array, bias: Any = None, *, epsilon: float = _SKIP_EPSILON
) -> tuple[Array, ...]:
    y, inverse = rms_norm(total := added(x, skip, bias), scale, epsilon=epsilon)
    return y, np.zeros_like(inverse), inverse, total


def nhwc_group_norm(
    x: Array, scale: Array, shift: Array, *, groups: int, activation: int, channels_last: int = 1, epsilon: float = 1e-5
) -> Array:
    axis = -1 if channels_last else 1
    y = np.moveaxis(group_norm(np.moveaxis(x, axis, 1), scale, shift, num_groups=groups, epsilon=epsilon), 1, axis)
    return y * sigmoid(y) if activation else y


def skip_group_norm(
    x: Array, scale: Array, shift: Array, skip: Array, bias: Any = None, **how: Any
) -> tuple[Array, Array]:
    total = added(x, skip[:, None, None] if skip.ndim == 2 else skip, bias)
    return nhwc_group_norm(total, scale, shift, **how), total


def embed_layer_norm(
    ids: Array,
    segments: Any,
    words: Array,
    places: Array,
    kinds: Any,
    scale: Array,
    shift: Array,
    mask: Any = None,
    positions: Any = None,
    *,
    epsilon: float = _SKIP_EPSILON,
    mask_index_type: int = 1,
) -> tuple[Array, Array, Array]:
    positions = np.arange(ids.shape[1]) if positions is None else positions
    total = added(words[ids], places[positions], None if segments is None else kinds[segments])
    lengths = np.zeros(len(ids), np.int32) if mask is None else (mask == 1).sum(1, np.int32)
    return layer_norm(total, scale, shift, epsilon=epsilon)[0], lengths, total
