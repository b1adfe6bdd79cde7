"""Each module that torch's own tests list in `module_db`, on the largest of its samples."""

import inspect
from contextlib import suppress

import torch
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves

from strangers import Specimen


def names():
    return sorted({info.name for info in module_db})


def build(name):
    def size(sample):
        given = sample.forward_input
        return sum(leaf.numel() for leaf in tree_leaves((given.args, given.kwargs)) if torch.is_tensor(leaf))

    info = next(info for info in module_db if info.name == name)
    samples = info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=False, training=False)
    *larger, last = sorted((one for one in samples if one.forward_input), key=size, reverse=True)
    for sample in larger:
        with suppress(RuntimeError):
            specimen = _specimen(info, sample)
            if not any(leaf.isnan().any() for leaf in tree_leaves(specimen.call()) if torch.is_tensor(leaf)):
                return specimen
    return _specimen(info, last)


def _specimen(info, sample):
    module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).eval()
    args, kwargs = sample.forward_input.args, sample.forward_input.kwargs
    inputs = inspect.signature(module.forward).bind(*args, **kwargs).arguments if kwargs else args
    return Specimen(module, args, kwargs, {"inputs": inputs})
