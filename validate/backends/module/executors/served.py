"""`--precision stored`: a module as it is served, with weights of the type that they are stored in and no autocast."""

import torch
from torch import nn

from zoo.models.stored import type_as_stored
from zoo.validate.backends.module.eager import EagerRuntime
from zoo.validate.core.runtime import Runtime


class ServedRuntime(EagerRuntime):
    @classmethod
    def of(cls, module: nn.Module, device: torch.device, algorithms: str) -> "ServedRuntime":
        runtime = cls(module, device, "fp32", algorithms, dtype=type_as_stored(module))
        if runtime.stored_type:
            runtime.precision = f"stored-{runtime.arithmetic}"
            runtime.is_as_stored = True
        else:
            runtime.note("the weights are not stored in a 16-bit type, so --precision stored is fp32 here")
        return runtime

    def float_copy(self) -> Runtime | None:
        """It is the model's own code on its own weights, so rounding has no fault to hide."""
        return None
