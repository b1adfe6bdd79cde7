"""One call of a block, with its arguments and weights, beside the reference's block."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from zoo.errors import BadInput
from zoo.models.batch import Batch
from zoo.validate.backends.module.capture import without_caches
from zoo.validate.backends.module.eager import EagerRuntime
from zoo.validate.backends.module.state import tensors_of
from zoo.validate.core import metrics
from zoo.validate.core.metrics import Errors
from zoo.validate.core.objective import Objective
from zoo.validate.core.runtime import Observation, Setup, Tensors
from zoo.validate.core.weight_map import WeightMap
from zoo.validate.measure import deviations
from zoo.validate.policy import limits

_MOST_CALLS = 8


@dataclass(frozen=True)
class Block:
    module: nn.Module
    names: dict[str, str]  # of its tensors, to those in the whole model
    weights: Tensors  # by its own names

    @classmethod
    def of(cls, model: nn.Module, name: str, weights: Tensors) -> "Block":
        whole, module = {id(held): key for key, held in tensors_of(model).items()}, model.get_submodule(name)
        names = {key: whole[id(held)] for key, held in tensors_of(module).items()}
        return cls(module, names, {key: weights[names[key]] for key in names if names[key] in weights})


@dataclass(frozen=True)
class Excerpt:
    theirs: Block
    ours: Block
    setup: Setup  # with the call's arguments as its batch
    weight_map: WeightMap = field(default_factory=WeightMap)

    @property
    def setups(self) -> tuple[Setup, Setup]:
        """The candidate's and the reference's."""
        return replace(self.setup, weights=self.theirs.weights), replace(self.setup, weights=self.ours.weights)

    def as_ours(self, tensors: Tensors) -> Tensors:
        """The candidate block's gradients or buffers."""
        whole = self.weight_map.to_reference({self.theirs.names.get(key, key): held for key, held in tensors.items()})
        names = {name: key for key, name in self.ours.names.items()}
        return {names.get(name, name): held for name, held in whole.items()}

    def errors(self, like: EagerRuntime) -> Errors:
        """Of the block, run as `like` runs the whole. Empty if either side can't run by itself."""
        its_setup, setup = self.setups
        runtime = like.of_a_part(self.theirs.module)
        try:
            watch, run = runtime.watch(its_setup), runtime.run(its_setup)
            made = [[replace(one, scope="") for one in watch.observation.decisions[0]]] if watch else []
            flip = limits.of("decisions", like.arithmetic).least
            exact = EagerRuntime(self.ours.module, dtype=torch.float64).replay(setup, made, flip)
        except BadInput:
            return {}
        return self._between(run, exact)

    def _between(self, run: Observation, exact: Observation) -> Errors:
        pairs = zip(exact.outputs.items(), run.outputs.values(), strict=False)
        errors = {name: metrics.error_beside_masks(found, held) for (name, held), found in pairs}
        gradients = deviations.gradients(self.as_ours(run.gradients), exact.gradients, self.ours.weights, {})
        buffers = self.as_ours(run.buffers)
        errors |= {f"gradient of {name}": error for name, error in gradients.items()}
        return errors | {
            f"buffer {name}": metrics.error(buffers[name], held)
            for name, held in exact.buffers.items()
            if name in buffers and held.is_floating_point() and metrics.is_finite(held)
        }


def setup_for(call: Batch, whole: Setup) -> Setup:
    objective = Objective(seed=whole.seed) if whole.objective else None
    return Setup(call, {}, objective, freeze_norm=whole.freeze_norm, seed=whole.seed)


def calls_of(runtime: EagerRuntime, setup: Setup, names: Collection[str]) -> dict[str, list[Batch]]:
    """The arguments of these of its modules, in the order of their first calls."""
    found: dict[str, list[Batch]] = defaultdict(list)

    def note(name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        if len(found[name]) < _MOST_CALLS:
            inputs = without_caches({f"input_{at}": value for at, value in enumerate(args)} | kwargs)
            copies = tree_map_only(torch.Tensor, lambda held: held.detach().to("cpu", copy=True), inputs)
            found[name].append(Batch(copies, len(args)))

    with ExitStack() as hooks:
        for name in names:
            if not isinstance(module := runtime.module.get_submodule(name), torch.jit.ScriptModule):
                hook = module.register_forward_pre_hook(partial(note, name), prepend=True, with_kwargs=True)
                hooks.callback(hook.remove)
        runtime.watch(setup)
    return dict(found)
