"""ONNX Runtime's own attention operators. Queries, keys and values are [batch, head, position, size] here."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from zoo.validate.backends.onnx.reference.operators.fused import added

Array = np.ndarray
_MASKED = -10000.0


def _by_head(x: Array, heads: int) -> Array:
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def _scores(q: Array, k: Array, scale: float) -> Array:
    return np.asarray(q @ k.repeat(q.shape[1] // k.shape[1], 1).mT * (scale or q.shape[-1] ** -0.5))


def _weighted(scores: Array, v: Array, sink: Any = None) -> Array:
    """A sink is one more score, which has no value."""
    if sink is not None:
        scores = np.concatenate([scores, np.broadcast_to(sink, (*scores.shape[:-1], 1))], -1)
    shares = torch.tensor(scores).softmax(-1).numpy()[..., : v.shape[2]]
    y = (shares @ v.repeat(scores.shape[1] // v.shape[1], 1)).swapaxes(1, 2)
    return np.asarray(y.reshape(*y.shape[:2], -1))


def _seen(mask: Array, rows: int, new: int, total: int) -> Array:
    """A mask is lengths, ends and then starts, or a mark for each key or for each pair."""
    keys = np.arange(total)
    if mask.ndim == 1:
        starts = mask[rows : 2 * rows, None] if len(mask) == 2 * rows else 0
        mask = (keys < mask[:rows, None]) & (keys >= starts)
    if mask.ndim == 4:
        return mask[:, :, total - new : total, :total] > 0
    return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0


def _attended(
    q: Array,
    k: Array,
    v: Array,
    mask: Any,
    bias: Any,
    *,
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = _MASKED,
) -> Array:
    scores, new, total = added(_scores(q, k, scale), bias), q.shape[2], k.shape[2]
    if mask is not None:
        scores = scores + np.where(_seen(mask, len(q), new, total), 0, mask_filter_value)
    if unidirectional:
        scores = np.where(np.tri(new, total, total - new, bool), scores, -np.inf)
    return _weighted(scores, v)


def attention(x: Array, weights: Array, bias: Any = None, *more: Any, **how: Any) -> tuple[Array, Array]:
    return of_projections(added(x @ weights, bias), *more, **how)


def of_projections(
    joined: Array,
    mask: Any = None,
    past: Any = None,
    bias: Any = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    **how: Any,
) -> tuple[Array, Array]:
    q, k, v = (
        _by_head(part, num_heads)
        for part in np.split(joined, np.cumsum(qkv_hidden_sizes)[:2] if qkv_hidden_sizes else 3, -1)
    )
    if past is not None:
        k, v = np.concatenate([past[0], k], 2), np.concatenate([past[1], v], 2)
    return _attended(q, k, v, mask, bias, **_without_zeros(how)), np.stack([k, v]) if k.shape == v.shape else k


def _without_zeros(how: dict[str, Any]) -> dict[str, Any]:
    """Switches that are off need no code, and one that is on and unknown is an error."""
    return {name: value for name, value in how.items() if value}


def multi_head_attention(
    q: Array,
    k: Any = None,
    v: Any = None,
    bias: Any = None,
    mask: Any = None,
    attention_bias: Any = None,
    past_key: Any = None,
    past_value: Any = None,
    *,
    num_heads: int,
    **how: Any,
) -> tuple[Array, Array, Array]:
    if k is None or v is None:  # packed, as [batch, position, head, part, size]
        parts = [part.reshape(*part.shape[:2], -1) for part in np.moveaxis(q if k is None else k, 3, 0)]
        q, k, v = parts if k is None else (q, *parts)
    width = q.shape[-1]
    biases = [None] * 3 if bias is None else np.split(bias, [width, 2 * width])
    q, k, v = (
        x if x.ndim == 4 else _by_head(added(x, own), num_heads) for x, own in zip((q, k, v), biases, strict=True)
    )
    if past_key is not None:
        k, v = np.concatenate([past_key, k], 2), np.concatenate([past_value, v], 2)
    return _attended(q, k, v, mask, attention_bias, **how), k, v


def _rotated(x: Array, positions: Array, cos: Array, sin: Array, interleaved: int) -> Array:
    cos, sin, half = cos[positions][:, None], sin[positions][:, None], cos.shape[-1]
    first, second = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    )
    y = x.copy()
    y[..., first], y[..., second] = (
        x[..., first] * cos - x[..., second] * sin,
        x[..., first] * sin + x[..., second] * cos,
    )
    return y


def rotary_embedding(
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
) -> Array:
    heads = x if x.ndim == 4 else _by_head(x, num_heads or x.shape[-1] // (2 * cos.shape[-1]))
    positions = positions if positions.ndim == 2 else positions.reshape(1, 1) + np.arange(heads.shape[2])
    half = rotary_embedding_dim // 2 or None
    y = _rotated(heads, positions, cos[:, :half], sin[:, :half], interleaved)
    return y if x.ndim == 4 else y.swapaxes(1, 2).reshape(x.shape)


def group_query_attention(
    q: Array,
    k: Any,
    v: Any,
    past_key: Any,
    past_value: Any,
    last: Array,
    total: Array,
    cos: Any = None,
    sin: Any = None,
    positions: Any = None,
    bias: Any = None,
    sinks: Any = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
) -> tuple[Array, Array, Array]:
    """`last` is the position of each row's last token. A prompt is padded on the right."""
    if k is None:
        q, k, v = np.split(_by_head(q, num_heads + 2 * kv_num_heads), [num_heads, num_heads + kv_num_heads], 1)
    else:
        q, k, v = _by_head(q, num_heads), _by_head(k, kv_num_heads), _by_head(v, kv_num_heads)
    rows, new, last = len(q), q.shape[2], last.reshape(-1, 1)
    earlier = np.zeros_like(last) if new == total.item() else last + 1 - new
    places = earlier + np.arange(new)
    if do_rotary:
        q, k = (_rotated(x, places if positions is None else positions, cos, sin, rotary_interleaved) for x in (q, k))
    length, caches = max(total.item(), 0 if past_key is None else past_key.shape[2]), []
    for past, fresh in ((past_key, k), (past_value, v)):
        caches.append(cache := np.zeros((rows, kv_num_heads, length, fresh.shape[-1])))
        for row, start in enumerate(earlier[:, 0]):
            cache[row, :, :start] = past[row, :, :start] if start else 0
            cache[row, :, start : start + new] = fresh[row]
    scores = _scores(q, caches[0], scale)
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    if bias is not None:
        scores[..., : bias.shape[-1]] += bias
    behind = places[:, None, :, None] - np.arange(length)
    seen = (behind >= 0) & (np.arange(length) <= last[:, None, None])
    seen &= (behind < local_window_size) | (local_window_size < 0)
    sink = sinks[:, None, None] if sinks is not None else 0.0 if smooth_softmax > 0 else None
    return _weighted(np.where(seen, scores, -np.inf), caches[1], sink), caches[0], caches[1]
