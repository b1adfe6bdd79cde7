"""Collects what each graph of a runtime is fed: a decoder gets its encoder's results, masks and an empty cache."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from zoo.models.batch import Batch
from zoo.validate.core.runtime import Runtime, Setup

Feed = dict[str, np.ndarray]


def feeds_of(runtime: Runtime, batches: Sequence[Batch]) -> dict[str, list[Feed]]:
    """By the name of each graph's file."""
    feeds: dict[str, list[Feed]] = {}

    def collecting(name: str, compute: Callable[[Feed], Any], feed: Feed) -> Any:
        feeds.setdefault(name, []).append(feed)
        return compute(feed)

    graphs: Any = getattr(runtime, "graphs", [runtime])
    for graph in graphs:
        graph.compute = partial(collecting, graph.path.name, graph.compute)
    for batch in batches:
        runtime.run(Setup(batch, {}))
    for graph in graphs:
        del graph.compute
    return feeds
