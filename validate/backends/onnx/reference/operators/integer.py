"""Quantized operators: each decodes its operands, computes in float64, and rounds where the operator does."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from onnx import helper

from zoo.validate.backends.onnx.reference.operators import attention, fused, recurrent
from zoo.validate.backends.onnx.reference.operators.windows import conv

Array = np.ndarray
_FP4 = np.outer((1, -1), (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)).ravel()  # bitsandbytes' two tables
_NF4 = np.array(
    [
        *(-1, -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0),
        *(0.07958030, 0.16093020, 0.24611230, 0.33791524, 0.44070983, 0.56261700, 0.72295684, 1),
    ]
)


def real(codes: Array, scale: Any = 1.0, zero: Any = None, axis: int = -1, block: int = 0) -> Array:
    values = codes.astype(np.float64)
    if zero is not None:
        values -= _along(zero, codes.shape, axis, block)
    values *= _along(scale, codes.shape, axis, block)
    return values


def coded(values: Array, scale: Array, zero: Any = None, axis: int = -1, block: int = 0, kind: Any = np.uint8) -> Array:
    kind, steps = kind if zero is None else zero.dtype, np.rint(values / _along(scale, values.shape, axis, block))
    codes, limits = steps if zero is None else steps + _along(zero, values.shape, axis, block), ml_dtypes.iinfo(kind)
    return np.asarray(codes.clip(limits.min, limits.max).astype(np.int64).astype(kind))


def _along(given: Any, shape: tuple[int, ...], axis: int, block: int) -> Array:
    values = np.asarray(given).astype(np.float64)
    if block:
        return values.repeat(block, axis).take(np.arange(shape[axis]), axis)
    if values.size == 1:
        return values.reshape(())
    return values.reshape(-1, *[1] * (len(shape) - axis % len(shape) - 1)) if values.ndim == 1 else values


def quantize(
    x: Array,
    scale: Array,
    zero: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Array:
    return coded(
        x, scale, zero, axis, block_size, helper.tensor_dtype_to_np_dtype(output_dtype) if output_dtype else np.uint8
    )


def dequantize(
    x: Array, scale: Array, zero: Any = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Array:
    return real(x, scale, zero, axis, block_size)


def dynamic_quantize(x: Array) -> tuple[Array, Array, Array]:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.asarray((high - low) / 255 or 1.0)
    zero = coded(-low, scale)
    return coded(x, scale, zero), scale, zero


def in_8_bits(x: Array) -> Array:
    return real(*dynamic_quantize(x))


def matmul_integer(a: Array, b: Array, a_zero: Any = None, b_zero: Any = None) -> Array:
    return np.asarray(real(a, 1, a_zero, -2) @ real(b, 1, b_zero)).astype(np.int32)


def conv_integer(x: Array, w: Array, x_zero: Any = None, w_zero: Any = None, **how: Any) -> Array:
    return conv(real(x, 1, x_zero), real(w, 1, w_zero, 0), **how).astype(np.int32)


def matmul_integer_to_float(
    a: Array, b: Array, a_scale: Array, b_scale: Array, a_zero: Any = None, b_zero: Any = None, bias: Any = None
) -> Array:
    return fused.added(real(a, a_scale, a_zero) @ real(b, b_scale, b_zero), bias)


def dynamic_matmul(a: Array, b: Array, scale: Array, zero: Any = None, bias: Any = None) -> Array:
    return fused.added(in_8_bits(a) @ real(b, scale, zero), bias)


def dynamic_lstm(x: Array, w: Array, r: Array, *more: Any, **how: Any) -> tuple[Array, ...]:
    """The kernel also rounds each step's state, which the limit of integer nodes covers."""
    pairs = ((w, *more[5:7]), (r, *more[7:9]))
    matrices = [
        real(codes.mT, scale.reshape(len(codes), -1, 1), zero.reshape(len(codes), -1, 1))
        for codes, scale, zero in pairs
    ]
    return recurrent.lstm(in_8_bits(x), *matrices, *more[:5], **how)


def linear(function: Callable[..., Any], count: int) -> Callable[..., Array]:
    """The QLinear form of an operator: each operand and the result have a scale and a zero point."""

    def run(*given: Any, channels_last: int = 0, **how: Any) -> Array:
        scale, zero = given[3 * count], next(iter(given[3 * count + 1 :]), None)
        operands = [real(*given[3 * at : 3 * at + 3]) for at in range(count)]
        if channels_last:
            return coded(
                np.moveaxis(function(np.moveaxis(operands[0], -1, 1), **how), 1, -1), scale, zero, kind=given[0].dtype
            )
        return coded(function(*operands, **how), scale, zero, kind=given[0].dtype)

    return run


