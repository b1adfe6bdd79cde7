"""LSTM, GRU and RNN, with lengths and other activations."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Array = np.ndarray
State = list[Array]
Results = tuple[Array, ...]
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "sigmoid": lambda x: 0.5 + 0.5 * np.tanh(x / 2),
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
}


def lstm(
    x: Array,
    w: Array,
    r: Array,
    b: Any = None,
    lengths: Any = None,
    h: Any = None,
    c: Any = None,
    p: Any = None,
    *,
    input_forget: int = 0,
    **how: Any,
) -> Results:
    def cell(given: Array, state: State, way: int, bias: Array, f: Any, g: Any, last: Any) -> State:
        i, o, forget, new = np.split(given + state[0] @ r[way].T + bias, 4, -1)
        peep_i, peep_o, peep_forget = (0, 0, 0) if p is None else np.split(p[way], 3)
        i = f(i + peep_i * state[1])
        kept = (1 - i if input_forget else f(forget + peep_forget * state[1])) * state[1] + i * g(new)
        return [f(o + peep_o * kept) * last(kept), kept]

    return _unrolled(cell, ("sigmoid", "tanh", "tanh"), x, w, r, b, lengths, [h, c], **how)


def gru(
    x: Array,
    w: Array,
    r: Array,
    b: Any = None,
    lengths: Any = None,
    h: Any = None,
    *,
    linear_before_reset: int = 0,
    **how: Any,
) -> Results:
    def cell(given: Array, state: State, way: int, bias: Array, f: Any, g: Any) -> State:
        (old,), cut = state, 2 * r.shape[-1]
        update, reset = np.split(f(given[:, :cut] + old @ r[way, :cut].T + bias[:cut]), 2, -1)
        if linear_before_reset:
            recalled = reset * (old @ r[way, cut:].T + bias[cut:])
        else:
            recalled = (reset * old) @ r[way, cut:].T + bias[cut:]
        return [(1 - update) * g(given[:, cut:] + recalled) + update * old]

    return _unrolled(cell, ("sigmoid", "tanh"), x, w, r, b, lengths, [h], **how)


def rnn(x: Array, w: Array, r: Array, b: Any = None, lengths: Any = None, h: Any = None, **how: Any) -> Results:
    def cell(given: Array, state: State, way: int, bias: Array, f: Any) -> State:
        return [f(given + state[0] @ r[way].T + bias)]

    return _unrolled(cell, ("tanh",), x, w, r, b, lengths, [h], **how)


def _unrolled(
    cell: Callable[..., State],
    usual: Sequence[str],
    x: Array,
    w: Array,
    r: Array,
    b: Array | None,
    lengths: Array | None,
    first: list[Any],
    *,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
    hidden_size: int = 0,
) -> Results:
    if layout:
        x, first = x.swapaxes(0, 1), [held if held is None else held.swapaxes(0, 1) for held in first]
    steps, rows, size = *x.shape[:2], r.shape[-1]
    y, ends = np.zeros((steps, len(w), rows, size)), []
    for way in range(len(w)):
        functions = [_ACTIVATIONS[name.lower()] for name in activations[way * len(usual) :][: len(usual)] or usual]
        of_inputs, of_state = np.split(np.zeros(2 * w.shape[1]) if b is None else b[way], 2)
        given = x @ w[way].T + of_inputs
        state = [np.zeros((rows, size)) if held is None else held[way] for held in first]
        for at in range(steps)[:: -1 if way or direction == "reverse" else 1]:
            goes_on = np.array(True) if lengths is None else (at < lengths)[:, None]
            new = cell(given[at], state, way, of_state, *functions)
            state = [np.where(goes_on, fresh, old) for fresh, old in zip(new, state, strict=True)]
            y[at, way] = np.where(goes_on, state[0], 0)
        ends.append(state)
    last = [np.stack(parts, layout) for parts in zip(*ends, strict=True)]
    return y.transpose(2, 0, 1, 3) if layout else y, *last
