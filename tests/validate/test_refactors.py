"""A port that renames, joins, cuts up or transposes tensors gets every check, and its fault is placed on its line."""

import copy
import subprocess
import sys
from collections import OrderedDict
from functools import partial
from pathlib import Path

import nets
import pytest
import refactors
import torch
from refactors import Refactor, line_of
from support import check, failed
from torch import nn

import zoo
from zoo.validate.core.decisions import Replayer

X = nets.noise(4, 6, refactors.WIDTH)
judge = partial(zoo.validate_model, inputs=X, device="cpu")


@pytest.mark.parametrize("like_a_library", [False, True])
@pytest.mark.parametrize("the_other_way", [False, True])
def test_an_honest_refactor_gets_the_whole_training_check(like_a_library, the_other_way):
    model = refactors.model(like_a_library=like_a_library)
    model, port = (Refactor(model), model) if the_other_way else (model, Refactor(model))
    report = judge(model, candidate=port, strict=True, optimizer="adamw", steps=2)
    count = len(list(model.parameters()))
    assert report.passed and check(report, "training.gradients").compared == count + 1, report.summary
    assert check(report, "training.update").compared == count and check(report, "training.layers").compared


def test_a_half_refactor_passes(device):
    report = judge(model := refactors.model(), candidate=Refactor(model).bfloat16(), device=device)
    assert report.passed and check(report, "training.float32 gradients").compared, report.summary


@pytest.mark.parametrize(
    "fault", ["scale", "heads", "activation", "own backward", "slope", "detached", "lost shortcut"]
)
def test_a_fault_is_placed_on_its_line(fault, device):
    report = judge(model := refactors.model(), candidate=Refactor(model, fault), device=device)
    assert (report.passed, report.culprit, report.source) == (False, "1", line_of(fault))
    assert report.source_line.endswith(f"# {fault}") and check(report, "weights.tensors").status == "passed"


@pytest.mark.parametrize("places", [(1,), (0, 1, 2)])
@pytest.mark.parametrize("fault", ["k for v", "up for gate", "up's weight"])
def test_a_tensor_in_the_wrong_part_is_a_fault_in_the_weights(fault, places):
    report = judge(model := refactors.model(), candidate=Refactor(model, fault, places), checks="inference")
    layers = ("k", "v") if fault == "k for v" else ("gate", "up")
    assert failed(report)[0] == "weights.tensors" and "the code takes it from part" in report.summary
    assert {name.rpartition(".")[0] for name in report.failed_checks[0].failures} == {
        f"{at}.{name}" for at in places for name in layers
    }


def test_a_wrong_part_of_a_joined_tensor_goes_by_its_own_name():
    port = Refactor(model := refactors.model())
    port.layers[2].qkv.weight.data[24:32] *= 1.01
    assert check(judge(model, candidate=port), "weights.tensors").failures == ["2.v.weight"]


def test_a_wrong_update_of_a_joined_tensor_fails():
    def optimizer(module):
        slower = module.layers[0].w12.weight
        others = [held for held in module.parameters() if held is not slower]
        return torch.optim.SGD([{"params": others}, {"params": [slower], "lr": 0.09}], lr=0.1)

    report = judge(model := refactors.model(), candidate=Refactor(model), candidate_optimizer=optimizer)
    assert check(report, "training.update").failures == ["0.gate.weight", "0.up.weight"]


class Table(nn.Module):
    def __init__(self, name, rows):
        super().__init__()
        self.name = name
        setattr(self, name, nn.Parameter(rows))

    def forward(self, ids):
        return getattr(self, self.name)[ids]


def test_rows_in_another_order_pass_only_where_the_batch_shows_that_the_code_takes_them_so():
    rows, ids = nets.noise(64, 32), torch.arange(8).view(4, 2)
    assert judge(Table("ours", rows), candidate=Table("theirs", rows.clone()), inputs=ids).passed
    swapped = rows[[*range(40), 41, 40, *range(42, 64)]]
    assert failed(judge(Table("ours", rows), candidate=Table("theirs", swapped), inputs=ids)) == ["weights.tensors"]

    model, order = nets.seeded(nets.mlp), torch.randperm(32, generator=torch.Generator().manual_seed(0))
    model.relu = nn.Tanh()
    port = nn.Sequential(*copy.deepcopy(model))
    port[0].weight.data, port[0].bias.data = port[0].weight.data[order], port[0].bias.data[order]
    port[2].weight.data = port[2].weight.data[:, order]
    assert (report := judge(model, candidate=port, inputs=nets.noise(8, 12))).passed, report.summary


def test_layers_that_moved_by_one_place_are_still_judged():
    model = nn.Sequential(*nets.seeded(nets.smallnet))
    port = nn.Sequential(nn.Identity(), *copy.deepcopy(model))
    judged = partial(judge, model, candidate=port, inputs=nets.noise(8, 3, 8, 8))
    assert (report := judged(strict=True)).passed and check(report, "training.buffers").compared, report.summary
    port[6].momentum = 0.2
    assert (report := judged()).culprit == "5" and "batchnorm.py" in report.source


