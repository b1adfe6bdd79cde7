"""Finds the first layer of a model whose result appears nowhere in an ONNX graph."""

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

from zoo.models.batch import named_tensors
from zoo.validate.backends.module.eager import EagerRuntime
from zoo.validate.backends.module.reference.twins import layers_of
from zoo.validate.core import metrics
from zoo.validate.core.decisions import Recorder
from zoo.validate.core.runtime import Runtime, Setup

_SAMPLED = 2048


def showing_every_value(model: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, str]]:
    """And the node that makes each."""
    makers = {name: node.name or name for node in model.graph.node for name in node.output if name}
    model = copy.deepcopy(model)
    known = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in makers if name not in known)
    return model, makers


def first_overflow(values: Mapping[str, Any]) -> str | None:
    """Minus infinity is an honest mask."""
    halves = (name for name, value in values.items() if isinstance(value, np.ndarray) and value.dtype == np.float16)
    return next((name for name in halves if not (values[name] < np.inf).all()), None)


def first_differing_layer(reference: Runtime, setup: Setup, values: Mapping[str, Any], limit: float) -> str | None:
    """Exporters rename and fold, so values are matched by content. A layer that leads to a right value is right."""
    by_size: dict[int, list[torch.Tensor]] = {}
    for value in values.values():
        if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size:
            by_size.setdefault(value.size, []).append(metrics.sample(torch.from_numpy(value), _SAMPLED))
    calls, right = _sampled_layers(reference, setup) if isinstance(reference, EagerRuntime) else [], set[Any]()
    for _, node, size, sample in calls:
        waiting = [node] * any(metrics.error(value, sample) <= limit for value in by_size.get(size, ()))
        while waiting:
            if (earlier := waiting.pop()) is not None and earlier not in right:
                right.add(earlier)
                waiting += [target for target, _ in earlier.next_functions]
    return next((name for name, node, _, _ in calls if node not in right), None) or None


def _sampled_layers(reference: EagerRuntime, setup: Setup) -> list[tuple[str, Any, int, torch.Tensor]]:
    calls = []

    def keep(name: str, layer: nn.Module, args: Any, result: Any) -> None:
        output = next((tensor for _, tensor in named_tensors("", result)), None)
        if output is not None and output.grad_fn is not None and output.numel():
            calls.append((name, output.grad_fn, output.numel(), metrics.sample(output, _SAMPLED)))

    module = reference.module
    with reference.prepared(setup, sparing=True), torch.enable_grad(), ExitStack() as hooks:
        for name in layers_of(module):
            hooks.callback(module.get_submodule(name).register_forward_hook(partial(keep, name)).remove)
        with reference.intercepting(setup, Recorder()):
            setup.batch.mapped(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor).feed(module)
    return calls
