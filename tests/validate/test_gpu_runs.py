"""Honest GPU runs pass, and what is the machine's fault is not the model's."""

import copy
from functools import partial
from pathlib import Path

import nets
import pytest
import torch
from support import check, factory, failed
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import zoo
from zoo.models import registry
from zoo.models.records import HubFile
from zoo.validate.backends.module.reference.twins import layers_of
from zoo.validate.policy import records

X = nets.noise(8, 12)
SMALLEST_IMAGE = {"inception_v3": 299, "overfeat": 231, "vit_base_patch16_224": 224}


def test_a_loss_with_class_weights(device):
    loss, labels = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3, 4])), torch.arange(8) % 4
    assert zoo.validate_model(nets.seeded(nets.mlp), inputs=X, labels=labels, loss=loss, device=device).passed
    assert (loss.weight.dtype, loss.weight.device.type) == (torch.float32, "cpu")


@pytest.mark.parametrize("size", [40, 5000])
def test_fp16_with_large_targets(size, device):
    labels = nets.noise(8, 4) + size
    report = zoo.validate_model(nets.seeded(nets.mlp), inputs=X, labels=labels, precision="fp16", device=device)
    assert report.passed and check(report, "training.gradients").compared, report.summary


class Packing(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(4, 6, batch_first=True)

    def forward(self, x, lengths):
        return self.rnn(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))[1][0]


def test_lengths_stay_on_the_cpu(device):
    inputs = nets.noise(8, 5, 4), torch.arange(8) % 5 + 1
    assert (report := zoo.validate_model(nets.seeded(Packing), inputs=inputs, device=device)).passed, report.summary


class AtHome(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.device, self.net = torch.device(device), nets.mlp().to(device)
        self.tables = [torch.arange(4.0, device=device), torch.ones(4, device=device)]

    def forward(self, x):
        return self.net(x.to(self.device)) * self.tables[0] + self.tables[1] + torch.ones(4, device=self.device)


@pytest.mark.gpu
@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_a_model_that_knows_its_device(home):
    module = nets.seeded(AtHome, home)
    assert (report := zoo.validate_model(module, inputs=X, device="gpu")).passed, report.summary
    assert module.device.type == module.tables[0].device.type == home


def test_reproducible_is_strict_unless_the_model_needs_a_kernel_that_is_not(device):
    seen, module = set(), nets.seeded(nets.mlp)

    def note(_, inputs):
        if inputs[0].dtype == torch.float32:
            only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
            seen.add(
                (torch.are_deterministic_algorithms_enabled(), only_warns, torch.backends.cuda.cudnn_sdp_enabled())
            )

    port = copy.deepcopy(module)
    port.register_forward_pre_hook(note)
    assert zoo.validate_model(module, candidate=port, inputs=X, device=device).passed and seen == {(True, False, False)}


@pytest.mark.parametrize("command", [["validate"], ["bench", "--runs", 1]])
@pytest.mark.parametrize(
    "word",
    [
        pytest.param("busy", marks=pytest.mark.stand_in(busy=True)),
        pytest.param("cuDNN", marks=pytest.mark.stand_in(cudnn_mismatch=True)),
        pytest.param("out of memory", marks=pytest.mark.stand_in(memory=4000)),
    ],
)
def test_the_machines_failures_exit_3(word, command, cli):
    done = cli(*command, factory("resnet"), "--input-shape", "3,16,16", "--device", "gpu")
    assert done.status == 3 and word in done.err + done.out


@pytest.mark.stand_in
def test_running_out_of_memory_anywhere_blames_no_layer(card):
    module = nets.seeded(nets.mlp)
    judge = partial(zoo.validate_model, module, candidate=copy.deepcopy(module), inputs=X, device="gpu")
    assert judge().passed
    for count in range(0, card.allocations, 5):
        card.allocations_left = count
        with pytest.raises(zoo.Unavailable, match="out of memory"):
            judge()


def lossy_convolution(size):
    """As if cuDNN chose an algorithm that loses this much."""
    module = nets.seeded(nets.resnet)

    def lose(_, inputs, output):
        return output + size * output.detach().flip(-1) if output.is_cuda and torch.backends.cudnn.enabled else output

    module.blocks[0].conv.register_forward_hook(lose)
    return module


@pytest.mark.gpu
def test_the_librarys_algorithm_is_named_and_a_record_accepts_exactly_that():
    judge = partial(zoo.validate_model, input_shape=(3, 16, 16), device="gpu", tolerances="own")
    report = judge(lossy_convolution(2e-4))
    assert (report.passed, report.culprit) == (False, "blocks.0.conv") and "cuDNN" in report.summary
    (path,) = judge(lossy_convolution(2e-4), record=True).written
    (entry,) = records.read(Path(path))
    assert {row["layer"] for row in entry["accepted"]} == {"", "blocks.0.conv"}
    assert "version = 2" in Path(path).read_text() and all("cuDNN" in row["cause"] for row in entry["accepted"])
    report = judge(lossy_convolution(2e-4), seed=7)
    assert report.passed and check(report, "inference.layers").limit_source == "accepted", report.summary
    assert not judge(lossy_convolution(2e-3)).passed

    always = nets.seeded(nets.resnet)
    always.blocks[0].conv.register_forward_hook(lambda _, inputs, out: out * 1.0001 if out.is_cuda else out)
    assert "inference.layers" in failed(report := judge(always)) and "cuDNN" not in report.summary
    assert not judge(always, record=True).written


@pytest.mark.stand_in(winograd=True)
def test_winograd_is_told_from_a_fault():
    module, inputs = nets.seeded(nn.Conv2d, 4096, 8, 3, bias=False), nets.noise(2, 4096, 8, 8)
    judge = partial(zoo.validate_model, module, inputs=inputs, device="gpu", checks="inference")
    assert "inference.layers" in failed(report := judge()) and "cuDNN" in report.summary
    assert judge(record=True).passed and judge().passed


def deep_and_narrow():
    blocks = (layer for _ in range(60) for layer in (nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()))
    return nn.Sequential(*blocks, nn.Flatten())


@pytest.mark.gpu
@pytest.mark.parametrize(
    "precision", [*(pytest.param(name, marks=pytest.mark.slow) for name in ("tf32", "fp16")), "bf16"]
)
def test_where_the_arithmetic_alone_is_past_the_ceiling_the_layers_decide(precision):
    module = nets.seeded(deep_and_narrow)
    judge = partial(zoo.validate_model, module, input_shape=(4, 6, 6), device="gpu", precision=precision)
    report = judge()
    assert report.passed and "sensitive step" in check(report, "training.gradients").allowances, report.summary
    port = copy.deepcopy(module)
    port[30].register_forward_hook(lambda _, inputs, output: output * (1.2 if precision == "bf16" else 1.02))
    assert judge(candidate=port).culprit == "30"


class Faint(nn.Module):
    """As the queries of DETR's first decoder layer, whose values are all alike."""

    def __init__(self, share):
        super().__init__()
        self.share, self.norm, self.main, self.faint = share, nn.LayerNorm(16), nn.Linear(16, 4), nn.Linear(16, 4)

    def forward(self, x):
        x = self.norm(x)
        return self.main(x).float() + self.share * self.faint(x).float()


@pytest.mark.gpu
@pytest.mark.parametrize("share", [1e-9, 1e-10, 1e-11])
def test_a_layers_gradient_may_be_subnormal_under_autocast(share):
    module = nets.seeded(partial(Faint, share))
    judge = partial(zoo.validate_model, module, input_shape=(16,), device="gpu", precision="fp16", checks="training")
    assert (report := judge()).passed, report.summary
    port = copy.deepcopy(module)
    port.main.register_forward_pre_hook(lambda _, inputs: inputs[0] * 1.05 - inputs[0].detach() * 0.05)
    assert not judge(candidate=port).passed


@pytest.mark.gpu
def test_outputs_that_underflow_fail_and_the_precision_is_named():
    module = nets.seeded(lambda: nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 4, bias=False)))
    judge = partial(zoo.validate_model, module, input_shape=(8,), device="gpu", precision="fp16", checks="inference")
    port = copy.deepcopy(module)
    port[1].register_forward_hook(lambda _, inputs, output: output * 1.2)
    assert not (faulty := judge(candidate=port)).passed and "on the CPU" not in faulty.summary
    for weight in module.parameters():
        weight.data *= 1e-5
    assert not (lost := judge()).passed and "In fp16, the model's own code is about as far off" in lost.summary


