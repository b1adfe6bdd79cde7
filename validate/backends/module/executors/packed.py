"""Runs a module with torch's quantized layers, which work only eagerly and on the CPU."""

from collections.abc import Collection

from torch import nn

from zoo.validate.backends.module.eager import EagerRuntime
from zoo.validate.backends.module.pairing import Pairing
from zoo.validate.core.runtime import Runtime, Setup, Watch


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
