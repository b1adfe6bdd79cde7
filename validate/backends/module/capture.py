"""Copies what goes into and out of each call of a layer, without changing what the model computes."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from zoo.models.batch import named_tensors
from zoo.validate.core.decisions import Decision, Recorder
from zoo.validate.core.spilling import Keeper, Spilled
from zoo.validate.core.weight_map import WeightMap

Edge = tuple[Any, int]  # an autograd node, and which of its results


@dataclass
class Call:
    layer: str
    arguments: Any  # (args, kwargs), holding copies
    inputs: list[torch.Tensor]  # those copies, each once
    differentiable: set[int]  # the inputs that need a gradient
    random_state: torch.Tensor
    is_tracked: bool  # False under no_grad, as a layer that only chooses may be
    outputs: dict[str, torch.Tensor] = field(default_factory=dict)
    detached: set[str] = field(default_factory=set)  # outputs that pass no gradient back
    buffers: dict[str, torch.Tensor] = field(default_factory=dict)
    decisions: list[Decision] = field(default_factory=list)
    incoming: dict[str, torch.Tensor] = field(default_factory=dict)  # by output
    gradients: dict[int | str, torch.Tensor] = field(default_factory=dict)  # by input, and by parameter
    gradients_seen: bool = False  # no gradient enters or leaves the call by a way that is not watched

    def in_memory(self) -> "Call":
        """With the copies that waited in a file."""
        read = cache(Spilled.read)
        arguments, inputs, outputs = pytree.tree_map_only(Spilled, read, (self.arguments, self.inputs, self.outputs))
        return replace(self, arguments=arguments, inputs=inputs, outputs=outputs)


@dataclass
class _Span:
    """Autograd numbers its nodes as it makes them, so a call's nodes are a range of numbers."""

    call: Call
    first_node: int
    first_decision: int
    inputs: dict[Edge, int]
    end_node: int = 0
    outputs: dict[Edge, str] = field(default_factory=dict)


