"""Looks into a graph, and replaces its parts."""

from collections.abc import Collection
from typing import Any

import onnx


def users_of(graph: onnx.GraphProto, within_bodies: bool = False) -> dict[str, list[tuple[onnx.NodeProto, int]]]:
    """For each value: the nodes that take it, and as which input."""
    users: dict[str, list[tuple[onnx.NodeProto, int]]] = {}
    for node in graph.node:
        for position, name in enumerate(node.input):
            users.setdefault(name, []).append((node, position))
        for body in (item.g for item in node.attribute if within_bodies and item.type == item.GRAPH):
            for name, uses in users_of(body, within_bodies).items():
                users.setdefault(name, []).extend(uses)
    return users


def weighted_only_for(graph: onnx.GraphProto, outputs: Collection[str]) -> list[str]:
    """The names of the nodes that have weights, and that no other output needs."""
    needed = {item.name for item in graph.output if item.name not in outputs}
    weights, found = (
        {stored.name for stored in graph.initializer if stored.data_type == stored.FLOAT and stored.dims},
        [],
    )
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
        elif weights.intersection(node.input):
            found.append(node.name)
    return found


def replace_items(field: Any, items: list[Any]) -> None:
    copies = [type(item).FromString(item.SerializeToString()) for item in items]
    del field[:]
    field.extend(copies)
