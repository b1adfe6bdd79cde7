"""Faults that one call on one batch does not show, each beside an honest twin."""

import copy
from pathlib import Path

import nets
import pytest
import repos
import torch
from mutated import folder_models
from support import check, exported, failed
from torch import nn
from torch.nn import functional
from torchvision.ops import StochasticDepth

import zoo

ROWS, IMAGES, SERIES = nets.noise(4, 12), nets.noise(4, 3, 16, 16), nets.noise(4, 10, 12)


class Net(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.net, self.conv, self.how, self.memo = nets.seeded(nets.mlp), nets.seeded(nn.Conv2d, 3, 12, 1), how, None

    def forward(self, x):
        return self.how(self, x)


def plain(self, x):
    return self.net(x)


def keeps_its_table(keyed):
    def how(self, x):
        key = x.detach().sum().item() if keyed else 0
        if self.training or self.memo is None or self.memo[0] != key:
            self.memo = key, x.mean(0)
        return self.net(x - self.memo[1].to(x))

    return how


def pooled(**options):
    return lambda self, x: self.net(functional.avg_pool2d(self.conv(x), 2, **options).amax((2, 3)))


def by_storage(self, x):
    return self.net(self.conv(x.as_strided(x.shape, torch.empty(x.shape).stride())).mean((2, 3)))


def dropping(rate):
    return lambda self, x: self.net(functional.dropout(x, rate, self.training))


def halved_when_long(length):
    return lambda self, x: self.net(x / 2 if x.shape[1] > length else x)


# By probe: the inputs, the model's code, an honest port's, and a faulty one's.
CASES = {
    "second call": (ROWS, lambda s, x: s.net(x - x.mean(0)), keeps_its_table(True), keeps_its_table(False)),
    "batch sizes": (ROWS, plain, lambda s, x: s.net(x[:, None]).squeeze(1), lambda s, x: s.net(x[:, None]).squeeze()),
    "other sizes": (IMAGES, pooled(), pooled(stride=2), pooled(ceil_mode=True)),
    "other sizes ": (SERIES, halved_when_long(200), halved_when_long(200.5), plain),
    "large inputs": (
        ROWS,
        lambda s, x: s.net(x.clamp(-9, 9)),
        lambda s, x: s.net(functional.hardtanh(x, -9, 9)),
        plain,
    ),
    "strided inputs": (
        IMAGES,
        lambda s, x: s.net(s.conv(x).mean((2, 3))),
        lambda s, x: by_storage(s, x.contiguous()),
        by_storage,
    ),
    "dropout": (ROWS, dropping(0.1), dropping(0.1), dropping(0.2)),
    "dropout ": (ROWS, dropping(0.1), dropping(0.1), plain),
}


def judge(model, candidate, inputs, **options):
    return zoo.validate_model(model, candidate=candidate, inputs=inputs, **{"device": "cpu"} | options)


@pytest.mark.parametrize("name", CASES)
def test_a_probe_shows_its_fault_and_says_how_to_see_it_again(name, device):
    (inputs, *codes), probe = CASES[name], name.strip()
    model, honest, faulty = map(Net, codes)
    report = judge(model, honest, inputs, device=device)
    assert report.passed and probe in report.probes, report.summary
    assert judge(model, faulty, inputs, probe="none").passed
    for options in ({}, {"probe": probe.replace(" ", "-")}):
        report = judge(model, faulty, inputs, **options)
        assert report.failed_checks[0].name == probe
    assert judge(model, faulty, inputs, probe=probe, allow=probe).passed


def test_another_rate_of_stochastic_depth_fails_though_no_sample_is_dropped():
    model, same, other = (
        nn.Sequential(StochasticDepth(p, "row"), nets.seeded(nets.mlp)) for p in (0.001, 0.001, 0.002)
    )
    assert judge(model, same, ROWS).passed
    assert "1 of rate 0.002" in judge(model, other, ROWS).summary


def test_a_port_that_changes_its_callers_tensor_fails():
    model = Net(lambda self, x: self.net(x.relu()))
    report = judge(model, Net(lambda self, x: self.net(x.relu_())), ROWS, checks="inference")
    assert "changes its caller's tensor" in report.summary


class Masked(nn.Module):
    def __init__(self, minds):
        super().__init__()
        self.net, self.minds = nets.seeded(nets.mlp), minds

    def forward(self, x, mask, state):
        x = x * mask[..., None] if "mask" in self.minds else x
        return self.net(x.sum(1) + state if "state" in self.minds else x.sum(1))


@pytest.mark.parametrize("minded", ["mask", "state"])
def test_an_input_that_is_constant_in_the_batch_is_varied(minded):
    inputs = {"x": SERIES, "mask": torch.ones(4, 10), "state": torch.zeros(4, 12)}
    assert judge(Masked("mask state"), Masked("state mask"), inputs).passed
    report = judge(Masked("mask state"), Masked(minded), inputs, checks="inference")
    assert failed(report) == ["inference.varied inputs"]


def test_a_graph_is_probed_only_along_the_axes_that_it_declares_free():
    model = Net(lambda self, x: self.net(x).sum(1) / int(x.shape[1])).eval()
    assert judge(model, exported(model, SERIES), SERIES).passed
    axes = {"x": {0: "batch", 1: "length"}}
    torch.onnx.export(model, (SERIES,), "free.onnx", dynamo=False, input_names=["x"], dynamic_axes=axes)
    assert failed(judge(model, "free.onnx", SERIES)) == ["inference.other sizes"]


def test_a_reranker_gets_pairs_and_is_measured_by_its_ranking():
    repos.saved("bert-classes", num_labels=1, initializer_range=0.15)
    folder_models.word_pieces().save_pretrained("repo")
    port = zoo.load_model("./repo")
    report = judge("./repo", copy.deepcopy(port).half(), None, checks="inference")
    assert report.passed and check(report, "inference.ordered pairs").status == "passed"
    port.bert.embeddings.register_forward_pre_hook(
        lambda _, args, named: (args, named | {"token_type_ids": None}), with_kwargs=True
    )
    assert not judge("./repo", port, None, checks="inference").passed


DECISIONS = {
    "argmax": lambda scores: scores.argmax(-1),
    "order": lambda scores: scores.flatten().argsort(),
    "top-k": lambda scores: scores.topk(2).indices,
    "pixels": lambda scores: (scores.sigmoid() * 255).round().to(torch.uint8),
    "threshold": lambda scores: scores > 0.1,
}


@pytest.mark.parametrize("name", DECISIONS)
def test_a_decision_may_differ_near_a_tie_and_nowhere_else(name):
    def deciding(change):
        return Net(lambda self, x: (scores := self.net(x), DECISIONS[name](change(scores))))

    model, inputs = deciding(lambda scores: scores), nets.noise(3000, 12)
    assert judge(model, copy.deepcopy(model).bfloat16(), inputs, checks="inference").passed
    assert not judge(model, deciding(lambda scores: scores + 0.01 * torch.arange(4)), inputs, checks="inference").passed


MODEL = """
from torch import nn
def make():
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.Dropout(0.1), nn.ReLU(), nn.AvgPool2d(2), nn.AdaptiveMaxPool2d(1))
"""


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        ("nn.ReLU()", "nn.ReLU(inplace=True)", 0),
        ("nn.ReLU()", "nn.Tanh()", 1),
        ("nn.AvgPool2d(2)", "nn.AvgPool2d(2, ceil_mode=True)", 1),
        ("0.1", "0.3", 1),
        ("nn.Dropout(0.1)", "nn.Identity()", 1),
    ],
)
def test_a_saved_run_holds_later_code_to_itself_and_its_probes(cli, old, new, status):
    Path("net.py").write_text(MODEL)
    torch.save(zoo.load_model("net.py:make").state_dict(), "weights.pt")
    saving = ("--input-shape", "3,8,8", "--device", "cpu", "--save-run", "golden.run")
    assert cli("validate", "net.py:make", "--checkpoint", "weights.pt", *saving).status == 0
    Path("net.py").write_text(MODEL.replace(old, new))
    assert cli("validate", "net.py:make", "--checkpoint", "weights.pt", "--run", "golden.run").status == status


def test_a_saved_run_names_the_libraries_that_have_changed_since(monkeypatch):
    judge(model := Net(plain), None, ROWS, save_run="golden.run")
    assert not any("made with" in note for note in zoo.validate_model(model, run="golden.run").notes)
    before = torch.__version__
    monkeypatch.setattr(torch, "__version__", "99.0")
    assert f"the run was made with torch {before} (here 99.0)" in zoo.validate_model(model, run="golden.run").notes
