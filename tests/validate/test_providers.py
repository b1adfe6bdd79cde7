"""Other execution providers. WebGPU's kernels are real, and run here on Mesa's software driver."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from graphs import noise, written
from support import check, exported, unchecked
from torch import nn

import zoo
from zoo.models.batch import Batch
from zoo.validate.backends.onnx.providers import Provider
from zoo.validate.backends.onnx.session import OnnxRuntime
from zoo.validate.core.runtime import Setup
from zoo.validate.core.subject import Request

MLP = "g (float[N,16] x) => (float[N,32] y) { h = MatMul(x, w) y = Tanh(h) }"
HAS_WEBGPU = importlib.util.find_spec("onnxruntime_ep_webgpu") and "VK_ICD_FILENAMES" in os.environ
webgpu = pytest.mark.skipif(not HAS_WEBGPU, reason=".ci/run installs Mesa's Vulkan driver")


class Outlier(nn.Module):
    """One channel is near 800, and the norm squares it."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(16, 32), nn.Linear(32, 8)
        self.first.bias.data[3], self.last.weight.data[:, 3] = 800, 0

    def forward(self, x):
        h = self.first(x)
        return self.last(h * torch.rsqrt((h * h).mean(-1, keepdim=True) + 1e-6) * 200)


def overflowing():
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    source = exported(Outlier(), torch.randn(4, 16), "a.onnx")
    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), "stock.onnx")
    return source, "stock.onnx"


def test_the_cpu_is_a_provider_under_any_spelling():
    path = written(MLP, w=noise(16, 32))
    assert all(zoo.validate_model(path, provider=name).device == "cpu" for name in ("CPU", "CPUExecutionProvider"))


def test_a_provider_that_is_missing_or_does_not_start_is_never_replaced(cli):
    path = written(MLP, w=noise(16, 32))
    done = cli("validate", path, "--provider", "webgpuu")
    assert done.status == 3 and "no provider 'webgpuu' is installed" in done.err
    if not torch.cuda.is_available():
        assert [cli("validate", path, "--provider", name).status for name in ("cuda", "tensorrt")] == [3, 3]


def test_a_provider_is_for_graphs_and_takes_the_place_of_a_device():
    with pytest.raises(zoo.BadInput, match="--provider does not apply"):
        zoo.validate_model(Outlier(), provider="cpu")
    with pytest.raises(zoo.BadInput, match="leave --device out"):
        zoo.validate_model("a.onnx", provider="cpu", device="gpu")


@pytest.mark.stand_in(onnx_provider=True, winograd=True)
def test_a_graph_on_the_cuda_provider_names_the_librarys_algorithm(card):
    path = written(MLP, w=noise(16, 32))
    report = zoo.validate_model(path, device="gpu")
    assert (report.device, report.culprit) == ("cuda:0", "make_h") and "cuDNN" in report.summary
    assert zoo.validate_model(path, device="gpu", record=True).passed
    assert zoo.validate_model(path, device="gpu").passed


@webgpu
def test_webgpu_fails_the_overflowing_graph_and_passes_the_repaired_one():
    source, stock = overflowing()
    report = zoo.validate_model(source, candidate=stock, provider="webgpu", repro="out")
    assert (report.device, report.passed, report.culprit) == ("webgpu", False, "/Mul")
    assert subprocess.run([sys.executable, "out/repro.py"], capture_output=True).returncode == 1
    zoo.convert_checkpoint(source, "ours.onnx", dtype="fp16")
    report = zoo.validate_model(source, candidate="ours.onnx", provider="webgpu", strict=True)
    assert report.passed and check(report, "inference.fp16 nodes").compared
    assert zoo.validate_model(Outlier(), candidate="ours.onnx", provider="webgpu").passed
    assert not zoo.validate_model(Outlier(), candidate=stock, provider="webgpu").passed


@webgpu
def test_webgpu_agrees_with_the_emulation_of_float16():
    source, stock = overflowing()
    zoo.convert_checkpoint(source, "ours.onnx", dtype="fp16")
    setup = Setup(Batch({"x": torch.tensor(noise(8, 16))}, 1), {})
    for name in (stock, "ours.onnx"):
        sides = (OnnxRuntime(Path(name), Provider.of(Request(provider=one))) for one in ("webgpu", "cpu"))
        real, emulated = (next(iter(side.run(setup).outputs.values())) for side in sides)
        assert (real - emulated).norm() < 3e-3 * emulated.norm()


@webgpu
def test_what_webgpu_leaves_to_the_cpu_is_said():
    eye = 9 * np.eye(4, dtype="f4")
    partly = written("g (float[N,4,4] x) => (float[N] y) { h = Add(x, eye) y = Det(h) }", eye=eye)
    report = zoo.validate_model(partly, provider="webgpu")
    assert unchecked(report)["operators on webgpu"] == "Det" and "operators on webgpu" in report.summary
    with pytest.raises(zoo.Unavailable, match="runs none of this graph"):
        zoo.validate_model(written("g (float[N,4,4] x) => (float[N] y) { y = Det(x) }"), provider="webgpu")
