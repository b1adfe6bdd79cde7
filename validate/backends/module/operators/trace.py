"""Records each value that a run computes, forwards and backwards: a sketch, its operands, and where it was made."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from zoo.models.batch import positions_of
from zoo.validate.backends.module.operators.frames import Line, caller
from zoo.validate.backends.module.operators.sketch import Sketch
from zoo.validate.backends.module.state import tensors_of

# A port may spell these out, so the reference also shows the steps inside them.
_COMPOSITE = {"native_layer_norm", "native_group_norm", "_fused_rms_norm", "gelu", "silu", "softplus"}
_COMPOSITE |= {"_softmax", "_safe_softmax", "_log_softmax"}
_MOVES = {"clone", "_to_copy", "_unsafe_view"}
_LARGEST_WEIGHT = 1 << 20  # that is sketched. Weights have their own check.


@dataclass(eq=False)
class Value:
    operator: str  # empty for what the run was given
    shape: torch.Size
    sketch: Sketch | None
    operands: list["Value"] = field(default_factory=list)
    line: Line | None = None
    scope: str = ""
    is_backward: bool = False
    is_moved: bool = False  # It holds all of its operand's values, and no others.
    varies: bool = False  # with a weight or a float input
    is_a_result: bool = False
    cuts_gradient: bool = False
    has_own_code: bool = False  # It is in the backward pass, and not autograd's own work.
    forward: "Value | None" = None  # of which it is the backward pass
    weight: str | None = None


class Trace(TorchDispatchMode):
    """`kept` are the positions that are no padding. Only what is computed `within` that module is sketched."""

    def __init__(
        self, module: nn.Module, kept: torch.Tensor | None, within: str, opens_composites: bool = False
    ) -> None:
        super().__init__()
        self.values: list[Value] = []
        self.kept, self.within, self.opens_composites = kept, f"{within}.".lstrip("."), opens_composites
        self._modules = {id(part): name for name, part in module.named_modules()}
        self._weights = {id(held): name for name, held in tensors_of(module).items()}
        self._made = WeakIdKeyDictionary()  # by tensor: its value, and how often its memory had been written to then
        self._writes: dict[int, list[Value]] = {}  # by storage
        self._by_node: dict[int, Value] = {}  # by autograd's numbers

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._traced(func, args, kwargs or {})

    def _traced(self, func: Any, args: Any, kwargs: Any) -> Any:
        node, where, name = torch._C._current_autograd_node(), caller(self._modules), func.__name__.partition(".")[0]
        given = [leaf for leaf in tree_leaves((args, kwargs)) if _is_plain(leaf)]
        if node is None and where.scope is None:  # The loss, or zoo itself, reads what the model has made.
            for value, _ in filter(None, map(self._made.get, given)):
                value.is_a_result = True
            return func(*args, **kwargs)
        number = torch._C._autograd._get_sequence_nr() - 1  # Autograd has made this operator's node already.
        step = Value(name.rstrip("_"), torch.Size(), None, [], is_backward=bool(node))
        step.forward = forward = self._by_node.get(node._sequence_nr()) if node else None
        step.line = where.line or (forward.line if forward else where.torchs_line)
        step.scope = forward.scope if forward else where.scope or ""
        counts = f"{step.scope}.".startswith(self.within)
        step.operands = [self._value_of(held, counts) for held in given]
        step.varies, step.has_own_code = any(one.varies for one in step.operands), bool(node and where.line)
        is_untracked = node is None and (name == "detach" or not torch.is_grad_enabled())
        step.cuts_gradient = is_untracked and any(held.requires_grad for held in given)
        if counts and self.opens_composites and name in _COMPOSITE and func in decomposition_table:
            self._open(decomposition_table[func], args, kwargs)
        result = func(*args, **kwargs)
        for made in filter(_is_plain, tree_leaves(result)):
            value = replace(step, shape=made.shape)
            value.is_moved = bool(given) and (func.is_view or name in _MOVES) and made.numel() == given[0].numel()
            first = step.operands[0].sketch if given else None
            if value.is_moved and first and self.kept is None and _in_order(made, given[0]):
                value.sketch = first
            elif counts and "empty" not in name and not (func.is_view and not first and made.numel() > _LARGEST_WEIGHT):
                value.sketch = self._sketch(made)
            if node is None:
                self._by_node.setdefault(number, value)
            if func._schema.is_mutable and any(made is held for held in given):
                self._writes.setdefault(storage_of(made), []).append(value)
            elif not (func.is_view or name == "_unsafe_view"):
                self._writes.pop(storage_of(made), None)  # Its memory may have been another's.
            self._keep(made, value)
        return result

    def also_has(self, tensors: Iterable[Any]) -> None:
        """Values for the other side to pair with, which are no steps of this run."""
        self.values += [Value("", held.shape, self._sketch(held)) for held in tensors if _is_plain(held)]

    def _value_of(self, tensor: torch.Tensor, counts: bool) -> Value:
        value, seen = self._made.get(tensor, (None, 0))
        if value is not None and not (later := self._writes.get(storage_of(tensor), [])[seen:]):
            return value
        weight, sources = self._weights.get(id(tensor)), [value, *later] if value else []
        sketch = self._sketch(tensor) if counts and (value or tensor.numel() <= _LARGEST_WEIGHT) else None
        varies = any(one.varies for one in sources) if sources else tensor.is_floating_point()
        is_backward = any(one.is_backward for one in sources)
        return self._keep(
            tensor, Value("", tensor.shape, sketch, sources, None, "", is_backward, False, varies, weight=weight)
        )

    def _keep(self, tensor: torch.Tensor, value: Value) -> Value:
        self._made[tensor] = value, len(self._writes.get(storage_of(tensor), ()))
        self.values.append(value)
        return value

    def _sketch(self, tensor: torch.Tensor) -> Sketch | None:
        where = positions_of("", tensor, self.kept)
        return Sketch.of(tensor if where is None else tensor.masked_fill(~where, 0))

    def _open(self, steps: Callable[..., Any], args: Any, kwargs: Any) -> None:
        with suppress(RuntimeError), torch.no_grad(), _Steps(self):
            steps(*args, **kwargs)


class _Steps(TorchDispatchMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.trace.also_has(tree_leaves(result))
        return result


def _is_plain(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or value.is_nested or value.is_meta or value.is_quantized:
        return False
    return value.layout == torch.strided and value.numel() > 0


def _in_order(made: torch.Tensor, given: torch.Tensor) -> bool:
    return made.dtype == given.dtype and made.is_contiguous() and given.is_contiguous()


def storage_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata) if tensor.layout == torch.strided else id(tensor)
