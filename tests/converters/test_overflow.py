import nets
import pytest
import torch

from zoo.converters.onnx.overflow import least_scales
from zoo.converters.onnx.ranges import Range

BYTES = Range(1.0, 0)


def largest_sums(weight_codes, input_codes, groups):
    """Of each output channel, as a kernel adds them: with each of its taps on a pixel that is drawn anew."""
    taps, width = weight_codes.shape[1:]
    by_group = input_codes.reshape(-1, taps, groups, width).movedim(2, 0)
    products = (by_group.repeat_interleave(len(weight_codes) // groups, 0) * weight_codes[:, None]).flatten(2)
    products = torch.nn.functional.pad(products, (0, products.shape[-1] % 2))
    return (products[..., 0::2] + products[..., 1::2]).abs().amax((1, 2))


@pytest.mark.parametrize("zero_point", [0, 40])
@pytest.mark.parametrize(
    ("taps", "width", "groups"), [(1, 16, 1), (9, 8, 1), (9, 3, 1), (3, 4, 2), (3, 5, 4), (9, 1, 1)]
)
@pytest.mark.parametrize("seed", range(3))
def test_no_pair_overflows_and_no_weight_falls_under_seven_bits(seed, taps, width, groups, zero_point):
    weights, chosen = nets.noise(8, taps, width, seed=seed), Range(0.1, zero_point)
    strengths = nets.noise(groups * width, seed=seed + 10).exp()
    inputs = chosen.rounded(12 * strengths * nets.noise(40, 9, groups * width, seed=seed + 20))
    scales = least_scales(weights, inputs, chosen, groups)
    codes = (inputs / chosen.scale).round() + zero_point
    assert largest_sums(weights / scales.view(-1, 1, 1), codes, groups).max() <= 32767.1
    assert (weights.flatten(1).abs().amax(1) / scales).min() > 63


def test_only_what_can_overflow_loses_codes():
    weights = torch.tensor([[1.0, 1.0, 0, 0], [1.0, -1.0, 0, 0], [0, 0, 1.0, 1.0]])
    inputs = torch.tensor([[255.0, 255, 255, 0], [0, 0, 0, 255]])
    assert (1 / least_scales(weights, inputs, BYTES, 1)).floor().tolist() == [64, 128, 128]


def test_a_depthwise_layer_keeps_all_codes():
    assert not least_scales(torch.ones(4, 9, 1), torch.full((2, 9, 4), 255.0), BYTES, 4).any()
