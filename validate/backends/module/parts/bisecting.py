"""A graph shows no layers, so each block becomes a graph by itself, and the search goes into the first that fails."""

from collections.abc import Iterator

from torch import nn

from zoo.validate.backends.module.eager import EagerRuntime
from zoo.validate.backends.module.parts.excerpt import Block, Excerpt, calls_of, setup_for
from zoo.validate.core import metrics
from zoo.validate.core.report import WHOLE_MODEL
from zoo.validate.core.runtime import Setup

_MARGIN = 3  # The rest of the model may make a block's error larger.


def first_failing(graph: EagerRuntime, setup: Setup, limit: float, is_backward: bool) -> str:
    """Against the same code in float64, which is known to be right when it runs eagerly."""
    eager, weights = graph.eagerly() or graph, graph.weight_map.to_candidate(setup.weights)

    def fails(name: str, excerpt_setup: Setup) -> bool:
        block = Block.of(graph.module, name, weights)
        excerpt = Excerpt(block, block, excerpt_setup)
        errors = excerpt.errors(graph)
        error = metrics.worst({key: one for key, one in errors.items() if is_backward or "gradient" not in key})
        return error > limit / _MARGIN and error > _MARGIN * metrics.worst(excerpt.errors(eager))

    scope = ""
    while True:
        calls = calls_of(eager, setup, list(_parts(graph.module.get_submodule(scope), scope)))
        failing = (name for name in calls if fails(name, setup_for(calls[name][0], setup)))
        if (inner := next(failing, None)) is None:
            return graph.pairing.in_the_reference.get(scope, scope) or WHOLE_MODEL
        scope = inner


def _parts(module: nn.Module, name: str) -> Iterator[str]:
    for key, child in module.named_children():
        own = f"{name}.{key}".lstrip(".")
        yield from _parts(child, own) if type(child).forward is nn.Module.forward else [own]
