"""Sees every torch call of a forward pass, functional ones too, and which module it is made in."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from zoo import progress
from zoo.models.batch import named_tensors
from zoo.validate.backends.module import chance
from zoo.validate.backends.module.chance import DROPOUTS
from zoo.validate.backends.module.on_demand import grouped_product
from zoo.validate.core import metrics
from zoo.validate.core.decisions import Recorder, Sample, operator_name
from zoo.validate.core.rankings import OF_INFERENCE_TOO
from zoo.validate.core.ties import DECIDING

_IN_PLACE = re.compile(r"\w*[^_]_|__(setitem|iadd|isub|imul|idiv|itruediv|ipow)__")
_SAMPLED = 512
_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}


class Widening(NamedTuple):
    wide: torch.dtype
    narrow: tuple[torch.dtype, ...]

    def __call__(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(self.wide) if value.dtype in self.narrow else value
        return self.wide if isinstance(value, torch.dtype) and value in self.narrow else value


class Gathering(TorchFunctionMode):
    """For a user's loss, which may hold tensors such as class weights: each call's meet on one device, in one type."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if len(given) < 2 or operator_name(func) in ("to", "type_as", "copy", "set"):
            return func(*args, **kwargs)
        apart = len({tensor.device for tensor in given}) > 1
        widest = reduce(torch.promote_types, (held.dtype for held in given if held.is_floating_point()), torch.uint8)

        def gathered(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(self.device if apart else tensor.device, widest if tensor.is_floating_point() else None)

        kept = _changes_first(func)
        rest, kwargs = tree_map_only(torch.Tensor, gathered, (args[kept:], kwargs))
        return func(*args[:kept], *rest, **kwargs)


class Interceptor(TorchFunctionMode):
    """Takes chance out of a run. With `widening`, what asks for one of the narrow types gets the wide one."""

    def __init__(self, training: bool, decider: Recorder | None = None, widening: Widening | None = None) -> None:
        super().__init__()
        self.training, self.decider, self.widening = training, decider, widening
        self.met_chance = False
        self.draws: list[tuple[str, float | None]] | None = None  # where dropout is marked, and not just taken out

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator_name(func), kwargs or {}
        if not args and "input" in kwargs:
            args, kwargs = (kwargs["input"],), {key: value for key, value in kwargs.items() if key != "input"}
        if self.draws is not None:
            if (rate := chance.rate_of(name, args, kwargs)) or chance.is_random(name, kwargs):
                self.draws.append((name, round(rate, 9) or None))
            if name in DROPOUTS:
                return args[0] * (1 - rate / 2)
            args, kwargs = chance.without_dropout(name, args, kwargs)
        elif self.training:
            if name in DROPOUTS:
                self.met_chance |= bool(chance.rate_of(name, args, kwargs))
                return args[0]
            if name == "scaled_dot_product_attention":
                self.met_chance |= bool(chance.rate_of(name, args, kwargs))
                args, kwargs = chance.without_dropout(name, args, kwargs)
        if widening := self.widening:
            if _CASTS.get(name) in widening.narrow and func.__name__ == name:
                return args[0].to(widening.wide, **kwargs)
            if name not in ("view", "get", "set"):
                kept = _changes_first(func)
                args = (*args[:kept], *(widening(value) for value in args[kept:]))
                kwargs = {key: widening(value) for key, value in kwargs.items()}
            if name == "grouped_mm" and widening.wide == torch.float64:
                return grouped_product(*args, **kwargs)
        if chance.is_random(name, kwargs):
            self.met_chance = True
            return chance.drawn_on_the_cpu(name, func, args, kwargs)
        if not (self.decider and args and isinstance(args[0], torch.Tensor) and args[0].is_floating_point()):
            return func(*args, **kwargs)
        if self.training or name in OF_INFERENCE_TOO:
            func = partial(_decided, self.decider, name, func)
        ties = self.decider.ties
        return ties.followed(name, func, args, kwargs) if ties and name in DECIDING else func(*args, **kwargs)


def _decided(decider: Recorder, name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return decider.decide(name, function, args, kwargs)


@contextmanager
def tracking_scope(modules: Mapping[str, nn.Module], recorder: Recorder) -> Iterator[None]:
    """Keep `recorder.scope` at the innermost running module. After an exception it stays where that was raised."""
    outer: list[str] = []

    def entering(name: str) -> Callable[..., None]:
        def enter(*_: Any) -> None:
            outer.append(recorder.scope)
            recorder.scope = name

        return enter

    def leave(_: nn.Module, args: Any, result: Any) -> None:
        is_wanted = recorder.takes_samples and recorder.scope not in recorder.samples
        if is_wanted and (output := _sample_of(result)) is not None:
            recorder.samples[recorder.scope] = output
        recorder.scope = outer.pop()

    with ExitStack() as hooks:
        for name, module in modules.items():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.callback(module.register_forward_pre_hook(entering(name), prepend=True).remove)
                hooks.callback(module.register_forward_hook(leave).remove)
        yield


def _sample_of(result: Any) -> Sample | None:
    """With its axes sorted by size, since a port may have them in another order."""
    with torch._C.DisableTorchFunction():
        floats = (held for _, held in named_tensors("", result) if held.is_floating_point() and not held.is_nested)
        first = next(floats, None) if not torch.compiler.is_compiling() else None
        if first is None or first.layout != torch.strided or first.itemsize == 1:
            return None
        ordered = first.detach().permute(sorted(range(first.ndim), key=first.size))
        return ordered.shape, metrics.sample(ordered, _SAMPLED)


@contextmanager
def by_layer(label: str, modules: Iterable[nn.Module]) -> Iterator[None]:
    """A progress bar that moves as each layer with weights ends."""
    waiting = {layer for layer in modules if layer._parameters} if progress.is_shown() else set()

    def ended(layer: nn.Module, *_: Any) -> None:
        advance(layer in waiting)
        waiting.discard(layer)

    with progress.progress(label, len(waiting)) as advance, ExitStack() as hooks:
        for layer in waiting:
            hooks.callback(layer.register_forward_hook(ended).remove)
        yield


@contextmanager
def noting_padding(modules: Iterable[nn.Module]) -> Iterator[list[torch.Tensor]]:
    """Without hooks, torch's encoder leaves the padded positions out. Yields which ones each call keeps."""
    kept: list[torch.Tensor] = []

    def note(_: nn.Module, args: Any, kwargs: Any) -> None:
        if (mask := args[2] if len(args) > 2 else kwargs.get("src_key_padding_mask")) is not None:
            kept.append((mask == 0).cpu())

    with ExitStack() as hooks:
        for encoder in (layer for layer in modules if isinstance(layer, nn.TransformerEncoder)):
            hooks.callback(encoder.register_forward_pre_hook(note, with_kwargs=True).remove)
        yield kept


def _changes_first(function: Callable[..., Any]) -> bool:
    return bool(_IN_PLACE.fullmatch(getattr(function, "__name__", "")))
