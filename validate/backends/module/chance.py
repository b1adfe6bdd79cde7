"""Every device and type has its own stream of random numbers, so both sides draw the CPU's float32 ones."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

_FACTORIES = {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like"}
_SAMPLERS = {
    *("bernoulli", "multinomial", "normal", "uniform", "random", "exponential", "geometric", "cauchy", "log_normal"),
    *("poisson", "binomial", "standard_gamma", "sample_dirichlet"),
    *("gumbel_softmax", "fractional_max_pool2d", "fractional_max_pool3d"),  # These draw where no mode sees it.
}


def is_random(name: str, kwargs: Mapping[str, Any]) -> bool:
    return (name in _FACTORIES or name in _SAMPLERS) and kwargs.get("generator") is None


def drawn_on_the_cpu(name: str, function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
    with torch.random.fork_rng(devices=[]):
        like = function(*args, **kwargs)
    given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    args, options = tree_map_only(torch.Tensor, _on_the_cpu, (args, {k: v for k, v in kwargs.items() if k != "out"}))
    if name in _FACTORIES or not given:
        options |= {"device": torch.device("cpu"), "dtype": torch.float32 if like.is_floating_point() else like.dtype}
    drawn = function(*args, **options)
    if any(like is tensor for tensor in given):  # It works in place.
        like.detach().copy_(drawn.detach())
        return like
    return tuple(map(torch.Tensor.to, drawn, like)) if isinstance(like, tuple) else drawn.to(like)


def _on_the_cpu(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", torch.float32 if tensor.is_floating_point() else None).contiguous()
