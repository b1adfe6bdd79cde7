"""Removes the stack traces that torch's exporters leave in a graph: they hold the exporting machine's paths."""

import re
from collections.abc import Iterator
from typing import Any

import onnx

_FRAME = re.compile(r'\.py(\(\d+\): |", line \d+)')  # as the TorchScript exporter writes one, and as Python does


def remove_stack_traces(model: onnx.ModelProto) -> None:
    """Other doc strings and metadata are their author's, and stay."""
    for body in (model.graph, *model.functions):
        for node in _nodes(body):
            if _FRAME.search(node.doc_string):
                node.ClearField("doc_string")
            for entry in list(node.metadata_props):
                if entry.key.endswith("stack_trace") or _FRAME.search(entry.value):
                    node.metadata_props.remove(entry)


def _nodes(body: Any) -> Iterator[onnx.NodeProto]:
    for node in body.node:
        yield node
        for attribute in node.attribute:
            for graph in (*attribute.graphs, *([attribute.g] if attribute.HasField("g") else [])):
                yield from _nodes(graph)
