"""Finds the first layer of a model whose result appears nowhere in an ONNX graph."""

import copy
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

from zoo.errors import ZooError
from zoo.models.batch import Batch, named_tensors
from zoo.validate import metrics
from zoo.validate.reference.decisions import Recorder
from zoo.validate.reference.float64 import in_float64
from zoo.validate.reference.twins import layers_of
from zoo.validate.runtimes.base import Setup
from zoo.validate.runtimes.onnx.session import OnnxRuntime
from zoo.validate.runtimes.onnx.structure import read_graph
from zoo.validate.runtimes.onnx.true_float16 import has_float16, rounding_each_node, unoptimized

_SAMPLED = 2048


def first_differing_layer(
    module: nn.Module, runtime: OnnxRuntime, setup: Setup, limit: float, fed: Batch
) -> str | None:
    """Exporters rename and fold, so values are matched by content. A layer that leads to a right value is right."""
    with suppress(ZooError):
        feed = runtime.feeds(fed)[0]
        setup = replace(setup, batch=setup.batch.rows(slice(len(next(iter(feed.values()))))))
        values = _sampled_values(runtime, feed)
        calls = _sampled_layers(module, setup)
        right: set[Any] = set()
        for _, node, size, sample in calls:
            if any(metrics.error(value, sample) <= limit for value in values.get(size, ())):
                waiting = [node]
                while waiting:
                    if (earlier := waiting.pop()) is not None and earlier not in right:
                        right.add(earlier)
                        waiting += [target for target, _ in earlier.next_functions]
        return next((name for name, node, _, _ in calls if node not in right), None) or None
    return None


def _sample(values: torch.Tensor) -> torch.Tensor:
    where = torch.randint(values.numel(), (_SAMPLED,), generator=torch.Generator().manual_seed(0))
    return values.detach().reshape(-1)[where]


def _sampled_values(runtime: OnnxRuntime, feed: dict[str, np.ndarray]) -> dict[int, list[torch.Tensor]]:
    model = copy.deepcopy(runtime.changed) or read_graph(runtime.path)
    makers = {name: node.name or name for node in model.graph.node for name in node.output if name}
    if runtime.device.type == "cpu" and has_float16(model):
        model = rounding_each_node(model)
    known = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in makers if name not in known)
    values = dict(zip(makers, runtime.open_session(model, unoptimized()).run(list(makers), feed), strict=True))
    if name := next((name for name, value in values.items() if _overflowed(value)), None):
        runtime.note(f"the first result that float16 can't hold is that of {makers[name]}")
    by_size: dict[int, list[torch.Tensor]] = {}
    for value in values.values():
        if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size:
            by_size.setdefault(value.size, []).append(_sample(torch.from_numpy(value)))
    return by_size


def _overflowed(value: Any) -> bool:
    """Minus infinity is an honest mask."""
    return isinstance(value, np.ndarray) and value.dtype == np.float16 and not (value < np.inf).all()


def _sampled_layers(module: nn.Module, setup: Setup) -> list[tuple[str, Any, int, torch.Tensor]]:
    calls = []

    def keep(name: str, layer: nn.Module, args: Any, result: Any) -> None:
        output = next((tensor for _, tensor in named_tensors("", result)), None)
        if output is not None and output.grad_fn is not None and output.numel():
            calls.append((name, output.grad_fn, output.numel(), _sample(output)))

    reference = in_float64(module)
    with reference.prepared(setup, sparing=True), torch.enable_grad(), ExitStack() as hooks:
        for name in layers_of(module):
            hooks.callback(module.get_submodule(name).register_forward_hook(partial(keep, name)).remove)
        with reference.intercepting(setup, Recorder()):
            setup.batch.mapped(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor).feed(module)
    return calls