class Capture:
    def __init__(self, recorder: Recorder, names: WeightMap, tensors: Mapping[str, torch.Tensor], budget: int) -> None:
        """`tensors` are the model's, and `names` gives them the reference's names."""
        self.calls: list[Call] = []  # in the order in which they end
        self._recorder = recorder
        self._names = names
        self._parameters = {id(tensor): name for name, tensor in tensors.items()}
        self.channels_last = False  # A layer was seen working in that layout.
        self._keeper = Keeper(budget)
        self._copies = WeakIdKeyDictionary()
        self._open: list[_Span] = []
        self._spans: list[_Span] = []
        self._sole_users: list[tuple[Call, str, torch.Tensor]] = []

    @contextmanager
    def watching(self, layers: Mapping[str, tuple[str, nn.Module]]) -> Iterator[None]:
        """`layers` has each layer's own name and module, under the reference's name for it."""
        with ExitStack() as hooks:
            for name, (own_name, layer) in layers.items():
                before = layer.register_forward_pre_hook(partial(self._enter, name), prepend=True, with_kwargs=True)
                hooks.callback(before.remove)
                hooks.callback(layer.register_forward_hook(partial(self._leave, own_name)).remove)
            yield

    def watch_backward(self, loss: torch.Tensor) -> None:
        nodes = sorted(graph_of(loss), key=_number)
        numbers = [_number(node) for node in nodes]
        users: dict[Any, list[tuple[Any, int]]] = {}
        for node in nodes:
            for target, slot in node.next_functions:
                users.setdefault(target, []).append((node, slot))
        for span in self._spans:
            inner = nodes[bisect_left(numbers, span.first_node) : bisect_left(numbers, span.end_node)]
            self._watch_span(span, set(inner), users)
        self._spans.clear()

    def finish_backward(self) -> None:
        """Where one call is a parameter's only user, judge what the optimizer will see: hooks may change it."""
        for call, name, parameter in self._sole_users:
            call.gradients.pop(name, None)
            if parameter.grad is not None:
                call.gradients[name] = parameter.grad.detach().to_dense().cpu()
        for call in self.calls:
            own = {key: call.gradients.pop(key) for key in list(call.gradients) if isinstance(key, str)}
            call.gradients.update(self._names.to_reference(own).items())

    def _watch_span(self, span: _Span, inner: set[Any], users: dict[Any, list[tuple[Any, int]]]) -> None:
        call = span.call
        entered_unseen = any(
            user not in inner and (node, slot) not in span.outputs
            for node in inner
            for user, slot in users.get(node, ())
        )
        call.gradients_seen = not entered_unseen and all(node in inner or node not in users for node, _ in span.outputs)
        uses = Counter(target for node in inner for target, _ in node.next_functions if hasattr(target, "variable"))
        alone = [target for target, count in uses.items() if count == len(users[target])]
        alone = [
            target for target in alone if id(target.variable) in self._parameters and (target, 0) not in span.inputs
        ]
        self._sole_users += [(call, self._parameters[id(target.variable)], target.variable) for target in alone]
        for node in inner:
            for index, (target, slot) in enumerate(node.next_functions):
                key: int | str | None = span.inputs.get((target, slot))
                if key is None and hasattr(target, "variable"):
                    key = self._parameters.get(id(target.variable))
                if target in alone:
                    continue
                if key is not None:
                    node.register_hook(_collector(call.gradients, key, index))
                elif target is not None and target not in inner:
                    call.gradients_seen = False
        for (node, slot), name in span.outputs.items():
            if node in inner:
                node.register_prehook(_collector(call.incoming, name, slot))

    def _enter(self, name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        with torch._C.DisableTorchFunction():
            given = list(
                {id(leaf): leaf for leaf in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(leaf)}.values()
            )
            self.channels_last |= any(map(_is_channels_last, given))
            copies = {id(tensor): self._copy(tensor, reuse=True) for tensor in given}
            edges = {_edge(tensor): at for at, tensor in enumerate(given) if _is_tracked(tensor)}
            arguments = pytree.tree_map_only(
                torch.Tensor, lambda tensor: copies[id(tensor)], without_caches((args, kwargs))
            )
            state = torch.get_rng_state(), torch.is_grad_enabled()
            call = Call(name, arguments, list(copies.values()), set(edges.values()), *state)
            self._open.append(_Span(call, _next_number(), len(self._recorder.made), edges))

    def _leave(self, own_name: str, layer: nn.Module, args: Any, result: Any) -> Any:
        with torch._C.DisableTorchFunction():
            span = self._open.pop()
            result = _with_own_nodes(result, args, span.first_node)
            call, span.end_node = span.call, _next_number()
            for name, output in named_tensors("output", result):
                call.outputs[name] = self._copy(output, reuse=False)
                if _is_tracked(output):
                    span.outputs.setdefault(_edge(output), name)
                else:
                    call.detached.add(name)
            buffers = {name: held.detach().to("cpu", copy=True) for name, held in layer.named_buffers(prefix=own_name)}
            call.buffers = self._names.to_reference(buffers)
            call.decisions = self._recorder.made[span.first_decision :]
            self.calls.append(call)
            self._spans.append(span)
        return result

    def _copy(self, tensor: torch.Tensor, reuse: bool) -> Any:
        """One layer's output is mostly the next one's input, unless something like `x += shortcut` changed it."""
        version, copy = self._copies.get(tensor, (None, None))
        if not reuse or version != tensor._version:
            copy = (tensor.dequantize() if tensor.is_quantized else tensor.detach()).to("cpu", copy=True)
            copy = self._keeper.keep(copy)
            self._copies[tensor] = tensor._version, copy
        return copy


def without_caches(arguments: Any) -> Any:
    """transformers hands each block an empty one to fill. A second call would find the first one's keys there."""

    def is_a_cache(value: Any) -> bool:
        return hasattr(value, "get_seq_length")

    return pytree.tree_map_only(is_a_cache, lambda _: None, arguments, is_leaf=is_a_cache)


def _with_own_nodes(result: Any, args: Any, first_node: int) -> Any:
    """Clones the outputs at which the gradient from outside could not be told from the layer's own doings."""
    tracked = [leaf for leaf in pytree.tree_leaves(result) if torch.is_tensor(leaf) and _is_tracked(leaf)]
    given = {id(_base(leaf)) for leaf in pytree.tree_leaves(args) if torch.is_tensor(leaf)}
    clones = {
        id(output): output.clone()
        for output in tracked
        if (len(tracked) > 1 or output._is_view() or output._backward_hooks)
        and id(_base(output)) not in given
        and _base(output).grad_fn is not None
        and _number(_base(output).grad_fn) >= first_node
    }
    return pytree.tree_map_only(torch.Tensor, lambda leaf: clones.get(id(leaf), leaf), result) if clones else result


def _collector(into: dict[Any, torch.Tensor], key: int | str, index: int) -> Callable[..., None]:
    def collect(gradients: tuple[torch.Tensor | None, ...], *_: Any) -> None:
        if (gradient := gradients[index]) is not None:
            copy = gradient.detach().to_dense().to("cpu", copy=True)
            into[key] = into[key].double() + copy if key in into else copy

    return collect


def is_channels_last(call: Call) -> bool:
    return any(map(_is_channels_last, call.inputs))


def _is_channels_last(held: torch.Tensor) -> bool:
    if held.ndim != 4 or held.layout != torch.strided or held.is_nested:
        return False
    copy = torch.empty_like(held, device="meta", dtype=torch.float32)  # A copy closes the gaps of a slice.
    return copy.stride(1) == 1 and not copy.is_contiguous()


def graph_of(loss: torch.Tensor) -> set[Any]:
    found: set[Any] = set()
    waiting = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [target for target, _ in node.next_functions]
    return found


def _base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def _is_tracked(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _edge(tensor: torch.Tensor) -> Edge:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def _number(node: Any) -> int:
    return int(node._sequence_nr())


def _next_number() -> int:
    return int(torch._C._autograd._get_sequence_nr())


def backward(loss: torch.Tensor) -> None:
    """Where torch only warns, attention keeps its faster algorithm. So it is not lenient during those nodes."""
    if torch.are_deterministic_algorithms_enabled() and torch.is_deterministic_algorithms_warn_only_enabled():
        for node in (node for node in graph_of(loss) if "Attention" in node.name()):
            node.register_prehook(lambda *_: torch._C._set_deterministic_algorithms(True, warn_only=False))
            node.register_hook(lambda *_: torch._C._set_deterministic_algorithms(True, warn_only=True))
    loss.backward()
