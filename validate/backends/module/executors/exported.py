"""Runs a module that `torch.export` made. It has one mode, no layers, and guards on its sizes."""

import traceback
from typing import Any

import torch
from torch import fx, nn

from zoo.models.batch import Batch
from zoo.validate.backends.module.eager import EagerRuntime
from zoo.validate.core.decisions import Recorder
from zoo.validate.core.runtime import Refused, Setup

_CHECKING_INPUTS = ("_check_input_constraints", "_check_inputs_match", "_guards_fn")


def is_exported(module: nn.Module) -> bool:
    return isinstance(module, fx.GraphModule) and hasattr(module, "range_constraints")


class ExportedRuntime(EagerRuntime):
    why_no_layers = "an exported graph has no layers"
    is_baseline = sees_layouts = shows_dropout = False
    has_one_mode = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.why_no_generation = "an exported graph is given only the one batch"
        graph: Any = self.module.graph
        given = (node.meta.get("val") for node in graph.find_nodes(op="placeholder"))
        self.takes_any_batch_size = any(
            torch.is_tensor(one) and one.ndim and type(one.shape[0]) is not int for one in given
        )

    def set_mode(self, setup: Setup) -> None:
        pass

    def eagerly(self) -> None:
        return None

    def forward(self, batch: Batch, setup: Setup, recorder: Recorder | None) -> Any:
        try:
            return super().forward(batch, setup, recorder)
        except Exception as error:
            frames = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
            if str(error).startswith("Guard failed") or any(name.startswith(_CHECKING_INPUTS) for name in frames):
                raise Refused(f"the exported module does not take this batch: {str(error).splitlines()[0]}") from error
            raise