def test_the_terminal_shows_the_line(cli):
    torch.save({"input": X}, "inputs.pt")
    names = (f"{refactors.__file__}:{name}" for name in ("model", "faulty"))
    done = cli("validate", next(names), "--candidate", next(names), "--inputs", "inputs.pt", "--device", "cpu")
    assert done.status == 1 and f"aten.mul, at {line_of('scale')}\n  scores = scores *" in done.out


def test_a_decision_is_compared_with_no_more_others_in_a_deeper_model(monkeypatch):
    def comparisons(depth):
        counts, plain = [], Replayer._counterpart

        def counting(self, kind, own, values, distances):
            counts.append(tried := [])
            return plain(self, kind, own, values, lambda theirs: (tried.append(1), distances(theirs))[1])

        model = nn.Sequential(
            *(layer for _ in range(depth) for layer in (nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU()))
        )
        port = nn.Sequential(OrderedDict((f"own{at}", layer) for at, layer in enumerate(copy.deepcopy(model))))
        port[0].register_forward_hook(lambda _, given, result: result.flip(1))
        with monkeypatch.context() as patch:
            patch.setattr(Replayer, "_counterpart", counting)
            assert judge(model, candidate=port, inputs=nets.noise(8, 8), checks="training").culprit == "0"
        return max(map(len, counts))

    assert comparisons(60) == comparisons(30)


@pytest.mark.parametrize("executor", ["export", pytest.param("compile", marks=pytest.mark.slow)])
@pytest.mark.parametrize("fault", ["when traced", "scale"])
def test_under_an_executor_the_block_is_found(executor, fault):
    port = Refactor(model := refactors.model(), fault)
    report = judge(model, candidate=port, executor=executor, checks="inference", repro="out")
    assert (report.passed, report.culprit) == (False, "1") and run_alone("out").returncode == 1, report.notes


def run_alone(folder):
    """In a Python that can import neither zoo nor the model's code."""
    code = "import runpy, sys; sys.modules.update(zoo=None, refactors=None)"
    code += "; runpy.run_path(sys.argv[1], run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", code, f"{folder}/repro.py"], capture_output=True, text=True)
    assert "Traceback" not in done.stderr and "relative error" in done.stdout, done
    return done


@pytest.mark.parametrize("fault", ["activation", "own backward"])
def test_a_repro_shows_a_refactors_fault_without_zoo(fault):
    report = judge(model := refactors.model(), candidate=Refactor(model, fault), repro="out")
    assert [Path(path).name for path in report.written] == ["repro.py", "repro.pt"], report.notes
    assert run_alone("out").returncode == 1
    assert torch.load("out/repro.pt")["actual"]["input:input_0"].shape[0] == 1


@pytest.mark.gpu
def test_a_repro_of_a_kernel_is_cut_down_and_names_stay_text():
    name = "a'\"\n{0}\\\nopen('ran', 'w')#é"
    model = nn.Sequential(OrderedDict({"first": nn.Conv2d(3, 16, 3), name: nn.Conv2d(16, 32, 3)}))
    model[1].register_parameter(name, nn.Parameter(torch.ones(())))
    model[1].register_forward_hook(lambda own, _, out: out * (getattr(own, name) + 0.01 * out.is_cuda))
    report = judge(model, inputs=nets.noise(8, 3, 20, 20), device="gpu", repro="out")
    assert report.culprit == name and report.written, report.notes
    tensors, script = torch.load("out/repro.pt")["actual"], Path("out/repro.py").read_text()
    assert (
        tensors["weight"].shape == (1, 1, 3, 3) and tensors["input:input_0"].shape == (1, 1, 3, 3) and name in tensors
    )
    assert "cuda:0" in script and len(script.splitlines()) < 70 and not Path("ran").exists()


def test_a_repro_replaces_only_its_own_files():
    model = refactors.model()
    assert "--repro wrote nothing: the run passed" in judge(model, repro="out").notes and not Path("out").exists()
    for _ in range(2):
        assert judge(model, candidate=Refactor(model, "scale"), repro="out", checks="inference").written
    Path("out/repro.py").write_text("mine")
    with pytest.raises(zoo.BadInput, match="is not zoo's"):
        judge(model, repro="out")


def test_a_fault_between_layers_shows_in_the_accumulated_error():
    report = judge(model := refactors.model(), candidate=Refactor(model, "scale"), checks="inference")
    errors = {layer.name: (layer.error, layer.accumulated) for layer in report.layers}
    assert max(own for own, _ in errors.values()) < 1e-6 and errors["1.norm1"][1] < 1e-6 < 1e-4 < errors["1.out"][1]


def test_a_fault_that_the_residual_stream_thins_out_is_still_placed():
    model = refactors.model(50, like_a_library=True)
    assert judge(model, candidate=Refactor(model, "scale", (25,)), checks="inference").source == line_of("scale")
