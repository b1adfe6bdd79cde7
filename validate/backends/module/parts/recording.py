"""Writes down the ATen operators that a block runs, forwards and backwards, as plain Python."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from zoo.errors import BadInput
from zoo.models.batch import named_outputs
from zoo.validate.backends.module.eager import EagerRuntime
from zoo.validate.backends.module.operators.trace import storage_of
from zoo.validate.backends.module.state import tensors_of
from zoo.validate.core.runtime import Setup, Tensors


@dataclass(frozen=True)
class Program:
    lines: list[str]  # of a function that takes the dict `t`
    tensors: Tensors  # on the CPU


@dataclass(frozen=True)
class _Step:
    text: str
    makes: set[str]
    reads: set[str]
    writes: set[int]  # storages


def program_of(
    runtime: EagerRuntime, setup: Setup, result: str, outputs: list[str], renamed: Callable[[Tensors], Tensors]
) -> Program:
    """`result` is one of the reference's `outputs`, "gradient of NAME" or "buffer NAME"."""
    runtime.watch(setup)  # It finds the dropout.
    runtime.run(setup)  # An executor makes its graph.
    with runtime.prepared(setup):
        batch = runtime.workarounds.placed(setup.batch, runtime.device, runtime.channels_last)
        sources = {f"input:{name}": held for name, held in batch.tensors.items()} | tensors_of(runtime.module)
        for held in (held for held in batch.tensors.values() if held.is_floating_point()):
            held.requires_grad_(setup.objective is not None)
        with _Recording(sources) as recording:
            with runtime.autocast():
                fed = replace(batch, inputs=tree_map_only(torch.Tensor, torch.clone, batch.inputs))
                found = dict(zip(outputs, named_outputs(runtime.forward(fed, setup, None)).values(), strict=False))
            if result.startswith("gradient of "):
                found = {
                    f"gradient of {name}": held for name, held in renamed(_gradients(found, sources, recording)).items()
                }
            elif result.startswith("buffer "):
                found = {f"buffer {name}": held for name, held in renamed(dict(runtime.module.named_buffers())).items()}
            return recording.program(found.get(result))


def _gradients(outputs: Tensors, sources: Tensors, recording: "_Recording") -> Tensors:
    ends = {name: held for name, held in outputs.items() if held.requires_grad}
    leaves = {name: held for name, held in sources.items() if held.requires_grad}
    with torch.utils._python_dispatch._disable_current_modes():
        noise = torch.Generator().manual_seed(0)
        incoming = [torch.randn(one.shape, generator=noise, dtype=torch.float32).to(one) for one in ends.values()]
    recording.labels |= {id(held): f"incoming gradient of {name}" for name, held in zip(ends, incoming, strict=True)}
    found = torch.autograd.grad([*ends.values()], [*leaves.values()], incoming, allow_unused=True) if ends else ()
    return {name: held for name, held in zip(leaves, found, strict=False) if held is not None}


class _Recording(TorchDispatchMode):
    def __init__(self, given: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.labels = {id(held): name for name, held in given.items()}
        self.variables: dict[int, tuple[str, torch.Tensor]] = {}  # Each tensor is kept, so that its id stays its own.
        self.given: dict[str, tuple[str, torch.Tensor]] = {}  # by variable
        self.steps: list[_Step] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._recorded(func, args, kwargs or {})

    def _recorded(self, func: Any, args: Any, kwargs: Any) -> Any:
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        texts = [*map(self._text, args), *(f"{key}={self._text(value)}" for key, value in kwargs.items())]
        reads, result = set(map(self._text, operands)), func(*args, **kwargs)
        made = result if isinstance(result, tuple | list) else [result]
        if func is torch.ops.aten.detach.default:
            self.variables[id(result)] = self._text(args[0]), result
        elif any(isinstance(one, torch.Tensor) for one in made):
            names = [self._variable(one) if isinstance(one, torch.Tensor) else "_" for one in made]
            target = names[0] if result is made[0] else f"[{', '.join(names)}]"
            # Batch norm updates its statistics, and its schema does not say so.
            changed = operands[:1] if func._schema.is_mutable else operands[3:] * ("batch_norm" in func.__name__)
            call = f"{target} = {'' if func.namespace == 'aten' else 'torch.ops.'}{func}({', '.join(texts)})"
            self.steps.append(_Step(call, set(names), reads, set(map(storage_of, changed))))
        return result

    def program(self, result: torch.Tensor | None) -> Program:
        """Without the steps that the result does not need."""
        last = "None" if result is None else self._text(result)
        storages = {name: storage_of(held) for name, held in self.variables.values()}
        needed, lines = {last}, [f"return {last}"]
        for step in reversed(self.steps):
            if step.makes & needed or step.writes & {storages.get(name) for name in needed}:
                needed |= step.reads
                lines.insert(0, step.text)
        return Program(lines, dict(entry for name, entry in self.given.items() if name in needed))

    def _variable(self, tensor: torch.Tensor) -> str:
        return self.variables.setdefault(id(tensor), (f"v{len(self.variables)}", tensor))[0]

    def _text(self, value: Any) -> str:
        """Only literals: a name from a file appears nowhere but inside one."""
        if isinstance(value, torch.Tensor):
            if id(value) not in self.variables:
                label = self.labels.get(id(value), f"constant {len(self.given)}")
                self.given[name := self._variable(value)] = label, value.detach().to("cpu", copy=True)
                moved = "" if value.device.type == "cpu" else f".to({str(value.device)!r})"
                self.steps.append(_Step(f"{name} = t[{label!a}].clone(){moved}", {name}, set(), set()))
            return self.variables[id(value)][0]
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._text, value))}]"
        if isinstance(value, torch.device):
            return f"torch.device({str(value)!r})"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float({str(value)!r})"
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return str(value)
        if value is None or type(value) in (bool, int, float, complex, str):
            return ascii(value)
        raise BadInput(f"an operator takes a {type(value).__name__}, which a script can't hold")
