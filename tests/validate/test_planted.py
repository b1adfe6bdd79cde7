"""A quick part of benchmarks/verdicts.py: every fault in the transformer and in a small residual network."""

import nets
import pytest
from planted.faults import FAULTS, faults_for
from planted.honest import HONEST
from planted.subjects import Subject, subject

import zoo

SITES = {"weighted": "blocks.0.conv", "conv": "blocks.0.conv", "norm": "blocks.1.bn", "batch norm": "blocks.1.bn"}
SITES |= {"activation": "stem.1", "relu": "stem.1", "block": "blocks.0"}
SUBJECTS = [subject("transformer"), Subject("residual", nets.seeded(nets.resnet, 10), SITES, 16)]


def judge(model, port, device, seed=0, **keywords):
    inputs, labels = model.batch(seed)
    return zoo.validate_model(model.module, candidate=port, inputs=inputs, labels=labels, device=device, **keywords)


@pytest.mark.parametrize(
    ("model", "fault"),
    [pytest.param(model, fault, id=f"{model.name} {fault}") for model in SUBJECTS for fault in faults_for(model)],
)
def test_a_fault_is_caught_in_its_layer(model, fault, device):
    port, keywords = fault.port(model)
    report = judge(model, port, device, **keywords)
    assert (report.passed, report.culprit) == (False, model.sites[fault.site])
    assert report.repeatable is (fault.name != "dropout left on")


@pytest.mark.parametrize("name", HONEST)
@pytest.mark.parametrize("model", SUBJECTS, ids=lambda model: model.name)
def test_an_honest_port_passes(model, name, device):
    for seed in range(3):
        report = judge(model, HONEST[name](model), device, seed)
        assert report.passed, report.summary


@pytest.mark.hub
@pytest.mark.parametrize("name", ["forward: epsilon 1e-3", "weight gradient: 0.1% off"])
def test_the_faintest_faults_in_the_real_resnet18(name, device):
    model, fault = subject("resnet18", 64), next(fault for fault in FAULTS if str(fault) == name)
    assert judge(model, fault.port(model)[0], device).culprit == model.sites[fault.site]


@pytest.mark.parametrize("freeze_norm", [False, True])
@pytest.mark.parametrize("name", ["mobilenet_v2", "densenet121"])
def test_the_models_that_other_suites_skip(name, freeze_norm, device):
    shape = (3, 64, 64)
    report = zoo.validate_model(
        name, random_weights=True, input_shape=shape, checks="training", freeze_norm=freeze_norm, device=device
    )
    assert report.passed, report.summary
