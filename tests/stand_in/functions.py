"""Above autograd: takes `device="cuda"` out of calls, and applies the rules that CUDA has for whole functions."""

from contextlib import nullcontext

import torch
from torch.overrides import TorchFunctionMode

from stand_in.arithmetic import fused_encoder_layer
from stand_in.placement import HOST, UNDECIDED, Placement, storage_of, tensors_in

_LEFT_ALONE = {"__get__", "__set__", "device", "to", "_parse_to"}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
# CUDA's autocast runs these in float32, and the CPU's does not.
_WIDENED = {
    *("softmax", "log_softmax", "logsumexp", "softplus", "layer_norm", "group_norm", "norm", "cosine_similarity"),
    *("sum", "prod", "cumsum", "cumprod", "pow", "__pow__", "rsqrt", "reciprocal", "interpolate"),
    *("exp", "expm1", "log", "log1p", "log2", "log10", "tan", "asin", "acos", "sinh", "cosh", "erfinv"),
}


class Functions(TorchFunctionMode):
    def __init__(self, placement: Placement):
        super().__init__()
        self.placement = placement

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in _LEFT_ALONE:
            return function(*args, **kwargs)
        if kwargs.get("device") is not None:
            return self._on_named_device(function, args, kwargs)
        place = self.placement.first_card((args, kwargs))
        if place != HOST:
            result = self._on_card(name, function, args, kwargs)
        elif torch.is_autocast_enabled("cuda"):
            with torch.autocast("cpu", enabled=False):  # It is on only to do the work of CUDA's.
                result = function(*args, **kwargs)
        else:
            result = function(*args, **kwargs)
        for tensor in tensors_in(result):
            if name == "new_tensor" or self.placement.of(tensor) == UNDECIDED:
                self.placement.assign(tensor, place)
        return result

    def _on_named_device(self, function, args, kwargs):
        place = self.placement.named(kwargs["device"])
        if place != HOST:
            if kwargs.get("generator") is not None:
                raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
            kwargs = kwargs | {"device": torch.device("cpu")}
        is_random = place != HOST and getattr(function, "__name__", "").startswith(("rand", "normal"))
        with self.placement.drawing() if is_random else nullcontext():
            result = function(*args, **kwargs)
        if not isinstance(result, torch.Tensor) or self.placement.of(result) == place:
            return result
        borrowed = any(storage_of(result) is storage_of(operand) for operand in tensors_in((args, kwargs)))
        return self.placement.copied(result, place) if borrowed else self.placement.assign(result, place)

    def _on_card(self, name, function, args, kwargs):
        if name == "_pack_padded_sequence" and self.placement.on_card(args[1]):
            raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor, but got 1D cuda:0 Long tensor")
        if name == "_transformer_encoder_layer_fwd":
            return fused_encoder_layer(*args)
        if name in _WIDENED and torch.is_autocast_enabled("cuda") and kwargs.get("dtype") is None:
            args = [_widened(item) for item in args]
        result = function(*args, **kwargs)
        if name in _RECURRENT and torch.backends.cudnn.enabled and result[0].requires_grad:
            packed = isinstance(args[1], torch.Tensor) and not args[1].is_floating_point()
            if not args[7 if packed else 6]:
                result[0].register_hook(_refuse_gradient)
        return result


def _widened(item):
    return item.float() if isinstance(item, torch.Tensor) and item.dtype in (torch.float16, torch.bfloat16) else item


def _refuse_gradient(_):
    raise RuntimeError("cudnn RNN backward can only be called in training mode")
