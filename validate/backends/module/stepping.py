"""The backward pass and the optimizer's step of an eager run, and the copies that are kept of their results."""

from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field, replace
from weakref import WeakValueDictionary

import torch
from torch import nn

from zoo.models.stored import is_large
from zoo.validate.backends.module.capture import Capture, backward
from zoo.validate.backends.module.state import is_library_code
from zoo.validate.backends.module.stock import OptimizerFactory
from zoo.validate.core import metrics
from zoo.validate.core.optimizers import step_from
from zoo.validate.core.runtime import Observation, Setup, Tensors, widened
from zoo.validate.core.weight_map import WeightMap


@dataclass
class Stepper:
    module: nn.Module
    make_optimizer: OptimizerFactory | None
    watched: MutableMapping[str, torch.Tensor] = field(default_factory=WeakValueDictionary)  # its run's gradients

    def optimizer(self, setup: Setup) -> torch.optim.Optimizer | None:
        trained = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        if setup.optimizer is None or not trained:
            return None
        return self.make_optimizer(self.module) if self.make_optimizer else setup.optimizer.build(trained)

    def starting_values(self, setup: Setup) -> Tensors:
        """Of the parameters that a forward pass might set, as one that initializes itself from its first batch does."""
        may_set = setup.objective is not None and not is_library_code(self.module)
        parameters = self.module.named_parameters() if may_set else ()
        return {name: held.detach().clone() for name, held in parameters if not is_large(held)}

    def changed_since(self, start: Tensors) -> Tensors:
        now = dict(self.module.named_parameters())
        changed = (name for name in start.keys() & now.keys() if not metrics.same_bits(now[name].data, start[name]))
        return {name: kept(now[name]) for name in sorted(changed)}

    def gradients(
        self, setup: Setup, loss: torch.Tensor | None, scale: float, capture: Capture, inputs: Tensors
    ) -> Tensors:
        """By the module's own names. None is held twice, unless the optimizer may change it."""
        parameters: Tensors = dict(self.module.named_parameters())
        if loss is not None and loss.requires_grad:
            if capture.calls:
                capture.watch_backward(loss)
            backward(loss.to(torch.promote_types(loss.dtype, torch.float32)) * scale)
            capture.finish_backward()
        found = {name: held.grad for name, held in (inputs | parameters).items() if held.grad is not None}
        may_change = bool(setup.optimizer and (self.make_optimizer or set(setup.optimizer.arguments) != {"lr"}))
        gradients = {}
        for name in list(found):
            gradients[name] = gradient = kept(found[name], copy=scale != 1 or may_change)
            if scale != 1:
                gradients[name] = widened(gradient).div_(scale)
                found[name] = found[name].div_(scale) if setup.optimizer else gradient
            elif metrics.same_bits(watched := self.watched.get(name), gradient) and watched is not None:
                if name in parameters and not found[name].is_sparse and gradient.data_ptr() == found[name].data_ptr():
                    parameters[name].grad = found[name] = watched
                gradients[name] = watched
        return gradients

    def updated(self, seen: Observation, setup: Setup, names: WeightMap) -> Observation:
        if not (optimizer := self.optimizer(setup)) or not setup.optimizer:
            return seen
        parameters: Tensors = dict(self.module.named_parameters())
        callers = {held.data_ptr() for held in setup.weights.values() if is_large(held)}
        for held in parameters.values():
            if is_large(held) and (held.data_ptr() in callers or not callers):
                held.data = held.data.clone()  # It was the caller's own until now.
        factor = setup.optimizer.gamma**setup.steps_done
        state = step_from(optimizer, parameters, names.state_to_candidate(setup.optimizer_state), factor)
        updated = names.to_reference({name: held.detach().cpu() for name, held in parameters.items()})
        return replace(seen, optimizer_state=names.state_to_reference(state), updated=updated)


def all_kept(tensors: Mapping[str, torch.Tensor]) -> Tensors:
    return {name: kept(tensor) for name, tensor in tensors.items()}


def kept(tensor: torch.Tensor, copy: bool = True) -> torch.Tensor:
    plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    plain = widened(plain) if plain.itemsize == 1 else plain  # Few operators take float8.
    return plain.to("cpu", copy=copy, memory_format=torch.contiguous_format).contiguous()
