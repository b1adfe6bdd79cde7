"""Runs single nodes of a graph on a provider."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import onnx
import onnxruntime
from onnx_ir import Node, Value

from zoo.models.onnx.excerpts import alone
from zoo.models.onnx.graph import Graph
from zoo.validate.backends.onnx.providers import Provider

_SHARED_BYTES, _OPEN_SESSIONS = 1 << 14, 128


class Kernels:
    """Weights stay constants, since kernels pack those in their own ways. Small nodes alike share a session."""

    def __init__(self, graph: Graph, provider: Provider) -> None:
        self._graph, self._provider = graph, provider
        self._shared = lru_cache(_OPEN_SESSIONS)(lambda data: self._session(onnx.ModelProto.FromString(data)))

    def run(self, node: Node, given: Mapping[Value, Any]) -> list[Any]:
        model = alone(self._graph, node, given)
        is_small = model.ByteSize() <= _SHARED_BYTES
        session = self._shared(model.SerializeToString()) if is_small else self._session(model)
        feed = {item.name: held for item, held in zip(model.graph.input, given.values(), strict=True)}
        results = iter(session.run(None, feed))
        return [next(results) if value.name else None for value in node.outputs]

    def _session(self, model: onnx.ModelProto) -> Any:
        options = onnxruntime.SessionOptions()
        options.enable_cpu_mem_arena = False
        return self._provider.session(model, self._graph.path, options, is_optimized=False)
