"""Traces a module at given sizes, and reads from the trace at which other sizes it holds."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import nn
from torch.onnx._internal.exporter import _capture_strategies, _flags

from zoo.converters.onnx import conditions
from zoo.converters.onnx.conditions import Operand, term
from zoo.models.batch import Batch, named_outputs
from zoo.tasks.media.base import Axes

Sizes = dict[str, int]
Derive = Callable[[dict[str, torch.Tensor], Batch], dict[str, torch.Tensor]]  # further outputs, from the model's


@dataclass(frozen=True)
class Outputs:
    derive: Derive | None = None
    only: Collection[str] = ()


class Plain(nn.Module):
    """Takes and returns plain tensors."""

    def __init__(self, module: nn.Module, batch: Batch, outputs: Outputs) -> None:
        super().__init__()
        self.model, self.batch, self.outputs, self.training = module, batch, outputs, False

    def named(self, tensors: tuple[torch.Tensor, ...]) -> dict[str, torch.Tensor]:
        batch = self.batch.with_tensors(tensors)
        outputs = named_outputs(batch.feed(self.model))
        outputs |= self.outputs.derive(outputs, batch) if self.outputs.derive else {}
        return {name: held for name, held in outputs.items() if name in (self.outputs.only or outputs)}

    def forward(self, tensors: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        return tuple(self.named(tensors).values())


@dataclass
class Trace:
    program: torch.export.ExportedProgram
    sizes: Sizes
    axes: list[tuple[str, Any]]  # each dynamic axis of each input: its name, and its size as an int or a SymInt

    @property
    def fixed(self) -> Sizes:
        """The sizes that the trace took for constants."""
        return {name: self.sizes[name] for name, size in self.axes if _expression(size).is_number}

    def in_names(self, expression: Any, fixed: Sizes) -> Any:
        """With torch's symbols replaced by the names of sizes, or by the numbers in `fixed`."""
        values = {name: _symbol(name) for name in self.sizes} | {key: sympy.Integer(n) for key, n in fixed.items()}
        return expression.xreplace(
            {_expression(size): values[name] for name, size in reversed(self.axes) if _expression(size).is_Symbol}
        )

    def guards(self) -> list[Operand]:
        """All that torch has assumed of the sizes so far. One that can't be read leaves only the traced sizes."""
        try:
            found = [conditions.from_sympy(item, self.sizes) for item in self._assumptions()]
        except NotImplementedError:
            found = [term("Equal", name, float(size)) for name, size in self.sizes.items()]
        return [guard for guard in dict.fromkeys(found) if guard is not True]

    def _assumptions(self) -> Iterator[Any]:
        for name, size in self.axes:
            yield sympy.Eq(_symbol(name), self.in_names(_expression(size), {}))
        symbolic = [size.node for _, size in self.axes if isinstance(size, torch.SymInt)]
        if not symbolic:
            return
        known: Any = symbolic[0].shape_env
        assumed = [guard.expr for guard in known.guards]
        assumed += [check.expr for checks in known.deferred_runtime_asserts.values() for check in checks]
        for symbol in {symbol for node in symbolic for symbol in node.expr.free_symbols}:
            span = known.var_to_range[symbol]
            assumed += [
                symbol >= span.lower,
                *([symbol <= span.upper] if isinstance(span.upper, sympy.Integer) else []),
            ]
        for expression in map(known.replace, assumed):
            # The others are about a tensor's values, such as the length of a selection, and choose no branch.
            if not any(map(known.is_unbacked_symint, expression.free_symbols)):
                yield self.in_names(expression, {})


