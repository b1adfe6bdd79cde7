"""The optimizers that `--optimizer` names, and one step of them from a given state."""

import ast
import inspect
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from zoo.errors import BadInput, blaming
from zoo.flags import one_of
from zoo.models.registry import suggestion

CLASSES = {name.lower(): getattr(torch.optim, name) for name in ("SGD", "Adam", "AdamW", "Adagrad", "Adadelta")}
OptimizerState = dict[str, dict[str, torch.Tensor]]  # by parameter
_FORMS = ("foreach", "fused", "capturable")


@dataclass(frozen=True)
class OptimizerSpec:
    name: str
    arguments: Mapping[str, Any]
    gamma: float = 1.0  # the learning rate is multiplied by this after every step

    @classmethod
    def parse(cls, text: str, sgd_rate: float = 0.1) -> "OptimizerSpec":
        """From text such as adam:lr=1e-3,betas=(0.9,0.99),fused."""
        name, _, rest = text.partition(":")
        name = one_of("--optimizer", name, list(CLASSES))
        arguments: dict[str, Any] = {"lr": sgd_rate} if name == "sgd" else {}
        known = [*(set(inspect.signature(CLASSES[name]).parameters) - {"params", "differentiable"}), "gamma"]
        for item in filter(str.strip, re.split(r",(?![^(\[]*[)\]])", rest)):
            key, equals, value = (part.strip().lower() for part in item.partition("="))
            key = key.replace("-", "_")
            if key not in known:
                raise BadInput(
                    f"{name} has no option {key!r}.{suggestion(key, known)} It has {', '.join(sorted(known))}."
                )
            arguments[key] = _parse_value(key, value) if equals else True
        gamma = arguments.pop("gamma", 1.0)
        if not isinstance(gamma, int | float) or gamma <= 0:
            raise BadInput("--optimizer: gamma must be a number above 0.")
        spec = cls(name, arguments, gamma)
        with blaming(f"--optimizer {text}"):
            spec.plain().build([torch.zeros(1, requires_grad=True)])
        if arguments.get("lr") == 0:
            raise BadInput("--optimizer: with lr=0 there is no update to judge.")
        return spec

    def __str__(self) -> str:
        arguments = {**self.arguments, **({"gamma": self.gamma} if self.gamma != 1 else {})}
        return f"{self.name}:{','.join(f'{key}={value}' for key, value in arguments.items())}".rstrip(":")

    def build(self, parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
        optimizer: torch.optim.Optimizer = CLASSES[self.name](parameters, **self.arguments)
        return optimizer

    def plain(self) -> "OptimizerSpec":
        """The textbook loop over tensors, which the fused and foreach forms are judged against."""
        return replace(
            self, arguments={k: v for k, v in self.arguments.items() if k not in _FORMS} | {"foreach": False}
        )


def step_from(
    optimizer: torch.optim.Optimizer, parameters: Mapping[str, torch.Tensor], state: OptimizerState, rate_factor: float
) -> OptimizerState:
    """Update the parameters in place from their gradients, and return the new state on the CPU."""
    on_device = any(group.get("fused") or group.get("capturable") for group in optimizer.param_groups)
    for name, parameter in parameters.items():
        if name in state:
            optimizer.state[parameter] = {
                key: value.to(parameter.device if on_device else "cpu", torch.float32, copy=True)
                if key == "step"
                else torch.empty_like(parameter).copy_(value)
                for key, value in state[name].items()
            }
    for group in optimizer.param_groups:
        group["lr"] = group["lr"] * rate_factor
    optimizer.step()
    return {
        name: {key: value.detach().cpu() for key, value in held.items() if isinstance(value, torch.Tensor)}
        for name, parameter in parameters.items()
        if (held := optimizer.state.get(parameter))
    }


def step_in_float64(
    spec: OptimizerSpec, weight: torch.Tensor, gradient: torch.Tensor, state: dict[str, torch.Tensor] | None, done: int
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """One parameter after the step that follows `done` others, and its new state."""
    parameter = weight.detach().to(torch.promote_types(weight.dtype, torch.float64), copy=True)
    parameter.grad = gradient.to(parameter.dtype)
    after = step_from(spec.plain().build([parameter]), {"": parameter}, {"": state} if state else {}, spec.gamma**done)
    return parameter.detach(), after.get("", {})


def _parse_value(key: str, text: str) -> Any:
    try:
        value = ast.literal_eval(text.title() if text in ("true", "false") else text)
        if all(math.isfinite(number) for number in (value if isinstance(value, tuple | list) else [value])):
            return tuple(map(float, value)) if isinstance(value, tuple | list) else value
    except (ValueError, SyntaxError, TypeError):
        pass
    raise BadInput(f"--optimizer: {key} takes a number, true, false or a pair such as (0.9,0.99), not {text!r}.")
