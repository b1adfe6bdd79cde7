"""Nothing that is handed over or produced is passed over, and nothing large hides something small."""

import dataclasses
import json
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import nets
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import exported, factory, failed, run_zoo, unchecked
from torch import nn

import zoo
from zoo.validate.checks import table
from zoo.validate.core.ledger import Unaccounted

X = nets.noise(8, 12)


class Finished(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.net, self.finish = nets.seeded(nets.mlp), finish

    def forward(self, x):
        return self.finish(self.net(x))


def judge(ours, theirs, **options):
    return zoo.validate_model(Finished(ours), candidate=Finished(theirs), inputs=X, device="cpu", **options)


@pytest.mark.parametrize("fill", [-1e4, -1e9, 1e30, torch.finfo(torch.float32).min, -torch.inf])
def test_a_mask_hides_nothing_and_is_no_alarm(fill):
    def masked(scale, column=2):
        return lambda y: (y * scale).masked_fill(torch.arange(4) == column, fill)

    assert judge(masked(1), masked(1)).passed
    for wrong in (masked(1.001), masked(1, column=1)):
        assert "inference.outputs" in failed(judge(masked(1), wrong))


@pytest.mark.parametrize("shape", [(1, 4), (8, 1)], ids=["channel", "sample"])
def test_large_values_do_not_hide_their_neighbours(shape):
    sizes, off = torch.full(shape, 900.0), torch.ones(shape)
    sizes.view(-1)[1], off.view(-1)[1] = 0.1, 1.01
    report = judge(lambda y: y * sizes, lambda y: y * sizes * off, checks="inference")
    assert failed(report) == ["inference.outputs by part"] and "index 1" in report.summary


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    threshold: float


@pytest.mark.parametrize(
    "beside",
    [
        lambda y, k: float(y.detach().mean()) * k,
        lambda y, k: y.detach().numpy() * k,
        lambda y, k: f"version {k}",
        lambda y, k: torch.distributions.Categorical(logits=y * k),
        lambda y, k: SimpleNamespace(inner={"cache": y * k}),
        lambda y, k: Result(y, 0.5 * k),
    ],
)
def test_outputs_that_are_no_tensors_are_compared(beside):
    def returning(k):
        return lambda y: (y, beside(y, k))

    honest = judge(returning(1), returning(1))
    assert honest.passed and not honest.unchecked, honest.summary
    assert "inference.outputs" in failed(judge(returning(1), returning(2)))


def test_outputs_that_can_not_be_compared_are_listed_and_fail_a_strict_run():
    ours, theirs = (lambda y: (y, object(), 3)), (lambda y: (y, object(), None, y))
    report = judge(ours, theirs, checks="inference")
    assert report.passed and {entry.what.partition(": ")[2] for entry in report.unchecked} == {
        *("output.1", "output.2", "output.3")
    }
    assert failed(judge(ours, theirs, checks="inference", strict=True)) == ["strict.check"]
    assert judge(torch.tanh, torch.tanh, strict=True).passed


def test_a_layer_that_never_runs_is_listed():
    module = nets.seeded(nets.Recurrent)
    module.spare = nn.Linear(2, 2)
    assert unchecked(zoo.validate_model(module, inputs=nets.noise(8, 3, 8), device="cpu")) == {"layers": "spare"}


def test_an_input_that_the_model_does_not_take_shows_in_every_form(cli):
    np.savez("inputs.npz", input=X, **{"mask<b>": X})
    done = cli("validate", factory("mlp"), "--inputs", "inputs.npz", "--device", "cpu", "--out", "out")
    assert done.status == 0 and "not observed: inputs: mask<b>" in done.out and "warning: inputs.npz holds" in done.err
    (result,) = json.loads(Path("out/results.json").read_text())["results"]
    assert result["unchecked"] == [
        {"what": "inputs: mask<b>", "why": "the model does not take them", "kind": "not observed"}
    ]
    assert all("inputs: mask&lt;b&gt;" in Path("out", name).read_text() for name in ("junit.xml", "report.html"))
    assert cli("validate", factory("mlp"), "--inputs", "inputs.npz", "--device", "cpu", "--strict").status == 1


@pytest.mark.parametrize(
    "options",
    [{"steps": 3}, {"optimizer": "adam"}, {"candidate_optimizer": print}, {"min_snr": 3}, {"min_agreement": 0.5}],
)
def test_an_option_that_a_graph_has_no_use_for_is_refused(options):
    module = nets.seeded(nets.mlp)
    with pytest.raises(zoo.BadInput, match="does not apply"):
        zoo.validate_model(module, candidate=exported(module, X), inputs=X, device="cpu", **options)


def test_the_candidates_optimizer_applies_to_a_file():
    save_file(nets.seeded(nets.mlp).state_dict(), "same.safetensors")
    judge = partial(zoo.validate_model, nets.seeded(nets.mlp), candidate="same.safetensors", inputs=X, device="cpu")
    for rate, wrong in ((0.1, []), (0.11, ["training.update"])):
        assert failed(judge(candidate_optimizer=lambda m, lr=rate: torch.optim.SGD(m.parameters(), lr))) == wrong


@pytest.mark.parametrize("wrong", [["--no-such-flag"], ["--steps", "0"], ["--candidate", "missing.pt"]])
@pytest.mark.parametrize("command", ["validate", "sweep"])
def test_out_shows_no_earlier_pass(command, wrong, cli):
    assert cli("validate", factory("mlp"), "--device", "cpu", "--out", "out").status == 0
    assert (
        cli(command, "--help", "--out=out").status == 0 and json.loads(Path("out/results.json").read_text())["passed"]
    )
    assert cli(command, factory("mlp"), "--device", "cpu", "--out=out", *wrong).status
    assert not json.loads(Path("out/results.json").read_text())["passed"]
    assert 'errors="0"' not in Path("out/junit.xml").read_text().splitlines()[1]


def test_out_shows_no_earlier_pass_after_a_crash():
    assert run_zoo("validate", factory("mlp"), "--device", "cpu", "--out", "out").returncode == 0
    assert run_zoo("validate", factory("crashing"), "--device", "cpu", "--out", "out").returncode < 0
    assert not json.loads(Path("out/results.json").read_text())["passed"]


def test_assert_same_model_returns_the_report_or_shows_it():
    module, port = nets.seeded(nets.mlp), nets.seeded(nets.mlp)
    assert isinstance(zoo.assert_same_model(module, candidate=port, inputs=X, device="cpu"), zoo.Report)
    port.fc2.register_forward_hook(lambda _, inputs, output: output * 1.01)
    with pytest.raises(AssertionError, match=r"(?s)It starts in fc2.*inference layers +FAILED"):
        zoo.assert_same_model(module, candidate=port, inputs=X, device="cpu")


@pytest.mark.parametrize("left_out", ["end_to_end", "layers"])
def test_no_report_comes_out_while_something_is_unaccounted_for(left_out, monkeypatch):
    for name in ("OF_A_CASE", "OF_A_TRIAL"):
        monkeypatch.setattr(table, name, [one for one in getattr(table, name) if not one.__module__.endswith(left_out)])
    with pytest.raises(Unaccounted):
        judge(torch.tanh, torch.tanh)
