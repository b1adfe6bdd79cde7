"""Reads from Python's stack which line of a model's code, in which of its modules, is calling an operator."""

import re
import sys
from collections.abc import Mapping
from types import FrameType
from typing import NamedTuple

from torch import fx, nn
from torch.autograd import function, graph

from zoo.models.batch import Batch

_PLUMBING = {"torch", "torchao", "zoo", "einops", "contextlib", "functools", "threading"}
_TRACED_LINE = re.compile(r'File "(.+)", line (\d+)')
_BACKWARD_PASS = graph._engine_run_backward.__code__, function.BackwardCFunction.apply.__code__
Line = tuple[str, int]


class Caller(NamedTuple):
    line: Line | None  # the innermost one outside torch
    torchs_line: Line | None  # in one of torch's own layers
    scope: str | None  # None outside the forward pass


def caller(names: Mapping[int, str]) -> Caller:
    """`names` are those of the model's modules, by their ids."""
    frame: FrameType | None = sys._getframe(1)
    line = torchs_line = scope = None
    while frame and (code := frame.f_code) not in _BACKWARD_PASS:
        if code is Batch.feed.__code__:
            return Caller(line, torchs_line, scope or "")
        if code is nn.Module._call_impl.__code__ and scope is None:
            scope = names.get(id(frame.f_locals["self"]))
        elif code.co_name in ("__torch_function__", "__torch_dispatch__"):
            line = None  # What a tensor class or a mode does is a part of the operator.
        elif line is None and code.co_filename.startswith("<eval_with_key>"):
            line, scope = _as_traced(frame)
        elif str(frame.f_globals.get("__name__")).partition(".")[0] not in _PLUMBING:
            line = line or (code.co_filename, frame.f_lineno)
        elif code.co_name == "forward" and "torch.nn." in frame.f_globals["__name__"]:
            torchs_line = torchs_line or (code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return Caller(line, None, None)


def _as_traced(frame: FrameType) -> tuple[Line | None, str | None]:
    """An exported graph's nodes remember the code that they were made from."""
    module = frame.f_locals.get("self")
    if not isinstance(module, fx.GraphModule):
        return None, None
    at = (module._lineno_map or {}).get(frame.f_lineno - frame.f_code.co_firstlineno)
    noted = list(module.graph.nodes)[at].meta if at is not None else {}
    lines = [(file, int(number)) for file, number in _TRACED_LINE.findall(noted.get("stack_trace") or "")]
    own = [line for line in lines if "/torch/" not in line[0]] or lines
    scopes = [path for path, _ in noted.get("nn_module_stack", {}).values()]
    return own[-1] if own else None, scopes[-1] if scopes else None
