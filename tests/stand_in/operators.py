"""Below autograd: refuses operands on different devices, and puts each result where its operands are."""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stand_in import arithmetic
from stand_in.card import driver_error
from stand_in.placement import HOST, UNDECIDED, Placement, storage_of, tensors_in

_CROSS_DEVICES = {"copy_", "_foreach_copy_", "set_", "is_same_size", "_pack_padded_sequence", "_ctc_loss"}
_NEED_NO_KERNEL = {"zeros", "empty", "copy_", "_to_copy", "_local_scalar_dense"}
_TAKE_HOST_INDICES = {"index", "_unsafe_index", "index_put", "index_put_", "_index_put_impl_"}
# Most operators take a CPU tensor with no dimensions as a number.
_TAKE_NO_HOST_SCALAR = {"cat", "stack", "equal", "embedding", "gather", "index_select", "nll_loss_forward"}


class Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, placement: Placement):
        super().__init__()
        self.placement, self.card = placement, placement.card

    @classmethod
    def ignore_compile_internals(cls):
        return True

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            if not isinstance(operator, torch._ops.OpOverload):
                return operator(*args, **kwargs or {})
            return self._run(operator, args, kwargs or {})

    def _run(self, operator, args, kwargs):
        name, operands = operator.overloadpacket.__name__, list(tensors_in((args, kwargs)))
        places = [self.placement.of(operand) for operand in operands]
        place = max(places, default=UNDECIDED)
        if kwargs.get("device") is not None and (asked := self.placement.named(kwargs["device"])) != HOST:
            place, kwargs = asked, kwargs | {"device": torch.device("cpu")}
        elif place >= 0:
            self._refuse_mixing(name, args, operands)
        if place == HOST or name == "lift_fresh":
            return operator(*args, **kwargs)

        result = operator(*args, **kwargs) if place == UNDECIDED else self._on_card(name, operator, args, kwargs)
        settled = [storage_of(operand) for operand, found in zip(operands, places, strict=True) if found != UNDECIDED]
        # A packed sequence keeps its batch sizes on the CPU.
        for tensor in tensors_in(result[0] if name == "_pack_padded_sequence" else result):
            if not any(storage_of(tensor) is storage for storage in settled):
                self.placement.assign(tensor, place)
        return result

    def _on_card(self, name, operator, args, kwargs):
        self.card.use()
        self.card.operators[name] += 1
        if name in self.card.failures:
            raise self.card.failures[name]
        if self.card.unsupported and not (operator.is_view or name in _NEED_NO_KERNEL):
            raise driver_error("no kernel image is available for execution on the device")
        by_cudnn = name.startswith("convolution") and torch.backends.cudnn.enabled
        if by_cudnn and self.card.cudnn_mismatch:
            raise RuntimeError("cuDNN error: CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH")
        if name in arithmetic.FACTORS:
            with torch.profiler.record_function(f"stand-in cudnn_{name}") if by_cudnn else nullcontext():
                return arithmetic.product(name, operator, args, kwargs, self.card.winograd, self.card.accumulators)
        with self.placement.drawing() if torch.Tag.nondeterministic_seeded in operator.tags else nullcontext():
            return operator(*args, **kwargs)

    def _refuse_mixing(self, name, args, operands):
        if name in _CROSS_DEVICES:
            return
        if name in _TAKE_HOST_INDICES:
            if self.placement.of(args[0]) == HOST and self.placement.first_card(args[1]) != HOST:
                raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
            operands = list(tensors_in((args[0], args[2:])))
        written = args[0] if args and name.endswith("_") else None
        places = {
            place
            for operand in operands
            if (place := self.placement.of(operand)) != UNDECIDED
            and (place != HOST or operand.dim() or operand is written or name in _TAKE_NO_HOST_SCALAR)
        }
        if len(places) > 1:
            first, second, *_ = ("cpu" if place == HOST else f"cuda:{place}" for place in sorted(places, reverse=True))
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found at least two devices, {first} and {second}!"
            )
