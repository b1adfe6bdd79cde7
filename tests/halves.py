"""Graphs in text, and what onnx.reference makes of them. Unlike ONNX Runtime on a CPU, it computes in float16."""

import numpy as np
import onnx
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn


def parsed(text, functions=""):
    graph = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20, "own" : 1]> g {text} {functions}')
    name_nodes(graph.graph)
    return graph


def name_nodes(graph):
    for node in graph.node:
        node.name = node.output[0]
        for attribute in node.attribute:
            name_nodes(attribute.g) if attribute.HasField("g") else None


def in_its_own_types(graph, **feed):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(graph).run(None, feed)[0]


def error(found, exact):
    found, exact = np.asarray(found, np.float64), np.asarray(exact, np.float64)
    return float(np.nan_to_num(np.linalg.norm(found - exact) / np.linalg.norm(exact), nan=np.inf))


class Normed(nn.Module):
    """The norm squares values of about this size."""

    def __init__(self, size, epsilon=1e-12):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.size, self.epsilon = nn.Linear(16, 32), nn.Linear(32, 8), size, epsilon

    def forward(self, x):
        hidden = self.first(x) * self.size
        return self.last(hidden * torch.rsqrt(hidden.square().mean(-1, keepdim=True) + self.epsilon))
