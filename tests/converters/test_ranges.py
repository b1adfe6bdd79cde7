import math

import nets
import pytest
import torch

from zoo.converters.onnx.ranges import Range, range_before_relu, range_of
from zoo.errors import BadInput


def maps(count, seed, channels=16):
    """Long tails, and samples of unlike strength."""
    values = nets.noise(count, channels, 14, 14, seed=seed)
    return values * values.abs().sqrt() * (0.2 * nets.noise(count, 1, 1, 1, seed=seed + 100)).exp()


def ends(chosen):
    return -chosen.zero_point * chosen.scale, (255 - chosen.zero_point) * chosen.scale


@pytest.mark.parametrize("seed", range(4))
def test_many_samples_give_a_better_range_than_their_extremes(seed):
    seen, unseen = maps(128, seed, channels=128).relu(), maps(64, seed + 50, channels=128).relu()
    chosen, extremes = range_of("a", seen, True), Range.spanning(0, float(seen.max()))
    assert (chosen.rounded(unseen) - unseen).norm() < (extremes.rounded(unseen) - unseen).norm()


def test_one_stray_value_does_not_set_a_maps_range():
    values = maps(128, 0, channels=256).relu()
    values[0, 0, 0, 0] = stray = 3 * float(values.max())
    assert ends(range_of("a", values, True))[1] < 0.8 * stray


@pytest.mark.parametrize("shape", [(1, 9), (40, 9), (3, 5, 9), (9,)])
def test_the_input_of_a_matrix_product_keeps_its_extremes(shape):
    values = nets.noise(*shape) ** 3
    chosen = range_of("a", values, True)
    assert (chosen.rounded(values) - values).abs().max() <= chosen.scale * 0.501


def test_shipped_samples_leave_more_room_than_the_users():
    values = maps(64, 0).relu()
    assert range_of("a", values, False).scale > 1.15 * range_of("a", values, True).scale


def test_what_a_relu_discards_takes_no_codes():
    def terms(seed):
        values = maps(64, seed)
        return torch.where(values < 0, 8 * values, values), maps(64, seed + 1).relu()

    values, other = terms(10)
    errors = [
        ((chosen.rounded(values) + other).relu() - (values + other).relu()).norm()
        for chosen in (range_before_relu("a", *terms(0), True), range_of("a", terms(0)[0], True))
    ]
    assert errors[0] < 0.5 * errors[1]


@pytest.mark.parametrize("value", [0.0, 3.0, -3.0, 1e-30, 1e30])
@pytest.mark.parametrize("shape", [(1, 1), (1, 2, 3, 3), (4, 2, 3)])
def test_a_constant_keeps_its_value(value, shape):
    values = torch.full(shape, value)
    torch.testing.assert_close(range_of("a", values, True).rounded(values), values, rtol=0.01, atol=1e-12)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_what_is_not_finite_has_no_range(value):
    values = maps(2, 0)
    values[1, 1, 1, 1] = value
    for choose in (lambda: range_of("act", values, True), lambda: range_before_relu("act", values, maps(2, 1), True)):
        with pytest.raises(BadInput, match="act holds NaN or infinity"):
            choose()
