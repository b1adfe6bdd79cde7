"""Leaves large weights in their stored type, and widens each only for the operator that uses it."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from zoo.validate.core import spilling

SLICE = 1 << 22  # values of a table or a matrix that are widened at a time
_ABOUT_THE_TENSOR = {"size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "is_complex", "data_ptr"}
_ABOUT_THE_TENSOR |= {"storage_offset", "__len__", "__hash__", "register_hook", "requires_grad_"}
_VIEWS = {"t", "transpose", "permute", "__getitem__", "select", "narrow", "detach"}
_PRODUCTS = {"linear", "addmm", "matmul", "mm"}  # Without gradients, nothing of their operands outlives the call.
_TENSOR_ATTRIBUTES = ("data", "T", "mT", "H", "mH", "real")
_IN_PLACE = re.compile(r"\w*[^_]_|__(setitem|iadd|isub|imul|idiv|itruediv|ipow|set)__")


class NotOnDemand(RuntimeError):
    """The model changes a weight as it runs, so it must hold its own copy."""


class OnDemand(TorchFunctionMode):
    """To the model's code, `weights` seem to be of the type `wide`."""

    def __init__(self, weights: list[torch.Tensor], wide: torch.dtype) -> None:
        super().__init__()
        is_heavy = sum(held.numel() for held in weights) >= spilling.HEAVY
        self.keeper = spilling.Keeper(0) if is_heavy else None  # for the activations that wait for the backward pass
        self.wide, self.narrow = wide, WeakIdKeyDictionary(dict.fromkeys(weights, True))
        self.sources = WeakIdKeyDictionary()  # of the wide copies that are still in use

    @contextmanager
    def active(self) -> Iterator[None]:
        """The backward pass widens each weight again, so that no wide copy waits for it."""
        with self, torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
            yield

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not any(self._is_narrow(leaf) for leaf in tree_leaves((args, kwargs))):
            return func(*args, **kwargs)
        name, is_first = getattr(func, "__name__", ""), bool(args) and self._is_narrow(args[0])
        attribute = getattr(getattr(func, "__self__", None), "__name__", "") if name == "__get__" else None
        if attribute == "dtype":
            return self.wide
        with torch._C.DisableTorchFunction():
            if is_first and (name in _ABOUT_THE_TENSOR or attribute not in (None, *_TENSOR_ATTRIBUTES)):
                return func(*args, **kwargs)
            if (is_first and _IN_PLACE.fullmatch(name)) or self._is_narrow(kwargs.get("out")) or kwargs.get("max_norm"):
                raise NotOnDemand(f"{name} changes a weight")
            is_tracked = is_first and args[0].requires_grad and torch.is_grad_enabled()
            if attribute == "data" or (is_first and not is_tracked and (name in _VIEWS or attribute)):
                self.narrow[view := func(*args, **kwargs)] = True
                return view
            if (result := self._in_slices(name, args, kwargs)) is not None:
                return result
            if name in _PRODUCTS and not torch.is_grad_enabled():
                args = self._with_one_in_the_buffer(args)
            args, kwargs = tree_map_only(self._is_narrow, self._widened, (args, kwargs))
        return func(*args, **kwargs)

    def _is_narrow(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value in self.narrow and _type_of(value) != self.wide

    def _widened(self, weight: torch.Tensor) -> torch.Tensor:
        wide: torch.Tensor = _Widen.apply(weight, self.wide)
        self.sources[wide] = weight.detach(), wide._version
        return wide

    def _with_one_in_the_buffer(self, args: Any) -> Any:
        """Fresh memory for each matrix costs page faults, and leaves the heap full of gaps."""
        for at, held in enumerate(args):
            if self._is_narrow(held) and held.numel() <= SLICE and held.is_contiguous():
                return (*args[:at], self._buffer[: held.numel()].view(held.shape).copy_(held), *args[at + 1 :])
        return args

    @cached_property
    def _buffer(self) -> torch.Tensor:
        return torch.empty(SLICE, dtype=self.wide, device="cpu")

    def _in_slices(self, name: str, args: Any, kwargs: Mapping[str, Any]) -> torch.Tensor | None:
        if len(args) < 2 or not self._is_narrow(args[1]) or self._is_narrow(args[0]):
            return None
        if (
            name == "embedding"
            and args[1].is_leaf
            and not (args[3:] or kwargs.get("sparse") or kwargs.get("scale_grad_by_freq"))
        ):
            return torch.as_tensor(_Lookup.apply(*args[:2], next(iter(args[2:]), kwargs.get("padding_idx")), self.wide))
        if args[1].numel() <= SLICE or torch.is_autocast_enabled("cpu"):
            return None
        if name == "linear" and args[1].ndim == 2:
            product: torch.Tensor = _Product.apply(args[0].to(self.wide), args[1])
            return product if (bias := next(iter(args[2:]), kwargs.get("bias"))) is None else product + bias
        if name.endswith("grouped_mm") and args[1].ndim == 3 and not torch.is_grad_enabled():
            return grouped_product(*args, **kwargs)
        return None

    def _pack(self, tensor: torch.Tensor) -> Any:
        with torch._C.DisableTorchFunction():
            base = tensor if tensor._base is None else tensor._base
            weight, version = self.sources.get(base, (None, None))
            if weight is None or version != base._version:
                is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.is_contiguous()
                return self.keeper.keep(tensor.detach()) if self.keeper and is_plain else tensor.detach()
            return weight, tensor.shape, tensor.stride(), tensor.storage_offset()

    def _unpack(self, packed: Any) -> torch.Tensor:
        if isinstance(packed, spilling.Spilled):
            return packed.read()
        return packed[0].to(self.wide).as_strided(*packed[1:]) if isinstance(packed, tuple) else packed


def grouped_product(rows: torch.Tensor, experts: torch.Tensor, offs: torch.Tensor, **unset: Any) -> torch.Tensor:
    """torch's grouped_mm, an expert at a time and in any type. Rows past the last expert's belong to none."""
    if experts.ndim != 3 or any(value is not None for value in unset.values()):
        raise NotImplementedError("this form of grouped_mm has no counterpart in a wider type")
    *groups, rest = rows.tensor_split(offs.tolist())
    products = [group @ expert.to(rows.dtype) for group, expert in zip(groups, experts, strict=True)]
    return torch.cat([*products, rest.new_zeros(len(rest), experts.shape[-1])])


def _type_of(tensor: torch.Tensor) -> torch.dtype:
    with torch._C.DisableTorchFunction():
        return tensor.dtype


def _gradient_type(weight: torch.Tensor) -> torch.dtype:
    return (weight.grad_dtype if weight.is_leaf else None) or weight.dtype


class _Widen(torch.autograd.Function):
    """Unlike a cast, it does not round the gradient to the weight's own type."""

    @staticmethod
    def forward(context: Any, weight: torch.Tensor, wide: torch.dtype) -> torch.Tensor:
        return weight.to(wide, copy=True)

    @staticmethod
    def backward(context: Any, *incoming: torch.Tensor) -> Any:
        return incoming[0], None


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, ids: torch.Tensor, table: torch.Tensor, padding: int | None, wide: torch.dtype) -> Any:
        context.ids, context.table, context.padding = ids, table, padding
        return torch.embedding(table, ids).to(wide)

    @staticmethod
    def backward(context: Any, *incoming: torch.Tensor) -> Any:
        table, (rows, places) = context.table, context.ids.flatten().long().unique(return_inverse=True)
        sums = (
            incoming[0].new_zeros(len(rows), table.shape[1]).index_add_(0, places, incoming[0].reshape(len(places), -1))
        )
        sums[rows == (-1 if context.padding is None else context.padding % len(table))] = 0
        values = sums.to(_gradient_type(table))  # Sparse, so that a tied head's gradient takes it in without a copy.
        return None, torch.sparse_coo_tensor(rows[None], values, table.shape, check_invariants=False), None, None


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, given: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(given)
        context.matrix, rows = matrix, given.reshape(-1, given.shape[-1])
        result = given.new_empty(*given.shape[:-1], len(matrix))
        for part, wide in _slices(matrix, given.dtype):
            result.view(-1, len(matrix))[:, part] = rows @ wide.T
        return result

    @staticmethod
    def backward(context: Any, *incoming: torch.Tensor) -> Any:
        (given,), matrix = context.saved_tensors, context.matrix
        rows, of_result = given.reshape(-1, given.shape[-1]), incoming[0].reshape(-1, len(matrix))
        of_rows = torch.zeros_like(rows)
        of_matrix = torch.empty(matrix.shape, dtype=_gradient_type(matrix)) if context.needs_input_grad[1] else None
        for part, wide in _slices(matrix, given.dtype):
            of_rows.addmm_(of_result[:, part], wide)
            if of_matrix is not None:
                of_matrix[part] = torch.mm(of_result[:, part].T, rows, out=wide)
        return of_rows.view(given.shape), of_matrix


def _slices(matrix: torch.Tensor, wide: torch.dtype) -> Iterator[tuple[slice, torch.Tensor]]:
    """All in one buffer, since fresh memory costs more than the arithmetic."""
    count = max(SLICE // 2 // matrix.shape[1], 1)
    buffer = torch.empty(count, matrix.shape[1], dtype=wide)
    for start in range(0, len(matrix), count):
        part = matrix.detach()[start : start + count]
        yield slice(start, start + count), buffer[: len(part)].copy_(part)
