"""Takes chance out of a run: dropout, and the stream of random numbers that each device and type has to itself."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

DROPOUTS = {*(f"dropout{rank}" for rank in ("", "1d", "2d", "3d")), "feature_dropout"}
DROPOUTS |= {"alpha_dropout", "feature_alpha_dropout"}
# Operators with a dropout inside: the place and the name of its rate.
_FUSED = {"scaled_dot_product_attention": (4, "dropout_p"), "multi_head_attention_forward": (10, "dropout_p")}
_FUSED |= dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), (5, "dropout"))
_FACTORIES = {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like"}
_SAMPLERS = {
    *("bernoulli", "multinomial", "normal", "uniform", "random", "exponential", "geometric", "cauchy", "log_normal"),
    *("poisson", "binomial", "standard_gamma", "sample_dirichlet"),
    *("gumbel_softmax", "fractional_max_pool2d", "fractional_max_pool3d"),  # These draw where no mode sees it.
}


def rate_of(name: str, args: Any, kwargs: Mapping[str, Any]) -> float:
    if name in DROPOUTS:
        given = dict(zip(("p", "training"), args[1:], strict=False)) | dict(kwargs)
        return float(given.get("p", 0.5)) * bool(given.get("training", given.get("train", True)))
    if name == "bernoulli" and isinstance(kept := args[1] if args[1:] else kwargs.get("p"), float):
        return 1 - kept  # as stochastic depth draws it
    at, key = _place_of_the_rate(name, args)
    return float((args[at] if at < len(args) else kwargs.get(key)) or 0.0) if key else 0.0


def without_dropout(name: str, args: Any, kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
    at, key = _place_of_the_rate(name, args)
    if not key:
        return args, kwargs
    return ((*args[:at], 0.0, *args[at + 1 :]), kwargs) if at < len(args) else (args, {**kwargs, key: 0.0})


def _place_of_the_rate(name: str, args: Any) -> tuple[int, str]:
    at, key = _FUSED.get(name, (0, ""))
    is_packed = key == "dropout" and isinstance(args[1], torch.Tensor) and not args[1].is_floating_point()
    return at + is_packed, key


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
