"""What a card does otherwise than a CPU: long sums, fused kernels, its own generator, and being out of reach."""

import copy
import subprocess
import sys
from functools import partial
from pathlib import Path

import model_folders
import nets
import pytest
import stand_in
import torch
from support import check, exported, factory, failed
from torch import nn
from torch.nn import functional

import zoo
from zoo.validate.policy import records

X = nets.noise(8, 12)


def wide_head(classes=30_000):
    """As in a trained language model, the rows share a large part, and most classes are very unlikely."""
    module = nets.seeded(lambda: nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, classes)))
    module[2].weight.data = module[2].weight.data / 4 + 1
    module[2].bias.data[:3] += 17
    return module


@pytest.mark.stand_in
def test_a_long_sum_in_one_accumulator_is_honest_and_hides_no_fault():
    module = wide_head()
    judge = partial(zoo.validate_model, module, inputs=X, device="gpu", checks="training")
    assert (report := judge()).passed, report.summary
    assert check(report, "training.layers").error > 2e-5 and check(report, "training.gradients").error > 1e-4
    for place in ("0", "2"):
        port = copy.deepcopy(module)
        port.get_submodule(place).register_forward_hook(lambda _, inputs, output: output * 1.0001)
        assert judge(candidate=port).culprit == place
    port = copy.deepcopy(module)
    port[2].register_full_backward_hook(lambda _, of_inputs, __: (of_inputs[0] * 1.02,))
    assert not judge(candidate=port).passed


@pytest.mark.parametrize("as_convolution", [False, True])
def test_a_port_may_sum_a_long_product_in_order(as_convolution):
    terms, layer = 8192, nets.seeded(nn.Linear, 8192, 4)
    layer.weight.data[:] = 0.1 + nets.noise(4, 1) / 100
    inputs, port = 1 + nets.noise(2, 1).expand(2, terms) / 10, copy.deepcopy(layer)
    port.__class__ = nets.InOrder
    if as_convolution:
        layer.forward = lambda x: functional.conv1d(x[..., None], layer.weight[..., None], layer.bias)[..., 0]
    report = zoo.validate_model(layer, candidate=port, inputs=inputs, checks="inference", device="cpu")
    assert report.passed and check(report, "inference.outputs").error > 2e-5, report.summary
    port.register_forward_hook(lambda _, inputs, output: output * 1.0005)
    assert not zoo.validate_model(layer, candidate=port, inputs=inputs, checks="inference", device="cpu").passed


@pytest.mark.stand_in
@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fused_encoders_gelu_is_named_and_can_be_recorded(norm_first):
    def encoder(activation):
        layer = nn.TransformerEncoderLayer(16, 2, 64, activation=activation, batch_first=True, norm_first=norm_first)
        return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    judge = partial(zoo.validate_model, inputs=nets.noise(4, 6, 16), device="gpu", checks="inference")
    assert judge(nets.seeded(encoder, "relu")).passed
    report = judge(module := nets.seeded(encoder, "gelu"))
    assert not report.passed and "TransformerEncoderLayer" in report.summary and "cuDNN" not in report.summary
    (entry,) = records.read(Path(judge(module, record=True).written[0]))
    assert all("tanh" in row["cause"] for row in entry["accepted"])
    assert judge(module).passed and torch.backends.mha.get_fastpath_enabled()


