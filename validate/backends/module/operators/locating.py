"""Traces a failed trial on both sides, and names the operator and the line."""

import linecache
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from zoo.validate.backends.module.eager import EagerRuntime
from zoo.validate.backends.module.operators import search
from zoo.validate.backends.module.operators.trace import Trace, Value
from zoo.validate.core.reference import Search, WrongOperator
from zoo.validate.core.runtime import Observation, RunFailed, Setup

_MOST_WEIGHTS = 16


def first_wrong_operator(
    reference: nn.Module, replay: Callable[[], Observation], candidate: EagerRuntime, setup: Setup, asked: Search
) -> WrongOperator | None:
    scope, kept = candidate.pairing.modules.get(asked.within, ""), setup.batch.kept
    ours = Trace(reference, kept, asked.within if scope else "", opens_composites=True)
    theirs = Trace(candidate.module, kept, scope)
    try:
        with sdpa_kernel(SDPBackend.MATH), ours:
            exact = replay()
        with theirs:
            run = candidate.run(replace(setup, optimizer=None))
    except RunFailed:
        return None  # Some kernels and tensor classes can't be traced.
    # A joined tensor's gradient is nowhere on the other side, and its parts are.
    if candidate.weight_map.rearranged:
        ours.also_has(candidate.weight_map.to_candidate(exact.gradients).values())
        theirs.also_has(run.gradients.values())

    def counts(value: Value) -> bool:
        return not scope or f"{value.scope}.".startswith(f"{scope}.")

    found = search.first_wrong(ours.values, theirs.values, asked, counts)
    if found is None and asked.is_a_layer:  # Its fault is in its state, or shows only on other inputs.
        steps = (one for one in theirs.values if one.line and one.varies and not one.is_moved and counts(one))
        found = next(steps, None)
    if found is None or found.line is None:
        return None
    names = candidate.pairing.in_the_reference
    weights = list(dict.fromkeys(search.weights_before(found, theirs.values)))[:_MOST_WEIGHTS]
    text = ""
    with suppress(SyntaxError, UnicodeError):
        text = linecache.getline(*found.line).strip()
    operator = f"aten.{found.operator}" + (" in the backward pass" * found.is_backward)
    return WrongOperator(
        operator, "{}:{}".format(*found.line), text, names.get(found.scope, found.scope), found.scope, weights
    )
