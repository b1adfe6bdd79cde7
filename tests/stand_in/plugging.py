"""Puts the stand-in into torch, and takes it out again."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from unittest import mock

import torch
import torch._dynamo  # It lists torch's attributes once, and must see the real ones.
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from stand_in import cuda_api, onnx_provider, tensor_api
from stand_in.card import Card
from stand_in.functions import Functions
from stand_in.operators import Operators
from stand_in.placement import HOST, Placement

_plugs: list["_Plug"] = []


@contextmanager
def plugged_in(card: Card) -> Iterator[None]:
    with ExitStack() as undo:
        if _plugs:
            _plugs[-1].pull()
            undo.callback(_plugs[-1].push)
        _plugs.append(_Plug(Placement(card)))
        undo.callback(lambda: _plugs.pop().pull())
        _plugs[-1].push()
        yield


class _Plug:
    def __init__(self, placement: Placement):
        self.placement, self.attributes, self.modes = placement, ExitStack(), ExitStack()

    def push(self) -> None:
        self._replace_attributes()
        self.modes.enter_context(Functions(self.placement))
        self.modes.enter_context(Operators(self.placement))

    def pull(self) -> None:
        self.modes.close()
        self.attributes.close()

    def _replace_attributes(self) -> None:
        for owner, replacements in (
            (torch.Tensor, tensor_api.replacements(self.placement)),
            (torch.cuda, cuda_api.replacements(self.placement)),
            (torch.backends.cudnn.m, cuda_api.cudnn_replacements(self.placement.card)),
            (torch.backends.cuda, {"is_built": lambda: True}),
            (torch.accelerator, {"is_available": lambda: False}),
            (torch.autocast, _autocast_on_the_cpu_too()),
            (torch.autograd, {"_engine_run_backward": self._with_functions(torch.autograd._engine_run_backward)}),
            (nn.TransformerEncoderLayer, {"forward": _with_its_fused_path(nn.TransformerEncoderLayer.forward)}),
            *onnx_provider.replacements(self.placement.card),
            (torch.export, {"export": self._traced_on_the_cpu(torch.export.export)}),
        ):
            self.attributes.enter_context(mock.patch.multiple(owner, **replacements))

    def _with_functions(self, run_backward):
        """torch leaves a function mode while it serves `backward()`, yet hooks make tensors too."""

        def run(*args, **kwargs):
            with Functions(self.placement):
                return run_backward(*args, **kwargs)

        return run

    def _traced_on_the_cpu(self, export):
        """Fake CUDA tensors need the driver. The graph that comes out makes its tensors on the card."""

        @wraps(export)
        def run(module, args, kwargs=None, **options):
            place = self.placement.first_card((args, kwargs))
            self.attributes.close()
            try:
                with _disable_current_modes(), _without_functions():
                    program = export(module, args, kwargs, **options)
            finally:
                self._replace_attributes()
            if place != HOST:
                for node in program.graph.nodes:
                    if node.kwargs.get("device") == torch.device("cpu"):
                        node.update_kwarg("device", torch.device("cuda", place))
                program.graph_module.recompile()
            return program

        return run


def _with_its_fused_path(forward):
    """The layer avoids its fused kernel under any function mode, and the stand-in's own must not count."""
    has_torch_function = torch.overrides.has_torch_function

    def apart_from_ours(tensors):
        with _without_functions():
            return has_torch_function(tensors)

    @wraps(forward)
    def run(layer, *args, **kwargs):
        if torch.compiler.is_compiling() or layer.training:
            return forward(layer, *args, **kwargs)
        with mock.patch.object(torch.overrides, "has_torch_function", apart_from_ours):
            return forward(layer, *args, **kwargs)

    return run


@contextmanager
def _without_functions() -> Iterator[None]:
    stack = torch.overrides._get_current_function_mode_stack()

    def become(modes):
        while torch._C._len_torch_function_stack():
            torch.overrides._pop_mode()
        for mode in modes:
            torch.overrides._push_mode(mode)

    become([mode for mode in stack if not isinstance(mode, Functions)])
    try:
        yield
    finally:
        become(stack)


def _autocast_on_the_cpu_too() -> dict[str, object]:
    plain_enter, plain_exit = torch.autocast.__enter__, torch.autocast.__exit__

    def enter(self):
        if self.device == "cuda":
            self.twin = torch.autocast("cpu", self.fast_dtype, self._enabled, self._cache_enabled)
            plain_enter(self.twin)
        return plain_enter(self)

    def leave(self, *error):
        plain_exit(self, *error)
        if self.device == "cuda":
            plain_exit(self.twin, *error)
        return False

    return {"__enter__": enter, "__exit__": leave}