class Tracer:
    def __init__(
        self, module: nn.Module, batch: Batch, axes: Axes, outputs: Outputs | None = None, has_batch: bool = True
    ) -> None:
        self.plain, self.inputs = Plain(module, batch, outputs or Outputs()), batch.tensors
        self.sizes: Sizes = {"batch": batch.size} if has_batch else {}
        self.axes = [self._named(tensor, axes.get(name, {})) for name, tensor in self.inputs.items()]
        self._strategies = list(_capture_strategies.CAPTURE_STRATEGIES[:2])  # non-strict, then strict

    def _named(self, tensor: torch.Tensor, wanted: dict[int, str]) -> dict[int, str]:
        """Axes share a name only where they have one size."""
        named = {0: "batch"} if tensor.shape[:1] == (self.sizes.get("batch"),) else {}
        for at, name in wanted.items():
            if at not in named:
                named[at] = (
                    name if self.sizes.get(name, tensor.shape[at]) == tensor.shape[at] else f"{name}_{tensor.shape[at]}"
                )
                self.sizes[named[at]] = tensor.shape[at]
        return named

    def sizes_of(self, batch: Batch) -> Sizes:
        pairs = zip(batch.tensors.values(), self.axes, strict=True)
        return {name: tensor.shape[at] for tensor, axes in reversed(list(pairs)) for at, name in axes.items()}

    def shapes(self, sizes: Sizes) -> list[list[int]]:
        return [
            [sizes[axes[at]] if at in axes else size for at, size in enumerate(tensor.shape)]
            for tensor, axes in zip(self.inputs.values(), self.axes, strict=True)
        ]

    def samples(self, sizes: Sizes, batch: Batch | None = None) -> tuple[torch.Tensor, ...]:
        """The traced batch or another, cut or repeated to these sizes."""
        samples = []
        for tensor, axes in zip((batch.tensors if batch else self.inputs).values(), self.axes, strict=True):
            for axis, name in axes.items():
                tensor = tensor.index_select(axis, torch.arange(sizes[name], device=tensor.device) % tensor.shape[axis])
            samples.append(tensor.detach().clone())
        return tuple(samples)

    def run(self, sizes: Sizes) -> dict[str, torch.Tensor]:
        with torch.no_grad(), _attributes_restored(self.plain):
            return self.plain.named(self.samples(sizes))

    def takes(self, sizes: Sizes, batch: Batch) -> bool:
        """A text that is cut short may lose the tokens that stand for its image."""
        with suppress(Exception), torch.no_grad(), _attributes_restored(self.plain):
            return bool(self.plain.named(self.samples(sizes, batch)))
        return False

    def trace(self, sizes: Sizes) -> Trace:
        """A size of 1 is traced as a constant: torch assumes without a guard that a dynamic one is larger."""
        pairs = zip(self.inputs.values(), self.shapes(sizes), strict=True)
        blanks = self.samples(sizes) if sizes == self.sizes else tuple(like.new_empty(shape) for like, shape in pairs)
        # DYNAMIC fails where `len(x)` would fix a size, and the strict strategy, which can follow that, gets its turn.
        kind = torch.export.Dim.DYNAMIC if sizes == self.sizes else torch.export.Dim.AUTO
        dynamic = tuple({at: kind for at, name in axes.items() if sizes[name] > 1} or None for axes in self.axes)
        program = self._capture(blanks, dynamic)
        placeholders = program.graph.find_nodes(op="placeholder")[-len(blanks) :]
        axes = [
            (name, node.meta["val"].shape[at])
            for node, named in zip(placeholders, self.axes, strict=True)
            for at, name in named.items()
        ]
        return Trace(program, sizes, axes)

    @_flags.set_onnx_exporting_flag
    def _capture(self, tensors: tuple[torch.Tensor, ...], dynamic: Any) -> torch.export.ExportedProgram:
        """As torch.onnx.export does it, which would keep the trace to itself."""
        errors = []
        for strategy in self._strategies:
            with _attributes_restored(self.plain):
                result = strategy()(self.plain, (tensors,), {}, dynamic_shapes=(dynamic,))
            if result.exported_program is not None:
                self._strategies = [strategy]  # Only traces of one kind can be compared.
                return _without_idle_squeezes(result.exported_program)
            errors.append(result.exception or RuntimeError("torch.export gave no graph"))
        raise errors[0]


def _without_idle_squeezes(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """torch leaves an axis alone that is not 1, and the exporter would write a Squeeze that ONNX refuses."""
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.squeeze.dim):
        given: Any = node.args[0]
        if given.meta["val"].ndim == node.meta["val"].ndim:
            node.target, node.args = torch.ops.aten.alias.default, (given,)
    return program


@contextmanager
def _attributes_restored(module: nn.Module) -> Iterator[None]:
    """A model may grow a cache at a size that it meets only here."""
    tables = (table for layer in module.modules() for table in (vars(layer), layer._buffers, layer._forward_hooks))
    before: list[Any] = [(table, dict(table)) for table in tables if isinstance(table, dict)]
    try:
        yield
    finally:
        for table, items in before:
            table.clear()
            table.update(items)


def _symbol(name: str) -> Any:
    return sympy.Symbol(name, integer=True, positive=True)


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
