"""Activations, norms and indexing."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

Array = np.ndarray


def through_torch(function: Callable[..., torch.Tensor]) -> Callable[..., Array]:
    return lambda x, **how: function(torch.tensor(x), **how).numpy()


sigmoid, erf, gelu = through_torch(torch.sigmoid), through_torch(torch.erf), through_torch(functional.gelu)


def along_an_axis(
    function: Callable[[torch.Tensor, int], torch.Tensor], x: Array, *, opset: int, axis: int | None = None
) -> Array:
    """Before opset 13, all axes from `axis` on count as one."""
    if opset >= 13:
        return function(torch.tensor(x), -1 if axis is None else axis).numpy()
    return function(torch.tensor(x).flatten(1 if axis is None else axis), -1).numpy().reshape(x.shape)


def hardmax(x: torch.Tensor, axis: int) -> torch.Tensor:
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1)


def layer_norm(
    x: Array, scale: Array, bias: Array | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Array, Array, Array]:
    mean = x.mean(tuple(range(axis % x.ndim, x.ndim)), keepdims=True)
    y, inverse = rms_norm(x - mean, scale, axis=axis, epsilon=epsilon)
    return y if bias is None else y + bias, mean, inverse


def rms_norm(
    x: Array, scale: Any, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Array, Array]:
    inverse = 1 / np.sqrt(np.square(x).mean(tuple(range(axis % x.ndim, x.ndim)), keepdims=True) + epsilon)
    return x * inverse * scale, inverse


def group_norm(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    """Opset 18 has a scale for each group, and later ones for each channel."""
    y = layer_norm(x.reshape(len(x), num_groups, -1), np.ones(1), epsilon=epsilon)[0].reshape(len(x), len(scale), -1)
    return np.asarray(y * scale[:, None] + bias[:, None]).reshape(x.shape)


def batch_norm(
    x: Array,
    *statistics: Array,
    results: int,
    epsilon: float = 1e-5,
    momentum: float = 0,
    spatial: int = 1,
    **mode: int,
) -> Array:
    """`onnx.reference` takes a momentum for a sign of training."""
    if results > 1 or not spatial or mode.get("training_mode"):
        raise NotImplementedError
    scale, bias, mean, variance = (held.reshape(-1, *[1] * (x.ndim - 2)) for held in statistics)
    return np.asarray((x - mean) * (scale / np.sqrt(variance + epsilon)) + bias)


def gather_nd(data: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    rows = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return np.asarray(data[(*rows, *np.moveaxis(indices, -1, 0))])


def scatter_nd(data: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    return _scattered(data, tuple(np.moveaxis(indices, -1, 0)), updates, reduction)


def scatter_elements(data: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none") -> Array:
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[axis] = indices
    return _scattered(data, tuple(places), updates, reduction)


def _scattered(data: Array, places: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    result = data.copy()
    if reduction == "none":
        result[places] = updates
    else:
        {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}[reduction].at(result, places, updates)
    return result


def stft(
    signal: Array, step: Array, window: Array | None = None, length: Array | None = None, *, onesided: int = 1
) -> Array:
    values: Any = signal[..., 0] + 1j * signal[..., 1] if signal.shape[2:] == (2,) else signal.reshape(signal.shape[:2])
    size = int(length.item()) if length is not None else len(window) if window is not None else values.shape[1]
    frames = np.lib.stride_tricks.sliding_window_view(values, size, 1)[:, :: step.item()]
    spectra = np.fft.fft(frames if window is None else frames * window)[..., : size // 2 + 1 if onesided else size]
    return np.stack([spectra.real, spectra.imag], -1)


def zip_map(x: Array, **labels: Any) -> list[dict[Any, float]]:
    (keys,) = labels.values()
    return [dict(zip(keys, row.tolist(), strict=True)) for row in np.atleast_2d(x)]
