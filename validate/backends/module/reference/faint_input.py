"""Gives a port's layers inputs that no batch brings: faint ones show a wrong epsilon, and loud ones a lost clamp."""

import math
from collections.abc import Iterable

import torch

from zoo.validate.backends.module.capture import Call
from zoo.validate.backends.module.eager import EagerRuntime
from zoo.validate.core import metrics
from zoo.validate.core.runtime import Runtime, Setup
from zoo.validate.core.spilling import Spilled

_LOUD, _CLEAN = 10, 5e-6
_SAMPLES = 2  # of large inputs, as every probe is held at once


def faint_input_errors(
    reference: EagerRuntime, port: Runtime, calls: Iterable[Call], reference_setup: Setup, setup: Setup
) -> dict[str, float]:
    """Each layer that has an epsilon, on noise whose variance is about as small."""
    errors, generator = {}, torch.Generator().manual_seed(setup.seed)
    probes = {}
    for call in calls:
        layer = reference.module.get_submodule(call.layer)
        epsilon = getattr(layer, "eps", None) or getattr(layer, "variance_epsilon", None)
        given = [held.like if isinstance(held, Spilled) else held for held in call.inputs]
        if type(epsilon) is float and epsilon > 0 and len(given) == 1 and given[0].is_floating_point():
            shape = given[0][:_SAMPLES].shape if given[0].ndim > 2 else given[0].shape
            probes[call.layer] = torch.randn(shape, generator=generator, dtype=torch.float32) * 2 * math.sqrt(epsilon)
        elif setup.stage == "inference" and len(given) == 1 and _is_an_activation(layer, given[0], call):
            probes[call.layer] = torch.randn(given[0][:1].shape, generator=generator, dtype=torch.float32) * _LOUD
    if probes and (found := port.probe(setup, probes)):
        own = EagerRuntime(reference.module, dtype=torch.float32).probe(reference_setup, probes)
        for name, exact in reference.probe(reference_setup, probes).items():
            # A layer that draws noise, or that float32 itself gets wrong there, says nothing.
            if name in found and metrics.is_finite(exact) and metrics.error(own.get(name), exact) < _CLEAN:
                errors[name] = metrics.error(found[name], exact)
    return errors


def _is_an_activation(layer: torch.nn.Module, given: torch.Tensor, call: Call) -> bool:
    shapes = [(held.like if isinstance(held, Spilled) else held).shape for held in call.outputs.values()]
    return given.is_floating_point() and given.ndim > 1 and shapes == [given.shape] and not list(layer.parameters())
