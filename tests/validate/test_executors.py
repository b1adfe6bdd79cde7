import copy
import os
import time
from functools import partial

import nets
import pytest
import torch
from onnxruntime import get_available_providers
from support import check, factory, failed
from torch import distributed, nn

import zoo
from zoo.options import EXECUTORS
from zoo.validate.backends.module.executors import data_parallel

SHAPE = (3, 16, 16)


class Sometimes(nn.Module):
    """The identity, but 1% off where `when` says so."""

    def __init__(self, when):
        super().__init__()
        self.when = when

    def forward(self, x):
        return (x * (1.01 if self.when(x) else 1.0)).sin()


def in_backward(_):
    return torch._C._current_graph_task_id() != -1


def on_second_replica(_):
    return distributed.is_initialized() and distributed.get_rank() == 1


ONLY_UNDER = {
    "channels-last": lambda x: not x.is_contiguous(),
    "export": lambda _: torch.compiler.is_exporting(),
    "compile": lambda _: torch.compiler.is_compiling(),
    "recompute": in_backward,
    "data-parallel": on_second_replica,
    "onnxruntime": lambda _: torch.onnx.is_in_onnx_export(),
}


def with_layer(layer):
    module = nets.seeded(nets.resnet)
    module.blocks[0].conv = nn.Sequential(module.blocks[0].conv, layer)
    return module


@pytest.mark.parametrize("executor", EXECUTORS)
def test_an_honest_model_passes(executor, device):
    if (executor, device) == ("onnxruntime", "gpu") and "CUDAExecutionProvider" not in get_available_providers():
        pytest.skip("needs ONNX Runtime's CUDA build")
    report = zoo.validate_model(factory("resnet"), input_shape=SHAPE, executor=executor, device=device)
    assert report.passed and report.executor == executor, report.summary
    if executor != "onnxruntime":
        gradients = check(report, "training.gradients")
        assert check(report, "training.decisions").compared
        assert gradients.limit_source == ("fixed" if gradients.limit == 1e-4 else "derived")
    assert (check(report, "inference.layers").status == "not applicable") == any(
        "end to end only" in note for note in report.notes
    )


@pytest.mark.parametrize("executor", ONLY_UNDER)
def test_a_fault_that_shows_under_one_executor_fails_only_there(executor):
    checks = "inference" if executor == "compile" else "inference,training"
    judge = partial(
        zoo.validate_model, with_layer(Sometimes(ONLY_UNDER[executor])), input_shape=SHAPE, device="cpu", checks=checks
    )
    assert judge().passed
    assert not judge(executor=executor).passed


def test_recompute_is_exact_so_statistics_are_updated_once():
    report = zoo.validate_model(factory("resnet"), input_shape=SHAPE, executor="recompute", exact=True, device="cpu")
    assert report.passed and check(report, "training.exact").compared > 20


def test_exact_lists_every_tensor_that_differs(cli):
    done = cli(
        "validate",
        factory("resnet"),
        "--input-shape",
        "3,16,16",
        "--executor",
        "channels-last",
        "--exact",
        "--verbose",
        "--device",
        "cpu",
    )
    assert done.status == 1 and "  gradient of stem.0.weight\n" in done.out


@pytest.mark.parametrize(
    ("action", "patience", "words"),
    [(lambda: os._exit(7), 600, "replica 1 died"), (lambda: time.sleep(600), 2, "no answer")],
)
def test_a_dead_or_stuck_replica_is_an_error(action, patience, words, monkeypatch):
    module = with_layer(Sometimes(lambda x: on_second_replica(x) and action()))
    monkeypatch.setattr(data_parallel, "TIMEOUT_SECONDS", patience)
    with pytest.raises(zoo.CheckFailed, match=words):
        zoo.validate_model(module, input_shape=SHAPE, executor="data-parallel", device="cpu")


def test_no_executor_falls_back_to_eager():
    with pytest.raises(zoo.BadInput, match="can't export"):
        zoo.validate_model(nets.Branching(), executor="export", device="cpu")
    module = nets.mlp()
    module.forward = torch.compiler.disable(module.forward)
    with pytest.raises(zoo.BadInput, match="eagerly"):
        zoo.validate_model(module, executor="compile", device="cpu")


def torch_fuses_adagrad_on_cuda():
    """torch 2.11 does so on the CPU alone."""
    weight = torch.ones(1, device="cuda", requires_grad=True)
    weight.grad = torch.ones_like(weight)
    try:
        torch.optim.Adagrad([weight], fused=True).step()
    except RuntimeError as error:
        assert "supported devices" in str(error)
        return False
    return True


@pytest.mark.parametrize("form", ["", ",foreach", ",fused"])
@pytest.mark.parametrize(
    "optimizer",
    [
        "sgd:momentum=0.9,nesterov=true,weight_decay=1e-2",
        "Adam:lr=1e-3,betas=(0.8,0.99),weight_decay=0.1,amsgrad",
        "adamw:gamma=0.5",
        "adagrad:lr_decay=0.1",
        "adadelta:rho=0.8",
    ],
)
def test_optimizers_and_their_state(optimizer, form, device):
    judge = partial(
        zoo.validate_model, factory("resnet"), input_shape=SHAPE, optimizer=optimizer + form, steps=3, device=device
    )
    if form == ",fused" and optimizer.startswith("adadelta"):
        with pytest.raises(zoo.BadInput, match="no option 'fused'"):
            judge()
        return
    if (form, device) == (",fused", "gpu") and optimizer.startswith("adagrad") and not torch_fuses_adagrad_on_cuda():
        with pytest.raises(zoo.ZooError, match="fused"):
            judge()
        return
    report = judge()
    assert report.passed and check(report, "training.optimizer state").compared, report.summary


class FirstRateForEver(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["lr"] = self.defaults["lr"]
        super().step()


@pytest.mark.parametrize(
    ("optimizer", "make", "wrong", "step"),
    [
        ("sgd:lr=0.1,gamma=0.9", partial(FirstRateForEver, lr=0.1), "training.update", 2),
        ("adam", partial(torch.optim.Adam, betas=(0.9, 0.99)), "training.optimizer state", 1),
        (
            "sgd:lr=0.1,momentum=0.9",
            partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.01),
            "training.update",
            2,
        ),
    ],
)
def test_a_faulty_optimizer_fails_at_its_step(optimizer, make, wrong, step):
    report = zoo.validate_model(
        factory("mlp"),
        optimizer=optimizer,
        candidate_optimizer=lambda module: make(module.parameters()),
        steps=5,
        device="cpu",
    )
    assert wrong in failed(report) and check(report, wrong).step == step


@pytest.mark.parametrize("executor", ["eager", "compile"])
def test_two_hundred_steps(executor):
    report = zoo.validate_model(factory("mlp"), steps=200, optimizer="adam:lr=1e-2", executor=executor, device="cpu")
    assert report.passed, report.summary
    assert (
        len(report.steps) == 200
        and report.steps[-1].loss < report.steps[0].loss / 10
        and 0 < report.steps[-1].drift < 0.1
    )


def test_an_exploding_loss_is_reported_with_its_step():
    report = zoo.validate_model(factory("mlp"), steps=50, optimizer="sgd:lr=1e3", device="cpu")
    assert f"stable loss at step {len(report.steps)}: " in report.summary and "The loss exploded" in report.summary


def test_a_candidate_keeps_its_own_weights_through_a_trajectory():
    module = nets.seeded(nets.mlp)
    port = copy.deepcopy(module)
    port.fc2.weight.data *= 1.001
    assert zoo.validate_model(module, candidate=port, steps=3, device="cpu").culprit == "fc2"
