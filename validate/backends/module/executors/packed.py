"""Runs a quantized module: torch's own layers, which work only on the CPU, and torchao's tensors. Both run eagerly."""

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from zoo.errors import BadInput, blaming
from zoo.models import torchao
from zoo.validate.backends.module.eager import EagerRuntime
from zoo.validate.backends.module.pairing import Pairing
from zoo.validate.core.runtime import Runtime, Setup, Watch
from zoo.validate.core.subject import Request
from zoo.validate.devices import accelerators


class PackedRuntime(EagerRuntime):
    is_baseline = sees_layouts = shows_operators = False
    why_no_layers = "no float64 layer rounds as an int8 one does"

    def __init__(self, module: nn.Module, unpacked: nn.Module | None, pairing: Pairing | None) -> None:
        super().__init__(module, pairing=pairing)
        self.unpacked = unpacked

    @property
    def arithmetic(self) -> str:
        return "int8"

    def why_not(self, stage: str) -> str | None:
        return "int8 weights are for inference" if stage == "training" else None

    def watch(self, setup: Setup, layers: Collection[str] = ()) -> Watch | None:
        return None

    def float_copy(self) -> Runtime | None:
        return None if self.unpacked is None else EagerRuntime(self.unpacked, pairing=self.pairing)


class TorchaoRuntime(EagerRuntime):
    """Where only the weights are rounded, its own kernels are held to the limits of their type."""

    is_baseline = sees_layouts = shows_operators = False
    plain: nn.Module

    @classmethod
    def of(cls, module: nn.Module, plain: Any, pairing: Pairing, request: Request) -> Runtime:
        if (request.executor, request.precision) != ("eager", "fp32"):
            raise BadInput("a torchao module runs as it is: leave --executor and --precision out.")
        quantized = list(torchao.quantized_in(module).values())
        device = quantized[0].device if request.device == "auto" else accelerators.resolve(request.device)
        with blaming(f"torchao can't move the module to {device}"):
            module = module if quantized[0].device == device else copy.deepcopy(module).to(device)
        if any(map(torchao.rounds_activations, quantized)):
            rounding = PackedRuntime(module, plain, pairing)
            rounding.device = device
            return rounding
        runtime = cls(module, device, algorithms=request.algorithms, pairing=pairing)
        runtime.plain = plain
        return runtime

    def why_not(self, stage: str) -> str | None:
        return "quantized weights are for inference" if stage == "training" else None

    def _another(self, dtype: torch.dtype | None, without: tuple[str, ...]) -> EagerRuntime:
        module = self.module if dtype == self.dtype else self.plain
        return EagerRuntime(module, self.device, self.precision, self.algorithms, self.pairing, None, dtype, without)
