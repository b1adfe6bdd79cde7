"""Keeps int8 layers within the 16 bits in which x86 without VNNI adds the products of two neighbouring inputs."""

import torch
from torch.nn import functional

from zoo.converters.onnx.ranges import LARGEST_CODE, Range

_LARGEST_SUM = 2**15 - 1


def least_scales(weights: torch.Tensor, inputs: torch.Tensor, input_range: Range, groups: int) -> torch.Tensor:
    """For each output channel, the finest scale of its weights at which no pair overflows on these inputs.

    Both tensors have their input channels last, as ONNX Runtime's kernels do. The weights have their outputs first.
    """
    outputs, width = len(weights), weights.shape[-1]
    if width == 1 and groups == outputs > 1:  # Depthwise kernels add in 32 bits.
        return torch.zeros(outputs)
    flat = weights.flatten(1)
    pairs = functional.pad(flat, (0, flat.shape[1] % 2)).unflatten(1, (-1, 2))
    if width % 2:  # Pairs then straddle pixels, so assume the worst.
        together = torch.tensor(2.0 * LARGEST_CODE)
    else:
        sums = (inputs[..., 0::2] + inputs[..., 1::2]).reshape(-1, groups * width // 2).amax(0)
        together = (sums / input_range.scale + 2 * input_range.zero_point).view(groups, -1)
        together = together.repeat_interleave(outputs // groups, 0).repeat(1, flat.shape[1] // width)
    smaller, larger = pairs.abs().aminmax(dim=-1)
    add_up = pairs[..., 0].sign() == pairs[..., 1].sign()
    # At worst, the larger weight meets the largest code, and the smaller one what is left of the two codes' sum.
    peaks = larger * LARGEST_CODE + smaller * add_up * (together - LARGEST_CODE).relu()
    return peaks.amax(1) / _LARGEST_SUM
