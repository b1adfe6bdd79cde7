"""Every check, in the order of the report's rows. A check is a function that yields findings."""

from collections.abc import Callable, Iterable

from zoo.validate.case import Case
from zoo.validate.checks import (
    end_to_end,
    exact,
    expected,
    extra_state,
    flips,
    floors,
    generation,
    gguf_settings,
    gguf_tokenizer,
    layers,
    parts,
    replicas,
    settings,
    tensors,
    tokenizer,
    unused,
    update,
    watching,
)
from zoo.validate.ledger import Finding
from zoo.validate.trial import Trial

OF_A_CASE: list[Callable[[Case], Iterable[Finding]]] = [
    settings.check,
    gguf_settings.check,
    tokenizer.check,
    gguf_tokenizer.check,
    tensors.check,
    extra_state.check,
    floors.check,
    unused.check,
]
OF_A_TRIAL: list[Callable[[Trial], Iterable[Finding]]] = [
    end_to_end.check,
    expected.check,
    parts.check,
    watching.check,
    update.check,
    flips.check,
    replicas.check,
    layers.check,
    exact.check,
    generation.check,
]
