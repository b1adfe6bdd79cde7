"""The quick ways to cast, quantize and measure give what the plain ones do."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import zoo
from zoo.checkpoints import arrays, floats
from zoo.checkpoints.encodings.rows import FP4_VALUES
from zoo.checkpoints.tensor import Quantization
from zoo.converters.weights import int8_weights
from zoo.converters.weights.cast import cast_tensor

HALVES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def cast(values, dtype):
    return cast_tensor("w", arrays.from_array(values), dtype).numpy()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("with_nan", [False, True])
def test_narrowing_at_and_around_every_tie(dtype, with_nan):
    lows = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    values = ((np.arange(1 << 16, dtype=np.uint32) << 16)[:, None] | lows).view(np.float32).reshape(-1)
    values = values[(np.abs(values) <= floats.range_of(dtype).most) | (with_nan & ~np.isfinite(values))]
    with np.errstate(invalid="ignore"):
        assert cast(values, dtype).tobytes() == values.astype(HALVES[dtype]).tobytes()


@pytest.mark.parametrize("dtype", HALVES)
def test_widening_of_every_value(dtype):
    values = np.arange(1 << 16, dtype=np.uint16).view(HALVES[dtype])
    assert cast(values, "float32").tobytes() == values.astype(np.float32).tobytes()


def test_what_stands_in_for_ml_dtypes_is_what_it_says():
    found = ml_dtypes.finfo(ml_dtypes.bfloat16)
    stated = (found.max, found.smallest_normal, found.smallest_subnormal, found.eps)
    assert floats.range_of("bfloat16") == tuple(map(float, stated))
    assert FP4_VALUES.tobytes() == np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype("f4").tobytes()


def test_the_usual_conversions_do_not_import_ml_dtypes():
    save_file({"w": np.ones((4, 4), np.float32)}, "a.safetensors")
    script = """
import sys, zoo
for source, dest, dtype in (("a", "b", "bf16"), ("b", "c", "fp16"), ("c", "d", "bf16")):
    zoo.convert_checkpoint(source + ".safetensors", dest + ".safetensors", dtype=dtype)
zoo.convert_checkpoint("d.safetensors", "e.safetensors", quantize="int8-weights")
sys.exit("ml_dtypes" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    ("shape", "axis"), [((300, 1001), 0), ((2, 140_000), 0), ((300, 500), 1), ((40, 50, 77), 1), ((2, 2), 0)]
)
@pytest.mark.parametrize(
    ("dtype", "size"), [("f4", 1), ("f4", 1e-25), ("f4", 1e25), ("f8", 1), ("f2", 1), (ml_dtypes.bfloat16, 1)]
)
def test_int8_is_what_float64_gives(shape, axis, dtype, size):
    values = (np.random.default_rng(0).standard_normal(shape) * size).astype(dtype)
    exact, tensor = values.astype(np.float64), arrays.from_array(values)
    others = tuple(at for at in range(len(shape)) if at != axis)
    scales = (np.abs(exact).max(others, keepdims=True) / 127).astype(np.float32).astype(np.float64)
    codes = np.rint(exact / scales)
    quantized = int8_weights.quantize_tensor("w", tensor, axis)
    assert np.array_equal(quantized.numpy(), codes)
    assert np.array_equal(quantized.quantization.scale.numpy(), scales.reshape(-1))
    rounded = (codes * scales).astype(np.float32)
    assert np.array_equal(arrays.dequantized(quantized).numpy(), rounded)
    expected = 10 * np.log10(np.square(exact).sum() / np.square(exact - rounded).sum())
    assert int8_weights.snr_db(tensor, quantized) == pytest.approx(expected, abs=1e-3)


def test_a_value_just_beside_a_tie_gets_the_nearer_code():
    step = np.float32(np.float64(np.float32(0.7)) / 127)
    ties = ((np.arange(127) + 0.5) * np.float64(step)).astype(np.float32)
    values = np.stack([np.append(ties, np.float32(0.7))] * 2)
    codes = np.rint(values.astype(np.float64) / np.float64(step))
    assert not np.array_equal(np.rint(values / step), codes)
    assert np.array_equal(int8_weights.quantize_tensor("w", arrays.from_array(values)).numpy(), codes)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_int8_refuses_what_is_not_finite(bad):
    values = np.ones((2, 100_000), np.float32)
    values[0, 5] = bad
    with pytest.raises(zoo.BadInput, match="NaN or infinity"):
        int8_weights.quantize_tensor("w", arrays.from_array(values)).numpy()


@pytest.mark.parametrize("zero_points", [(0, 0, 0), (3, 128, 255)])
def test_scales_that_float32_cannot_hold_are_applied_in_float64(zero_points):
    codes, scales = np.arange(768).astype(np.uint8).reshape(3, 256), np.array([0.1, 0.7, 1e-3])
    scaling = Quantization(arrays.from_array(scales), arrays.from_array(zero := np.array(zero_points)), 0)
    found = arrays.dequantized(arrays.from_array(codes).quantized(scaling)).numpy()
    assert np.array_equal(found, ((codes - zero[:, None]) * scales[:, None]).astype(np.float32))


def test_a_large_tensor_is_read_ahead_with_its_checksum(cli):
    values = torch.randn(1200, 1000)
    torch.save({"w": values}, "a.pt")
    zoo.convert_checkpoint("a.pt", "b.pt", dtype="fp16")
    assert torch.equal(torch.load("b.pt")["w"], values.half())
    with open("a.pt", "r+b") as file:
        os.pwrite(file.fileno(), bytes(8), 4_000_000)
    done = cli("convert", "a.pt", "c.pt", "--dtype", "fp16")
    assert done.status == 2 and "CRC" in done.err
