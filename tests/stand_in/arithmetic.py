"""How a card's products differ from a CPU's: TF32, long sums, sums of half-precision terms, Winograd and GELU."""

from functools import cache

import numpy as np
import torch
from torch.nn import functional

_HALVES = (torch.float16, torch.bfloat16)
_LONG = 4096  # terms. Shorter sums are left to the CPU's library, for time.
# The positions of the arguments that are multiplied.
FACTORS = {
    "mm": (0, 1),
    "bmm": (0, 1),
    "addmm": (1, 2),
    "baddbmm": (1, 2),
    "convolution": (0, 1),
    "convolution_backward": (0, 1, 2),
}


def as_tf32(values: torch.Tensor) -> torch.Tensor:
    """Rounded to 10 bits of mantissa, with ties away from zero."""
    dropped = 13
    rounded = (values.view(torch.int32) + (1 << dropped - 1)) >> dropped << dropped
    return torch.where(values.isnan(), values, rounded.view(torch.float32))


def product(name, operator, args, kwargs, winograd: bool, accumulators: int):
    kinds = {item.dtype for item in args if isinstance(item, torch.Tensor)}
    if "out" in kwargs or len(kinds) > 1 or not kinds <= {torch.float32, *_HALVES}:
        return operator(*args, **kwargs)
    if (kind := kinds.pop()) in _HALVES:
        wide = operator(*(item.float() if isinstance(item, torch.Tensor) else item for item in args), **kwargs)
        return tuple(part if part is None else part.to(kind) for part in wide) if type(wide) is tuple else wide.to(kind)

    by_cudnn = name.startswith("convolution") and torch.backends.cudnn.enabled  # Without it, cuBLAS does the work.
    tf32 = (torch.backends.cudnn.conv if by_cudnn else torch.backends.cuda.matmul).fp32_precision == "tf32"
    given = [as_tf32(item) if tf32 and at in FACTORS[name] else item for at, item in enumerate(args)]
    result = operator(*given, **kwargs)
    if name.endswith("mm") and accumulators and not kwargs and given[-1].shape[-2] >= _LONG:
        result.copy_(_in_accumulators(*given[-2:], accumulators))
        return result.add_(given[0]) if len(given) == 3 else result
    if name == "convolution":
        image, weight, bias, *layout = given
        if winograd and by_cudnn and _suits_winograd(weight, *layout):
            result.copy_(_winograd(image, weight, layout[1]))
            return result if bias is None else result.add_(bias.view(-1, 1, 1))
    if name == "convolution_backward":
        upstream, _, weight, _, *layout, _ = given
        of_image, _, of_bias = result
        if winograd and by_cudnn and of_image is not None and _suits_winograd(weight, *layout):
            of_image.copy_(_winograd(upstream, weight.flip(2, 3).transpose(0, 1), [2 - pad for pad in layout[1]]))
        if tf32 and of_bias is not None and args[-1][2]:  # No product is involved.
            of_bias.copy_(args[0].transpose(0, 1).flatten(1).sum(1))
    return result


def _in_accumulators(left, right, count):
    """Each takes a run of the terms, one after another, as a kernel that splits the summed axis does."""
    total = 0
    for columns, rows in zip(left.mT.contiguous().chunk(count, -2), right.chunk(count, -2), strict=True):
        summed = left.new_zeros(*left.shape[:-1], right.shape[-1])
        for column, row in zip(columns.unsqueeze(-1).unbind(-3), rows.unsqueeze(-2).unbind(-3), strict=True):
            summed.addcmul_(column, row)
        total = total + summed
    return total


def fused_encoder_layer(source, width, heads, *rest):
    """torch._transformer_encoder_layer_fwd, in which cuBLASLt applies the tanh form of GELU."""
    attention, (uses_gelu, norm_first, epsilon), weights, masking = rest[:4], rest[4:7], rest[7:15], rest[15:]

    def attend(x):
        return torch._native_multi_head_attention(
            x, x, x, width, heads, *attention, masking[0], False, True, masking[1]
        )

    def feed(x):
        hidden = functional.linear(x, *weights[4:6])
        return (
            functional.linear(
                functional.gelu(hidden, approximate="tanh") if uses_gelu else hidden.relu(), *weights[6:]
            ),
        )

    for block, norm in ((attend, weights[:2]), (feed, weights[2:4])):
        source = source + block(functional.layer_norm(source, (width,), *norm, epsilon) if norm_first else source)[0]
        source = source if norm_first else functional.layer_norm(source, (width,), *norm, epsilon)
    return source


def _suits_winograd(weight, stride, padding, dilation, transposed, _, groups) -> bool:
    return weight.shape[2:] == (3, 3) and {*stride, *dilation, groups} == {1} and max(padding) <= 2 and not transposed


@cache
def _transforms() -> list[np.ndarray]:
    """Toom-Cook at 0, ±1, ±2 and infinity: for a tile of the image, for the filter, and back to the output."""

    def evaluation(terms):
        return np.vstack([np.vander([0.0, 1, -1, 2, -2], terms, increasing=True), np.eye(terms)[-1]])

    interpolation = np.linalg.inv(evaluation(6)).T
    scale = np.array([[4], [6], [6], [24], [24], [1]])  # leaves whole numbers for the image
    return [(interpolation * scale).round(), evaluation(3) / scale, evaluation(4).T]


def _winograd(image, weight, padding):
    for_image, for_filter, back = (torch.from_numpy(matrix).float() for matrix in _transforms())
    top, left = padding[0], padding[-1]
    rows, columns = image.shape[2] + 2 * top - 2, image.shape[3] + 2 * left - 2
    padded = torch.constant_pad_nd(image, (left, left + -columns % 4, top, top + -rows % 4))
    tiles = for_image @ padded.unfold(2, 6, 4).unfold(3, 6, 4) @ for_image.T
    filters, summed = for_filter @ weight @ for_filter.T, 0
    for channel in range(weight.shape[1]):  # In order, as a GPU's thread does. A CPU's library may lose less.
        summed = summed + tiles[:, None, channel] * filters[None, :, channel, None, None]
    blocks = (back @ summed @ back.T).permute(0, 1, 2, 4, 3, 5)
    return blocks.reshape(*blocks.shape[:2], blocks.shape[2] * 4, -1)[:, :, :rows, :columns]
