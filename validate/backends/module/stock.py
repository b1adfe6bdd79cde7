"""Runs a module as its user would, with nothing of zoo's in between. That tells whose fault an exception is."""

import copy
from collections.abc import Callable

import torch
from torch import nn

from zoo.models.batch import Batch, named_outputs
from zoo.models.stored import stands_for_float32
from zoo.validate.backends.module.state import float_types_of, placed
from zoo.validate.core.runtime import HALVES, Setup
from zoo.validate.devices import accelerators

OptimizerFactory = Callable[[nn.Module], torch.optim.Optimizer]


def runs(
    module: nn.Module, setup: Setup, device: torch.device, precision: str, make_optimizer: OptimizerFactory | None
) -> bool:
    try:
        own = copy.deepcopy(module).to(device)
        own = own.float() if stands_for_float32(module) else own
        own.train(setup.objective is not None or setup.marks_dropout)
        with accelerators.seeded(device, setup.seed), torch.set_grad_enabled(setup.objective is not None):
            for batch in filter(None, (setup.earlier, setup.batch)):
                _step(own, batch, setup, device, HALVES.get(precision))
        trained = [held for held in own.parameters() if held.requires_grad]
        if setup.optimizer and trained:
            (make_optimizer(own) if make_optimizer else setup.optimizer.build(trained)).step()
    except Exception:
        return False
    return True


def _step(module: nn.Module, batch: Batch, setup: Setup, device: torch.device, half: torch.dtype | None) -> None:
    kind = next(iter(float_types_of(module)), torch.float32)
    batch = batch.mapped(lambda held: placed(held, device, kind))
    with torch.autocast(device.type, half, enabled=half is not None):
        result = batch.feed(module)
    if setup.objective:
        custom = setup.objective.custom
        ends = [custom(result, batch.labels)] if custom else named_outputs(result).values()
        if sums := [held.abs().sum() for held in ends if held.requires_grad]:
            torch.autograd.backward(sums)