DRAWS = {
    "randperm": lambda x: x[:, torch.randperm(12, device=x.device)],
    "randint": lambda x: x * torch.randint(1, 9, x.shape, device=x.device),
    "randint_like": lambda x: x * torch.randint_like(x, 1, 9),
    "bernoulli": lambda x: x * torch.bernoulli(torch.full_like(x, 0.6)),
    "bernoulli_": lambda x: x * x.new_empty(x.shape).bernoulli_(0.6),
    "multinomial": lambda x: x.gather(1, torch.multinomial(x.detach().softmax(1), 12, replacement=True)),
    "normal": lambda x: x + torch.normal(0.0, 1.0, x.shape, device=x.device),
    "uniform_": lambda x: x + torch.empty_like(x).uniform_(),
    "poisson": lambda x: x * torch.poisson(torch.full_like(x, 3.0)),
    "gumbel_softmax": lambda x: functional.gumbel_softmax(x),
    "Normal": lambda x: torch.distributions.Normal(x, 1.0).rsample(),
    "Categorical": lambda x: x * torch.distributions.Categorical(logits=x).sample()[:, None],
    "Gamma": lambda x: x * torch.distributions.Gamma(torch.full_like(x, 2.0), 1.0).sample(),
    "generator=None": lambda x: x + torch.randn(x.shape, generator=None, device=x.device),
}


@pytest.mark.stand_in
@pytest.mark.parametrize("name", DRAWS)
def test_both_sides_draw_the_same_numbers(name):
    drawn = []
    for device in ("cpu", "cuda"):
        torch.default_generator.manual_seed(0), torch.cuda.manual_seed(0)
        drawn.append(DRAWS[name](X.to(device)).cpu())
    assert not torch.equal(*drawn)

    class Drawing(nn.Sequential):
        def forward(self, x):
            return self[1](DRAWS[name](self[0](x)))

    module = nets.seeded(lambda: Drawing(nn.Linear(12, 12), nn.Linear(12, 4)))
    assert (report := zoo.validate_model(module, inputs=X, device="gpu")).passed, report.summary


@pytest.mark.parametrize(
    "word",
    [
        pytest.param("busy", marks=pytest.mark.stand_in(busy=True)),
        pytest.param("supports the card", marks=pytest.mark.stand_in(unsupported=True)),
        pytest.param("cuDNN", marks=pytest.mark.stand_in(cudnn_mismatch=True)),
        pytest.param("out of memory", marks=pytest.mark.stand_in(memory=4000)),
    ],
)
def test_auto_uses_the_cpu_where_the_card_is_of_no_use_and_the_verdict_says_so(word, cli):
    model = factory("resnet"), "--input-shape", "3,16,16"
    done = cli("validate", *model)
    verdict = done.out.strip().splitlines()[-1]
    assert done.status == 0 and verdict.startswith("passed") and "on the CPU" in verdict and word in verdict
    assert cli("validate", *model, "--device", "gpu").status == 3
    assert cli("validate", *model, "--precision", "tf32").status == 3


@pytest.mark.stand_in(busy=True)
def test_bench_says_why_auto_chose_the_cpu(cli):
    done = cli("bench", factory("mlp"), "--runs", 1, "--checks", "inference", "--json")
    assert done.status == 0 and done.json["results"][0]["device"] == "cpu" and "busy" in done.err + done.out


@pytest.mark.stand_in
def test_a_run_on_the_card_does_not_speak_of_the_cpu():
    assert "CPU" not in zoo.validate_model(nets.seeded(nets.mlp), inputs=X).summary


@pytest.mark.parametrize(
    "why",
    [
        pytest.param("no CUDA provider", marks=pytest.mark.stand_in),
        pytest.param("would run Gemm on the CPU", marks=pytest.mark.stand_in(onnx_provider=True, onnx_lacks="Gemm")),
    ],
)
def test_auto_runs_a_graph_on_the_cpu_and_says_why(why, card, monkeypatch):
    if not card.onnx_provider:
        monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    module = nets.seeded(nn.Linear, 12, 32)
    judge = partial(zoo.validate_model, module, candidate=exported(module, X), inputs=X)
    assert (report := judge()).passed and report.device == "cpu" and why in report.summary
    with pytest.raises(zoo.Unavailable, match=why):
        judge(device="gpu")