@pytest.mark.gpu
@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16"])
@pytest.mark.parametrize("name", registry.REGISTRY)
def test_every_model_passes_in_lower_precision_and_shows_a_fault(name, precision):
    record = registry.REGISTRY[name]
    options = {"random_weights": not isinstance(record.weights, HubFile)}  # Only the hub is within every CI's reach.
    port = zoo.load_model(name, **options)
    is_image = len(record.input_shape or ()) == 3 and record.input_shape[0] == 3
    if is_image and name not in SMALLEST_IMAGE:
        options["input_shape"] = (3, 64, 64)
    judge = partial(zoo.validate_model, name, device="gpu", precision=precision, **options)
    judge = partial(judge, batch_size=2) if name in SMALLEST_IMAGE else judge
    if precision == "fp16" and name == "mobilenet_v2":  # With random weights its logits are 2e-9, which is 0 in fp16.
        assert "is off by 1.0e+00" in (summary := judge().summary) and "as far off on the CPU" in summary
        return
    assert (report := judge()).passed, report.summary
    if precision != "bf16":
        weighted = [at for at in layers_of(port) if any(w.ndim > 1 for w in port.get_submodule(at).parameters())]
        place = weighted[len(weighted) // 3]
        port.get_submodule(place).register_forward_hook(lambda _, inputs, output: output * 1.02)
        assert judge(candidate=port, checks="inference").culprit == place


@pytest.mark.gpu
@pytest.mark.hub
def test_a_hub_model_fetches_no_kernels_on_a_gpu():
    module = zoo.load_model("distilgpt2")
    assert not getattr(module, "use_kernels", False)
    assert module.cuda().train()(torch.arange(4, device="cuda")[None]).logits.isfinite().all()