def linear_conv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    scale: Array,
    zero: Array,
    bias: Any = None,
    **how: Any,
) -> Array:
    weights, bias = real(w, w_scale, w_zero, 0), None if bias is None else real(bias, x_scale * w_scale)
    return linear(lambda values, **more: conv(values, weights, bias, **more), 1)(x, x_scale, x_zero, scale, zero, **how)


def linear_gemm(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    c: Any = None,
    scale: Any = None,
    zero: Any = None,
    **how: Any,
) -> Array:
    weights, bias = (
        real(b, b_scale, b_zero, 0 if how.get("transB") else 1),
        None if c is None else real(c) * a_scale * b_scale,
    )
    y = fused.gemm(real(a, a_scale, a_zero), weights, bias, beta=how.get("alpha", 1), **how)
    return y if scale is None else coded(y, scale, zero)


def linear_concat(scale: Array, zero: Array, *parts: Any, axis: int) -> Array:
    return coded(np.concatenate([real(*parts[at : at + 3]) for at in range(0, len(parts), 3)], axis), scale, zero)


def linear_where(condition: Array, *given: Any) -> Array:
    return linear(lambda x, y: np.where(condition, x, y), 2)(*given)


def quantized_attention(
    x: Array,
    w: Array,
    bias: Array,
    x_scale: Array,
    w_scale: Array,
    mask: Any = None,
    x_zero: Any = None,
    w_zero: Any = None,
    past: Any = None,
    **how: Any,
) -> tuple[Array, Array]:
    return attention.attention(real(x, x_scale, x_zero), real(w, w_scale, w_zero), bias, mask, past, **how)


def quantized_embed_layer_norm(ids: Array, segments: Any, *given: Any, **how: Any) -> tuple[Array, ...]:
    tables = zip(given[:5], given[6:11], given[11:16], strict=True)
    decoded = [None if codes is None else real(codes, scale, zero) for codes, scale, zero in tables]
    return fused.embed_layer_norm(ids, segments, *decoded, given[5], **how)  # type: ignore[arg-type, call-arg]


def _unpacked(packed: Array, bits: int) -> Array:
    """Along the last axis, low bits first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return np.asarray(packed[..., None] >> shifts & 2**bits - 1).reshape(*packed.shape[:-1], -1)


def matmul_n_bits(
    a: Array,
    b: Array,
    scales: Array,
    zeros: Any = None,
    groups: Any = None,
    bias: Any = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Array:
    groups = np.arange(K) // block_size if groups is None else groups[:K]
    if zeros is not None:
        zeros = _unpacked(zeros.reshape(N, -1), bits) if zeros.dtype == np.uint8 else zeros.reshape(N, -1)
    weights = real(
        _unpacked(b.reshape(N, -1), bits)[:, :K],
        scales.reshape(N, -1)[:, groups],
        2 ** (bits - 1) if zeros is None else zeros[:, groups],
    )
    return fused.added(a @ weights.T, bias)


def matmul_bnb4(
    a: Array,
    b: Array,
    largest: Array,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Array:
    codes = np.stack([b >> 4, b & 15], -1).ravel()[: N * K]
    weights = real((_NF4 if quant_type else _FP4)[codes], largest, None, 0, block_size).reshape(N, K)
    return np.asarray(a @ (weights.T if transB else weights))


def gather_block_quantized(
    data: Array,
    indices: Array,
    scales: Array,
    zeros: Any = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Array:
    if data.dtype == np.uint8:
        data = _unpacked(data, bits)
        zeros = np.full(scales.shape, 2 ** (bits - 1)) if zeros is None else _unpacked(zeros, bits)
    if (quantize_axis - gather_axis) % data.ndim == 0:
        return real(data, scales, zeros, quantize_axis, block_size).take(indices, gather_axis)
    rows: list[Any] = [
        held if held is None else held.take(indices.ravel(), gather_axis) for held in (data, scales, zeros)
    ]
    at = gather_axis % data.ndim
    return real(rows[0], rows[1], rows[2], quantize_axis, block_size).reshape(
        *data.shape[:at], *indices.shape, *data.shape[at + 1 :]
    )
