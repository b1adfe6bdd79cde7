"""What one rounding of each operand costs the float64 reference. That is the model's own sensitivity, on any device."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_BITS = {"fp32": 24, "tf32": 11, "fp16": 11, "bf16": 8}
_SHIFTS = (1.2360679, 1.7320508, 1.4142135)  # Each moves the grid, so that values which lie on it are rounded too.
DRAWS = len(_SHIFTS)
# These only move values or choose among them, or would jump on a whole number.
_EXACT = {"_to_copy", "copy", "clone", "cat", "stack", "_unsafe_view", "embedding", "index", "gather", "index_select"}
_EXACT |= {"floor", "ceil", "round", "trunc", "sign", "remainder", "fmod", "floor_divide", "_local_scalar_dense"}
_EXACT |= {"eq", "ne", "gt", "ge", "lt", "le", "equal", "where", "masked_fill", "topk", "sort", "argmax", "argmin"}


class Disturbing(TorchDispatchMode):
    """Equal values stay equal and their order stays, so no decision changes by this alone."""

    def __init__(self, arithmetic: str, draw: int) -> None:
        super().__init__()
        self.steps, self.shift = 2.0 ** _BITS[arithmetic], _SHIFTS[draw]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__.partition(".")[0], kwargs or {}
        if func.is_view or name.rstrip("_") in _EXACT or "rounding_mode" in kwargs:
            return func(*args, **kwargs)
        written = {0} if func._schema.is_mutable else {3, 4} if name == "native_batch_norm" else ()
        # The tables that CTC's forward pass hands on carry a rounding from each frame.
        steps = self.steps / (len(args[1]) ** 0.5 if name == "_ctc_loss_backward" else 1)
        with torch._C.DisableTorchFunction():
            args = [one if at in written else self._rounded(one, steps) for at, one in enumerate(args)]
        return func(*args, **kwargs)

    def _rounded(self, value: Any, steps: float) -> Any:
        if not isinstance(value, torch.Tensor) or value.dtype != torch.float64 or value.layout != torch.strided:
            return value
        fraction, exponent = torch.frexp(value * self.shift)
        rounded = torch.ldexp(fraction.mul_(steps).round_().div_(steps * self.shift), exponent)
        # Whole numbers and halves are exact in every type. A mask's 1 - 1 must stay 0, or its fill value would show.
        return rounded.where(rounded.isfinite() & (value % 0.5 != 0), value)
