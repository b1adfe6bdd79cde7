import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits
from support import factory

BROKEN = """
from torch import nn

class Net(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.body, self.head, self.fault, self.kept = nn.Linear(64, 32), nn.Linear(32, 10), fault, []

    def forward(self, x):
        hidden = self.body(x).relu()
        if self.fault == "leak":
            self.kept.append(hidden.detach())
        out = self.head(hidden.detach() if self.fault == "body" else hidden)
        return out.detach() if self.fault == "all" else out / 0 if self.fault == "nan" else out
"""


@pytest.fixture
def soak(cli):
    digits = load_digits()
    np.savez("digits.npz", input=digits.data / 16, labels=digits.target)
    Path("broken.py").write_text(BROKEN)

    def run(fault, *more):
        done = cli(
            "soak",
            "broken.py:Net",
            "--model-arg",
            f"fault={fault}",
            "--inputs",
            "digits.npz",
            "--steps",
            60,
            "--json",
            *more,
        )
        return done.status, [check["name"] for check in done.json["checks"] if not check["passed"]]

    return run


def test_a_small_network_learns_real_digits(cli, device):
    digits = load_digits()
    for at, (image, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        Path(f"digits/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 255 / 16).astype(np.uint8)).save(f"digits/{label}/{at}.png")
    report = cli("soak", "mnist_cnn", "--random-weights", "--data", "digits", "--device", device, "--json").json
    assert report["passed"] and report["held_out_accuracy"] > 0.9, report["checks"]


@pytest.mark.parametrize(
    ("fault", "options", "wrong"),
    [
        ("leak", [], ["no leak: live tensors", "no leak: tensor memory"]),
        ("all", [], ["learns", "gradients"]),
        ("body", ["--optimizer", "adam:lr=0.02"], ["gradients"]),
        ("nan", [], ["finite"]),
        ("no", ["--max-memory", "1MB", "--device", "cpu"], ["peak memory"]),
        ("no", ["--min-accuracy", 0.999], ["accuracy"]),
    ],
)
def test_each_fault_fails_its_check(fault, options, wrong, soak):
    assert soak(fault, *options) == (1, wrong)


def test_bench_measures_each_setting_and_writes_a_trace(cli, device):
    options = ["--input-shape", "3,32,32", "--runs", 3, "--device", device, "--profile", "trace.json", "--json"]
    found = cli(
        "bench", factory("resnet"), "--algorithms", "reproducible,fastest", "--expect-kernels", "*conv*", *options
    ).json
    rows = found["results"]
    assert found["passed"] and [(row["algorithms"][0], row["stage"][0]) for row in rows] == [
        *zip("rrff", "itit", strict=True)
    ]
    for row in rows:
        assert row["samples_per_second"] == pytest.approx(8000 / row["median_ms"])
        assert row["peak_memory_bytes"] > 1e8 and row["kernels"] and row["compile_seconds"] is None
    assert any(
        "convolution" in event.get("name", "") for event in json.loads(Path("trace.json").read_text())["traceEvents"]
    )


def test_bench_fails_when_no_kernel_matches(cli):
    done = cli("bench", factory("mlp"), "--device", "cpu", "--runs", 1, "--expect-kernels", "cudnn")
    assert done.status == 1 and "no kernel matches 'cudnn'" in done.out
