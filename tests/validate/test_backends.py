"""A new kind of subject, a new check and a new accelerator each take a file and a row."""

import json
from functools import partial
from pathlib import Path

import nets
import numpy_backend
import onnx
import pytest
import torch
from onnx import helper
from support import check, exported, failed
from torch import nn

import zoo
from zoo.validate.backends import table
from zoo.validate.checks import table as checks
from zoo.validate.policy import limits

X = nets.noise(8, 12)
judge = partial(zoo.validate_model, inputs=X, device="cpu")


@pytest.fixture(autouse=True)
def with_the_backend(monkeypatch):
    monkeypatch.setattr(table, "BACKENDS", [numpy_backend, *table.BACKENDS])


def perceptron(name, slope=0, factor=1):
    weights = nets.seeded(nets.mlp).state_dict()
    weights["fc2.weight"] *= factor
    Path(name).write_text(json.dumps({"slope": slope, "weights": {key: one.tolist() for key, one in weights.items()}}))
    return name


def test_it_is_a_candidate():
    module = nets.seeded(nets.mlp)
    report = judge(module, candidate=perceptron("a.perceptron"), strict=True)
    assert report.passed and (report.executor, report.candidate) == ("numpy", "a.perceptron"), report.summary
    assert "inference.outputs" in failed(judge(module, candidate=perceptron("b.perceptron", slope=0.01)))
    assert judge(module, candidate=perceptron("c.perceptron", factor=1.001)).culprit == "fc2"


def test_it_is_the_reference_of_itself_of_a_module_and_of_a_graph():
    model, module = perceptron("a.perceptron"), nets.seeded(nets.mlp)
    wrong = nets.seeded(nets.mlp)
    wrong.relu = nn.LeakyReLU()
    assert check(report := judge(model), "inference.outputs").error > 0 and report.passed
    assert report.model == "a.perceptron"
    honest = (model, module, exported(module, X))
    faulty = (perceptron("b.perceptron", slope=0.01), wrong, exported(wrong, X, "wrong.onnx"))
    for good, bad in zip(honest, faulty, strict=True):
        assert (report := judge(model, candidate=good)).passed and check(report, "weights.tensors").compared == 4
        assert "inference.outputs" in failed(judge(model, candidate=bad))
    assert "weights.tensors" in failed(judge(model, candidate=perceptron("c.perceptron", factor=1.001)))


def same_order(trial):
    found, exact = (seen.outputs["output"].argsort() for seen in (trial.run, trial.reference))
    yield trial.measured("order", {"output": float((found != exact).double().mean())})


def test_a_check_is_a_function_and_a_limit(monkeypatch):
    monkeypatch.setattr(checks, "OF_A_TRIAL", [*checks.OF_A_TRIAL, same_order])
    monkeypatch.setattr(limits, "LIMITS", [*limits.LIMITS, limits.Limit(("order",), (0.0,) * 4)])
    module = nets.seeded(nets.mlp)
    assert check(judge(module, candidate=perceptron("a.perceptron")), "inference.order").status == "passed"
    assert "inference.order" in failed(judge(module, candidate=perceptron("b.perceptron", slope=0.5)))


def test_an_accelerator_without_a_row_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: torch.device("xpu"))
    assert "xpu" in zoo.validate_model(nets.seeded(nets.mlp), inputs=X, checks="inference").summary


def deep():
    layers = [layer for _ in range(3) for layer in (nn.Linear(12, 12), nn.Tanh())]
    return nn.Sequential(*layers, nn.Linear(12, 12))


@pytest.mark.parametrize("place", [1, 3, 5])
@pytest.mark.parametrize("fixed_batch", [None, 2])
def test_a_graphs_fault_is_placed_in_its_layer(place, fixed_batch):
    module, wrong = nets.seeded(deep), nets.seeded(deep)
    wrong[place] = nn.Softsign()
    torch.onnx.export(wrong, (X[:fixed_batch],), "wrong.onnx", dynamo=False)
    assert judge(module, candidate="wrong.onnx").culprit == str(place)


def test_a_layer_that_an_exporter_fused_away_is_not_blamed():
    module = nets.seeded(nets.smallnet)
    module.bn1.running_mean += 0.3
    graph = onnx.load(exported(module, images := nets.noise(4, 3, 8, 8)))
    assert "BatchNormalization" not in {node.op_type for node in graph.graph.node}
    last = [node for node in graph.graph.node if node.op_type == "Relu"][-1]
    last.CopyFrom(helper.make_node("LeakyRelu", last.input, last.output, alpha=0.1))
    onnx.save(graph, "wrong.onnx")
    assert judge(module, candidate="wrong.onnx", inputs=images).culprit == "relu2"
