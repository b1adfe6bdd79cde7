"""Judges each call of a layer by itself: its float64 twin gets the candidate's own input and incoming gradient."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrize
from torch.utils._pytree import tree_map_only

from zoo.errors import of_the_machine
from zoo.models.batch import named_tensors, without_padding
from zoo.models.stored import is_large
from zoo.validate.backends.module.capture import Call, is_channels_last
from zoo.validate.backends.module.eager import EagerRuntime
from zoo.validate.backends.module.interception import Interceptor, tracking_scope
from zoo.validate.backends.module.reference.disturbing import DRAWS, Disturbing
from zoo.validate.backends.module.reference.in_order import SummingInOrder
from zoo.validate.backends.module.reference.sums import rounding_of_sums
from zoo.validate.backends.module.state import is_library_code, tensors_of
from zoo.validate.core import metrics
from zoo.validate.core.decisions import SLOPE, Decision, Replayer
from zoo.validate.core.metrics import Errors
from zoo.validate.core.report import WHOLE_MODEL, LayerResult
from zoo.validate.policy import limits
from zoo.validate.policy.allowances import LAYER_SUMS, NEIGHBOURS_SCALE, OWN_SCALE

_CLEAN = 1e-6  # An error below this needs no second look.
_MOST_LOST = LAYER_SUMS.most or math.inf
_NUDGE = 1e-9
_FINEST_HALF = torch.tensor(2.0**-24)  # float16's step near zero


def layers_of(module: nn.Module, name: str = "") -> list[str]:
    """The smallest modules that are called, and that hold all that they use."""
    if isinstance(module, torch.jit.ScriptModule):
        return []
    children = dict(module.named_children())
    uses_its_children = isinstance(module, nn.MultiheadAttention) or parametrize.is_parametrized(module)
    owns_all_parameters = 0 < len(list(module.parameters(recurse=False))) == len(list(module.parameters()))
    if not children or uses_its_children or owns_all_parameters:
        return [name]
    return [layer for key, child in children.items() for layer in layers_of(child, f"{name}.{key}".lstrip("."))]


def blocks_of(module: nn.Module) -> list[str]:
    """The modules between the layers and the whole model."""
    return metrics.modules_above(layers_of(module))


class Twins:
    """`reference` is prepared, in the candidate's mode. `kept` are the positions that count."""

    def __init__(self, reference: EagerRuntime, stage: str, arithmetic: str, kept: torch.Tensor | None) -> None:
        self.reference, self.stage, self.arithmetic, self.kept = reference, stage, arithmetic, kept
        self.flip = limits.of("decisions", arithmetic).least
        self.module = module = reference.module
        self.names = {id(tensor): name for name, tensor in tensors_of(module).items()}
        self.decided: list[Decision] = []  # on the candidate's input, where it showed no decision of its own
        self.unjudged: list[str] = []

    def judge(self, call: Call, with_buffers: bool = True) -> list[LayerResult]:
        layer = self.module.get_submodule(call.layer)
        # Code that is not known may use its weights where they can't be widened on demand.
        narrow = [] if is_library_code(layer) else [held for held in layer.parameters() if is_large(held)]
        stored = [held.data for held in narrow]
        try:
            for held in narrow:
                held.data = held.data.to(torch.float64, copy=True)
            return self._judge(call.in_memory(), layer, with_buffers)
        finally:
            for held, data in zip(narrow, stored, strict=True):
                held.data = data

    def _judge(self, call: Call, layer: nn.Module, with_buffers: bool) -> list[LayerResult]:
        inputs = [_wide(tensor).requires_grad_(at in call.differentiable) for at, tensor in enumerate(call.inputs)]
        replayer = Replayer(call.decisions, self.flip, only_ties=True)
        try:
            outputs = self._outputs(call, inputs, replayer)
        except Exception as error:
            if of_the_machine(error):
                raise
            outputs = {}  # The port's layer of this name takes other arguments.
        errors = {
            name: self._output_error(call, name, exact) for name, exact in outputs.items() if name in call.outputs
        }
        if not errors:
            self.unjudged.append(call.layer)
            return []
        if not any(error or outputs[name].numel() for name, error in errors.items()):
            return []  # Both are empty, so nothing was compared.
        self.decided += replayer.made
        parameter_errors: dict[str, float] = {}
        if self.stage == "training" and all(map(math.isfinite, errors.values())):
            if with_buffers:
                errors |= self._buffer_errors(call, layer)
            for name in call.detached & outputs.keys():
                if outputs[name].requires_grad:
                    errors[f"gradient through {name}"] = metrics.broken("it is missing")
            of_inputs, parameter_errors = self._gradient_errors(call, layer, inputs, outputs, replayer)
            errors |= of_inputs
        suspect = [name for name, error in errors.items() if limits.of("layers").least < error <= _MOST_LOST]
        lost = self._lost_in_long_sums(call) if suspect and self.arithmetic in LAYER_SUMS.arithmetics else {}
        moved: Errors = {}
        with suppress(RuntimeError):  # A layer that keeps a tensor of its last call can't be run again.
            moved = self._disturbed(call, errors, parameter_errors)
        # Beside what an allowance may explain, the worst of the rest must still show.
        tensors = _worst_first(errors, limits.of("layers", self.arithmetic).least)
        parameters = _worst_first(parameter_errors, limits.of("layer gradients", self.arithmetic).least)
        name, flip = call.layer or WHOLE_MODEL, max(replayer.flips.values(), default=None)
        results = []
        for tensor, parameter in zip_longest(tensors, parameters):
            one = tensor or tensors[0]
            result = LayerResult(self.stage, name, one, errors[one], parameter, parameter_errors.get(parameter), flip)
            result.in_order, result.disturbed = lost.get(one, 0.0), moved.get(one, 0.0)
            results.append(replace(result, parameter_disturbed=moved.get(parameter, 0.0)))
        return results

    def _disturbed(self, call: Call, errors: Errors, parameter_errors: Errors) -> Errors:
        """How far one rounding of each operand moves the twin, on the scale of each error that is past its limit."""
        beyond = {
            name: error
            for check, some in (("layers", errors), ("layer gradients", parameter_errors))
            for name, error in some.items()
            if limits.of(check, self.arithmetic).least < error < math.inf
        }
        if not beyond or self.arithmetic == "int8":
            return {}
        exact, moved = self._again(call, {}, with_weights=True), dict[str, float]()
        given = call.outputs | {_gradient_of(k) if isinstance(k, int) else k: one for k, one in call.gradients.items()}
        for draw in range(DRAWS - 1):
            with Disturbing(self.arithmetic, draw):
                rough = self._again(call, {}, with_weights=True)
            for name in beyond.keys() & exact.keys() & given.keys():
                own, theirs = (_error_where_finite(side[name], exact[name]) for side in (rough, given))
                size = beyond[name] * own / theirs if theirs and math.isfinite(own + theirs) else 0.0
                moved[name] = max(size, moved.get(name, 0.0))
        return moved

    def _outputs(self, call: Call, inputs: list[torch.Tensor], replayer: Replayer) -> dict[str, torch.Tensor]:
        layer, training = self.module.get_submodule(call.layer), self.stage == "training"
        # Layers that work in place need an input that is no leaf.
        fed = {id(old): new.clone() if new.requires_grad else new for old, new in zip(call.inputs, inputs, strict=True)}
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: fed[id(tensor)], call.arguments)
        torch.set_rng_state(call.random_state)
        with (
            torch.set_grad_enabled(training and call.is_tracked),
            tracking_scope(dict(layer.named_modules(prefix=call.layer)), replayer),
            Interceptor(training, replayer, self.reference.widening),
            self.reference.widening_on_demand(),
        ):
            return dict(named_tensors("output", layer(*args, **kwargs)))

    def _output_error(self, call: Call, name: str, exact: torch.Tensor) -> float:
        value, exact = call.outputs[name], exact.detach()
        if value.shape == exact.shape and value.ndim == 3:
            value, exact = without_padding({"value": value, "exact": exact}, self.kept).values()
        error = metrics.error_beside_masks(value, exact, _FINEST_HALF if value.dtype == torch.float16 else None)
        if math.isfinite(error) or value.shape != exact.shape or not exact.isnan().any():
            return error
        if all(map(metrics.is_finite, call.inputs)):
            return metrics.broken("it holds NaN, and so does the reference")
        return _error_where_finite(value, exact)

    def _buffer_errors(self, call: Call, layer: nn.Module) -> dict[str, float]:
        buffers = {name: held for name, held in layer.named_buffers(prefix=call.layer) if held.is_floating_point()}
        floor = NEIGHBOURS_SCALE * max(map(metrics.rms, buffers.values()), default=0.0)
        return {
            name.removeprefix(call.layer + "."): _error_where_finite(call.buffers[name], buffer, floor)
            for name, buffer in buffers.items()
            if name in call.buffers
        }

    def _gradient_errors(
        self,
        call: Call,
        layer: nn.Module,
        inputs: list[torch.Tensor],
        outputs: Mapping[str, torch.Tensor],
        replayer: Replayer,
    ) -> tuple[dict[str, float], dict[str, float]]:
        incoming = {name: _wide(given) for name, given in call.incoming.items() if name in outputs}
        incoming = {name: given for name, given in incoming.items() if outputs[name].requires_grad}
        sources: dict[int | str, torch.Tensor] = {at: inputs[at] for at in sorted(call.differentiable)}
        sources |= {self.names[id(held)]: held for held in layer.parameters() if held.requires_grad}
        if not (call.gradients_seen and incoming and sources and all(map(metrics.is_finite, incoming.values()))):
            return {}, {}
        ends = [outputs[name] for name in incoming]
        found = torch.autograd.grad(ends, list(sources.values()), list(incoming.values()), allow_unused=True)
        exact = {key: gradient.to_dense() for key, gradient in zip(sources, found, strict=True) if gradient is not None}
        incoming_norm = math.hypot(*(metrics.rms(given) * math.sqrt(given.numel()) for given in incoming.values()))
        largest = max((metrics.rms(gradient) for key, gradient in exact.items() if isinstance(key, str)), default=0.0)
        of_inputs, of_parameters = {}, {}
        for key, gradient in exact.items():
            given = self._as_computed(call.gradients.get(key))
            if given is None and not gradient.any():
                continue
            if isinstance(key, int):
                error = self._input_error(call, key, gradient, incoming, replayer)
                of_inputs[_gradient_of(key)] = error
            elif not sources[key]._backward_hooks:
                # A bias's gradient is a long sum of the incoming one, and may cancel to nothing.
                is_sum = sum(size > 1 for size in gradient.shape) <= 1
                floor = (
                    OWN_SCALE * incoming_norm / math.sqrt(max(gradient.numel(), 1))
                    if is_sum
                    else NEIGHBOURS_SCALE * largest
                )
                error = _error_where_finite(given, gradient, floor)
                if _CLEAN < error < math.inf and inputs and given is not None:
                    layout = is_channels_last(call)
                    allowance = rounding_of_sums(layer, given, incoming.values(), call.inputs[0], layout)
                    error = _error_where_finite(given, gradient, floor, allowance)
                of_parameters[key] = error
        return of_inputs, of_parameters

    def _as_computed(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        """Autocast widens a float16 gradient to the type of its tensor, and it may have been subnormal."""
        if self.arithmetic != "fp16" or gradient is None or not gradient.is_floating_point() or gradient.is_sparse:
            return gradient
        return half if torch.equal((half := gradient.half()).to(gradient), gradient) else gradient

    def _input_error(
        self, call: Call, at: int, exact: torch.Tensor, incoming: Mapping[str, torch.Tensor], replayer: Replayer
    ) -> float:
        """Exactly on a kink, either side's slope is right, and so is one between. The reference follows it."""
        value, fed = self._as_computed(call.gradients.get(at)), call.inputs[at]
        error = _error_where_finite(value, exact)
        kinks = replayer.kinks_met | ({0.0} if replayer.pooled else set())  # After a ReLU, a window may be all zeros.
        if not kinks or error < _CLEAN or not math.isfinite(error) or value is None:
            return error
        tied = torch.isin(fed, torch.tensor(list(kinks), dtype=fed.dtype))
        if not tied.any():
            return error
        if replayer.pooled or [given.shape for given in incoming.values()] != [exact.shape]:
            return min(error, _error_where_finite(value[~tied], exact[~tied]))
        below, above = (self._again(call, {at: tied * step})[_gradient_of(at)] for step in (-_NUDGE, _NUDGE))
        nearest = value.double().clamp(torch.minimum(below, above), torch.maximum(below, above)).where(tied, exact)
        (given,) = incoming.values()
        if (more_slope := ((nearest - exact) / given).where(given != 0, 0)).any():
            self.decided.append(Decision(call.layer, SLOPE, more_slope.float()))
        return min(error, _error_where_finite(value, nearest))

    def _lost_in_long_sums(self, call: Call) -> dict[str, float]:
        with sdpa_kernel(SDPBackend.MATH), SummingInOrder() as summing:
            rough = self._again(call, {})
        exact = self._again(call, {}) if summing.met_one else {}
        lost = {name: metrics.error_beside_masks(rough[name], held) for name, held in exact.items()}
        return {name: error for name, error in lost.items() if math.isfinite(error)}

    def _again(
        self, call: Call, shifts: Mapping[int, torch.Tensor], with_weights: bool = False
    ) -> dict[str, torch.Tensor]:
        """The twin's outputs and its inputs' gradients, with these added to the inputs. Its buffers don't change."""
        inputs = [
            _wide(tensor) + shifts[at] if at in shifts else _wide(tensor) for at, tensor in enumerate(call.inputs)
        ]
        sources = {_gradient_of(at): inputs[at].requires_grad_() for at in call.differentiable}
        layer = self.module.get_submodule(call.layer)
        sources |= {self.names[id(held)]: held for held in layer.parameters() if with_weights and held.requires_grad}
        buffers = [(held, held.clone()) for held in layer.buffers()]
        found = self._outputs(call, inputs, Replayer([] if shifts else call.decisions, self.flip, only_ties=True))
        if sources and (ends := [name for name in call.incoming if name in found and found[name].requires_grad]):
            outputs, incoming = [found[name] for name in ends], [_wide(call.incoming[name]) for name in ends]
            gradients = torch.autograd.grad(outputs, list(sources.values()), incoming, materialize_grads=True)
            found |= zip(sources, gradients, strict=True)
        for held, before in buffers:
            held.data.copy_(before)
        return {name: held.detach().to_dense() for name, held in found.items()}


def _worst_first(errors: Errors, limit: float) -> list[str]:
    """With all others that are past the limit."""
    ordered = sorted(errors, key=errors.__getitem__, reverse=True)
    return ordered[:1] + [name for name in ordered[1:] if errors[name] > limit]


def _gradient_of(at: int) -> str:
    return f"gradient of input {at + 1}".removesuffix(" 1")


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    wide = (
        torch.promote_types(tensor.dtype, torch.float64) if tensor.is_floating_point() or tensor.is_complex() else None
    )
    layout = torch.contiguous_format if tensor.layout == torch.strided else torch.preserve_format
    return tensor.to(dtype=wide, copy=True, memory_format=layout)


def _error_where_finite(
    value: torch.Tensor | None, exact: torch.Tensor, floor: float = 0.0, allowance: torch.Tensor | None = None
) -> float:
    """A mask's -inf, or a NaN from an earlier layer, is not this layer's fault."""
    if value is not None and value.dtype == torch.float16:
        allowance = _FINEST_HALF if allowance is None else allowance + _FINEST_HALF
    error = metrics.error(value, exact, floor, allowance)
    if math.isfinite(error) or value is None or value.shape != exact.shape:
        return error
    finite = exact.isfinite()
    return metrics.error(value[finite], exact[finite], floor)
