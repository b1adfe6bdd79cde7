"""What a long product loses when one float32 accumulator takes all of its terms, as a GPU's thread may.

A CPU's library sums in short blocks and loses far less, so a run on the CPU does not show this.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

LONG = 1024  # terms. Even if all are equal, fewer lose less than a layer's limit.


class SummingInOrder(TorchDispatchMode):
    """For the float64 reference, in which nothing else is then rounded."""

    def __init__(self) -> None:
        super().__init__()
        self.met_one = False

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.__name__.partition(".")[0]
        if name in _PRODUCTS and not (kwargs or {}).keys() - {"out"} and _are_plain(args):
            self.met_one |= _PRODUCTS[name](result, *args)
        return result


def _are_plain(args: Any) -> bool:
    return all(held.dtype == torch.float64 and not held.is_sparse for held in args if isinstance(held, torch.Tensor))


def _matrices(result: torch.Tensor, *args: torch.Tensor) -> bool:
    *start, left, right = args
    continues = bool(start) and start[0] is result  # A slice is added to the sum of those before it.
    if left.shape[-1] < LONG and not continues:
        return False
    total = (result - left @ right).float()
    columns, rows = left.float().movedim(-1, 0).contiguous(), right.float().movedim(-2, 0).contiguous()
    for column, row in zip(columns.unsqueeze(-1), rows.unsqueeze(-2), strict=True):
        total.addcmul_(column, row)
    result.copy_(total)
    return True


def _convolution(result: torch.Tensor, image: torch.Tensor, weight: torch.Tensor, bias: Any, *layout: Any) -> bool:
    axis = 0 if layout[3] else 1  # A transposed one has its input channels first.
    if not _is_long(weight, axis, groups=layout[-1]):
        return False
    channels = zip(image.split(1, 1), weight.split(1, axis), strict=True)
    _add_up((torch.convolution(*pair, None if at else bias, *layout) for at, pair in enumerate(channels)), result)
    return True


def _convolution_backward(results: Any, incoming: torch.Tensor, image: Any, weight: torch.Tensor, *rest: Any) -> bool:
    _, *layout, wanted = rest
    axis = 1 if layout[3] else 0
    if not (wanted[0] and _is_long(weight, axis, groups=layout[-1])):
        return False
    backward, only_input = torch.ops.aten.convolution_backward, [True, False, False]
    channels = zip(incoming.split(1, 1), weight.split(1, axis), strict=True)
    _add_up((backward(part, image, kernel, None, *layout, only_input)[0] for part, kernel in channels), results[0])
    return True


def _is_long(weight: torch.Tensor, axis: int, groups: int) -> bool:
    return groups == 1 and weight.numel() >= LONG * weight.shape[1 - axis]


def _add_up(terms: Iterable[torch.Tensor], into: torch.Tensor) -> None:
    total = torch.zeros_like(into, dtype=torch.float32)
    for term in terms:
        total += term.float()
    into.copy_(total)


_PRODUCTS: dict[str, Callable[..., bool]] = dict.fromkeys(("mm", "bmm", "addmm", "addmm_", "baddbmm"), _matrices)
_PRODUCTS |= {"convolution": _convolution, "convolution_backward": _convolution_backward}
