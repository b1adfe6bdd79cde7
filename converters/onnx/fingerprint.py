"""Tells whether two traces do the same arithmetic."""

from collections.abc import Callable
from typing import Any

import torch
import xxhash
from torch import fx
from torch.export.graph_signature import InputKind

from zoo.converters.onnx.tracing import Sizes, Trace

_ATEN = torch.ops.aten
_NO_ARITHMETIC = (_ATEN.contiguous.default, _ATEN.alias.default)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_TO_THE_END = 2**62


def fingerprint(trace: Trace, fixed: Sizes) -> str:
    """Of the operators, their arguments and the constants that the outputs depend on, at the sizes in `fixed`."""

    def size_text(size: Any) -> str | None:
        if not isinstance(size, _SYMBOLIC):
            return repr(size)
        value = trace.in_names(size.node.expr, fixed)
        if any(symbol.name not in trace.sizes for symbol in value.free_symbols):
            return None
        return repr(float(value)) if value.is_number and isinstance(size, torch.SymFloat) else str(value)

    inputs, position = [], 0
    for spec in trace.program.graph_signature.input_specs:
        if spec.kind == InputKind.USER_INPUT:
            inputs.append(f"input {(position := position + 1)}")
        elif spec.kind == InputKind.CONSTANT_TENSOR:  # Its name says nothing of its values.
            inputs.append(_digest_of(trace.program.constants[str(spec.target)]))
        else:
            inputs.append(f"{spec.kind} {spec.target}")
    return _of_graph(trace.program.graph_module, inputs, size_text)


def _of_graph(module: fx.GraphModule, inputs: list[str], size_text: Callable[[Any], str | None]) -> str:
    keys: dict[fx.Node, str] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    last_write = ""  # A write in place reaches the outputs through no edge, so every later key includes it.
    for node in module.graph.nodes:
        value = node.meta.get("val")
        if node.op == "placeholder":
            continue
        if node.op == "get_attr":
            member = getattr(module, node.target)
            if isinstance(member, fx.GraphModule):
                count = len(member.graph.find_nodes(op="placeholder"))
                keys[node] = _of_graph(member, [f"operand {at}" for at in range(count)], size_text)
            else:
                keys[node] = _digest_of(member)
        elif isinstance(value, _SYMBOLIC) and (text := size_text(value)):
            keys[node] = text
        elif node.target in _NO_ARITHMETIC or _is_whole_slice(node, size_text):
            keys[node] = keys[node.args[0]]
        else:
            arguments = fx.node.map_aggregate(
                (node.args, node.kwargs), lambda item: keys[item] if isinstance(item, fx.Node) else repr(item)
            )
            keys[node] = xxhash.xxh3_128_hexdigest(f"{node.target} {arguments} {last_write}".encode())
            schema = getattr(node.target, "_schema", None)
            if isinstance(node.target, torch._ops.HigherOrderOperator) or (schema and schema.is_mutable):
                last_write = keys[node]
    return keys[module.graph.output_node()]


def _is_whole_slice(node: fx.Node, size_text: Callable[[Any], str | None]) -> bool:
    """torch leaves these out where it knows the size."""
    if node.target != _ATEN.slice.Tensor or node.kwargs:
        return False
    given: list[Any] = [item.meta.get("val") if isinstance(item, fx.Node) else item for item in node.args]
    tensor, axis, start, end, step = given + [None, 0, None, None, 1][len(given) :]
    if tensor is None or size_text(start) not in ("None", "0") or size_text(step) != "1":
        return False
    stop, size = size_text(end), size_text(tensor.shape[axis])
    if stop and stop.isdigit():
        return int(stop) >= (int(size) if size and size.isdigit() else _TO_THE_END)
    return stop is not None and stop in ("None", size)


def _digest_of(tensor: Any) -> str:
    flat = tensor.detach().cpu().resolve_conj().reshape(-1).contiguous()
    return f"{tensor.dtype} {tuple(tensor.shape)} {xxhash.xxh3_128_hexdigest(flat.view(torch.uint8).numpy())}"
