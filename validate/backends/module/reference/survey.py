"""What one run of a module shows about its weights: which it uses, and what it computes from them."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from zoo.models.batch import named_outputs
from zoo.validate.backends.module.eager import EagerRuntime
from zoo.validate.backends.module.state import tensors_of
from zoo.validate.core import metrics
from zoo.validate.core.decisions import operator_name
from zoo.validate.core.origins import Origin, Survey
from zoo.validate.core.runtime import Setup, Tensors

_PRODUCTS = {"linear", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))}
_NORM_ARGUMENTS = ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")


def survey(module: nn.Module, setup: Setup) -> Survey:
    runtime = _Surveying(module, dtype=torch.float32)
    runtime.run(setup)
    return runtime.found


def influence(module: nn.Module, setup: Setup, names: Collection[str], outputs: Collection[str]) -> Tensors:
    """By the gradient of the outputs. A tensor that can have none counts as reached."""
    runtime, chance = EagerRuntime(module, dtype=torch.float32), torch.Generator().manual_seed(setup.seed)
    reached = {name: torch.ones_like(setup.weights[name], dtype=torch.bool) for name in names}
    with runtime.prepared(setup), torch.enable_grad(), ExitStack() as undo, suppress(RuntimeError):
        leaves = {}
        for name, held in tensors_of(module).items():
            undo.callback(held.requires_grad_, held.requires_grad)
            if held.requires_grad_(name in names and held.is_floating_point() and "running_" not in name).requires_grad:
                leaves[name] = held
        batch = runtime.workarounds.placed(setup.batch, runtime.device, False)
        found = named_outputs(runtime.forward(batch, setup, None))
        if not (ends := [held for name, held in found.items() if name in outputs and held.is_floating_point()]):
            return reached
        ends = [held for held in ends if held.requires_grad]
        directions = [torch.randn(held.shape, generator=chance) for held in ends]
        gradients = torch.autograd.grad(ends, [*leaves.values()], directions, allow_unused=True) if ends else ()
        reached = {name: held for name, held in reached.items() if name not in leaves}
        reached |= {name: own.to_dense() != 0 for name, own in zip(leaves, gradients, strict=False) if own is not None}
    return reached


class _Surveying(EagerRuntime):
    def forward(self, batch: Any, setup: Setup, recorder: Any) -> Any:
        self.found = Survey()
        with self.intercepting(setup, recorder), _Following(tensors_of(self.module), self.found):
            return batch.feed(self.module)


class _Following(TorchFunctionMode):
    """Follows each value that depends on no input, until it meets one that does."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], found: Survey) -> None:
        super().__init__()
        self.tensors, self.found = tensors, found
        self.names = {id(tensor): name for name, tensor in tensors.items()}
        self.constants = WeakIdKeyDictionary({tensor: (name,) for name, tensor in tensors.items()})
        self.products, self.noted = WeakIdKeyDictionary(), WeakIdKeyDictionary()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator_name(func)
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        constant = [tensor for tensor in given if tensor in self.constants]
        sources = tuple(dict.fromkeys(source for tensor in constant for source in self.constants[tensor]))
        self.found.used.update(sources)
        for tensor in constant if len(constant) < len(given) else ():
            self._note(tensor)
        if name == "batch_norm" and args and args[0] in self.products:
            self.found.computed += self._folded(dict(zip(_NORM_ARGUMENTS, args, strict=False)) | kwargs)
        result = func(*args, **kwargs)
        results = [
            leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor) and id(leaf) not in self.names
        ]
        for made in results:
            self.constants.pop(made, None)  # An operator that works in place gives it a new meaning.
            self.products.pop(made, None)
        if len(constant) == len(given):
            for made in results:
                self.constants[made] = sources
        elif name in _PRODUCTS and len(args) > 1 and (matrix := self.names.get(id(args[1]))):
            self.found.input_sizes[matrix] = max(self.found.input_sizes.get(matrix, 0.0), metrics.rms(args[0]))
            self.found.groups[matrix] = args[6] if len(args) > 6 else kwargs.get("groups", 1)
            self.products[result] = matrix, args[2] if len(args) > 2 else kwargs.get("bias"), int("transpose" in name)
        return result

    def _note(self, tensor: torch.Tensor) -> None:
        sources = self.constants.get(tensor)
        if not sources or id(tensor) in self.names or tensor in self.noted or not tensor.is_floating_point():
            return
        self.noted[tensor] = True
        sizes = {source: self.tensors[source].numel() for source in sources}
        if id(tensor._base) not in self.names or tensor.numel() < sizes[sources[0]]:
            covers = tuple(source for source, size in sizes.items() if size <= tensor.numel())
            values = tensor.detach().to_dense().clone()
            self.found.computed.append(Origin(max(sizes, key=sizes.__getitem__), values, covers, is_computed=True))

    def _folded(self, norm: dict[str, Any]) -> Iterator[Origin]:
        matrix, bias, axis = self.products[norm["input"]]
        weight = self.tensors[matrix].detach().clone()
        names = {key: self.names.get(id(held)) for key, held in (norm | {"input": bias}).items()}
        if not (names.get("running_var") and names.get("running_mean")) or len(norm["running_var"]) != weight.size(
            axis
        ):
            return

        def value(held: torch.Tensor | None, otherwise: float) -> torch.Tensor:
            return torch.tensor(otherwise) if held is None else held.detach().double()

        factor = value(norm.get("weight"), 1) / (value(norm["running_var"], 1) + norm.get("eps", 1e-5)).sqrt()
        by_row = factor.view(-1, *[1] * (weight.ndim - 1 - axis))
        shift = (value(bias, 0) - value(norm["running_mean"], 0)) * factor

        def origin(name: str, values: torch.Tensor, parts: tuple[str, ...]) -> Origin:
            covers = (name, *filter(None, map(names.get, parts)))
            return Origin(name, values.float(), covers, is_computed=True, norm=names["running_var"])

        yield replace(
            origin(matrix, weight * by_row, ("weight", "running_var")),
            solve=lambda other: (other / by_row).float().where(by_row.abs() > 1e-20, weight),
        )
        values = shift + value(norm.get("bias"), 0)
        yield replace(
            origin(names.get("bias") or str(names["running_mean"]), values, ("input", "running_mean")),
            solve=(lambda other: (other - shift).float()) if names.get("bias") else None,
            matrix=matrix,
        )