def test_auto_runs_a_graph_with_a_cache_on_the_cpu_too(cli):
    model_folders.save_repo("GPT2LMHeadModel", n_layer=1)
    zoo.convert_checkpoint("repo", "cached.onnx", kv_cache=True)
    with stand_in.installed(onnx_provider=True, onnx_lacks="Softmax"):
        report = zoo.validate_model("./repo", candidate="cached.onnx")
        assert report.passed and report.device == "cpu" and "Softmax" in report.summary
        assert cli("validate", "./repo", "--candidate", "cached.onnx", "--device", "gpu").status == 3


@pytest.mark.parametrize("executor", ["channels-last", "export", "recompute", "port", "graph"])
def test_what_is_accepted_for_cudnn_holds_wherever_its_kernels_run(executor):
    module = nets.seeded(lambda: nn.Sequential(nn.Conv2d(4, 8, 3)))

    def lose(_, inputs, output):
        return output * 1.0001 if output.is_cuda and torch.backends.cudnn.enabled else output

    inputs = nets.noise(2, 4, 8, 8)
    other = {"graph": {"candidate": exported(module, inputs)}, "port": {"candidate": module}}
    if executor == "export":  # It keeps no hook, so the stand-in's own algorithm has to lose enough.
        module, inputs = nets.seeded(nn.Conv2d, 4, 8, 3, bias=False), nets.noise(2, 4, 8, 5)
        module.weight.data[..., -1] = 0  # Any CPU drops the large column exactly. Winograd's transform mixes it in.
        inputs[..., -1] *= 500
    else:
        module[0].register_forward_hook(lose)
    judge = partial(zoo.validate_model, module, inputs=inputs, device="gpu", checks="inference")
    options = other.get(executor, {"executor": executor})
    with stand_in.installed(winograd=True, onnx_provider=True):
        assert "inference.outputs" in failed(report := judge(**options)) and "cuDNN" in report.summary
        assert judge(record=True).passed
        assert (report := judge(**options)).passed, report.summary


@pytest.mark.stand_in
@pytest.mark.parametrize("status", ["INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "INTERNAL_ERROR_HOST_ALLOCATION_FAILED"])
def test_cudnn_out_of_memory_is_the_machines_fault(status, card, cli):
    card.failures["convolution"] = RuntimeError(f"cuDNN error: CUDNN_STATUS_{status}")
    done = cli("validate", factory("resnet"), "--input-shape", "3,16,16", "--device", "gpu")
    assert done.status == 3 and "out of memory" in done.err


def timed(**options):
    from zoo.pipeline.timing import measure

    request = {"model": factory("mlp"), "runs": 3, "warmup": 1, "trace": False}
    return measure(request | {"options": {"device": "gpu", **options}})["rows"]


@pytest.mark.stand_in
def test_bench_reads_the_peak_before_it_profiles(monkeypatch):
    from zoo.validate.core.runtime import Runtime

    plain = Runtime.profile
    monkeypatch.setattr(Runtime, "profile", lambda *args: (torch.ones(2**20, device="cuda"), plain(*args))[1])
    assert all(0 < row["peak_gpu_memory_bytes"] < 2**20 for row in timed(optimizer="adam"))


@pytest.mark.stand_in(onnx_provider=True)
def test_bench_times_a_graph_without_its_copies(card):
    timed(candidate=exported(nets.seeded(nets.mlp), X), checks="inference")
    assert card.sessions[0].bound_runs >= 4 and card.sessions[0].copying_runs <= 1


def test_torchs_test_helpers_may_have_frozen_its_flags():
    script = (
        "import torch, zoo; torch.backends.disable_global_flags()\n"
        "for options in ({}, {'algorithms': 'fastest'}, {'executor': 'export'}):\n"
        "    assert zoo.validate_model(torch.nn.Linear(4, 4), inputs=torch.ones(2, 4), device='cpu', **options)\n"
        "zoo.convert_checkpoint(torch.nn.Linear(4, 4), 'a.onnx', inputs=torch.ones(2, 4))\n"
        "assert torch.backends.flags_frozen()"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
