import copy
from functools import partial

import nets
import pytest
import torch
from nets import noise, seeded
from support import assert_same_state, check, failed
from torch import nn
from torch.nn import functional

import zoo


class Function(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def two_heads(self, x, y, scale=1.0):
    return {"first": self.a(x) * scale, "rest": (self.a(y).relu(), self.a(x).argmax(1))}


def float32_inside(self, x):
    return (self.a(x).float() @ torch.eye(3, dtype=torch.float32, device=x.device)).softmax(-1, dtype=torch.float32)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)


def tied():
    module = nn.Sequential(nn.Embedding(20, 8), nn.Tanh(), nn.Linear(8, 20))
    module[2].weight = module[0].weight
    return module


def with_linear(function):
    return lambda: Function(function, a=nn.Linear(6, 3))


IMAGE, ROWS, STEPS = noise(8, 4, 8, 8), noise(8, 6), noise(8, 5, 16)
TOKENS = torch.arange(40).view(8, 5) % 20
MODULES = {
    "relu": (partial(nn.ReLU, inplace=True), IMAGE),
    "max pool": (partial(nn.MaxPool2d, 3, 2, return_indices=True), IMAGE),
    "adaptive pool": (partial(nn.AdaptiveMaxPool2d, 3), IMAGE),
    "hardswish": (nn.Hardswish, 3 * IMAGE),
    "prelu": (nn.PReLU, IMAGE),
    "identity": (nn.Identity, ROWS),
    "softmax": (partial(nn.Softmax, -1), ROWS),
    "transposed convolution": (partial(nn.ConvTranspose2d, 4, 2, 3), IMAGE),
    "group norm": (partial(nn.GroupNorm, 2, 4), IMAGE),
    "instance norm": (partial(nn.InstanceNorm2d, 4, affine=True, track_running_stats=True), IMAGE),
    "bias before norm": (lambda: nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4, momentum=None)), IMAGE),
    "in place on a view": (
        lambda: nn.Sequential(nn.Linear(16, 8), nn.ReLU(True), nn.Linear(8, 8), nn.Flatten(), nn.ReLU(True)),
        STEPS,
    ),
    "lstm": (partial(nn.LSTM, 16, 8, 2, dropout=0.3, bidirectional=True), STEPS),
    "attention": (partial(nn.MultiheadAttention, 16, 2, 0.2), (STEPS, STEPS, STEPS)),
    "encoder": (encoder, {"src": STEPS, "mask": nn.Transformer.generate_square_subsequent_mask(5)}),
    "tied": (tied, TOKENS),
    "sparse embedding": (partial(nn.Embedding, 20, 4, sparse=True), TOKENS),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 3)), ROWS),
    "spectral norm": (lambda: nn.utils.spectral_norm(nn.Linear(6, 3)), ROWS),
    "scripted": (lambda: torch.jit.script(nets.mlp()), noise(8, 12)),
    "several inputs and outputs": (with_linear(two_heads), (ROWS, -ROWS, 2.0)),
    "float32 inside": (with_linear(float32_inside), ROWS),
    "functional dropout": (with_linear(lambda self, x: functional.dropout(self.a(x), 0.5, self.training)), ROWS),
    "noise": (with_linear(lambda self, x: self.a(x + torch.randn_like(x))), ROWS),
    "complex": (with_linear(lambda self, x: torch.fft.rfft(self.a(x))), ROWS),
    "scalar": (with_linear(lambda self, x: self.a(x).mean()), ROWS),
    "frozen": (lambda: nn.Linear(6, 3).requires_grad_(False), ROWS),
    "float64": (lambda: nn.Linear(6, 3).double(), ROWS.double().numpy()),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODULES)
def test_it_passes_against_itself_and_a_copy(name, device):
    make, inputs = MODULES[name]
    for candidate in (None, seeded(make)):
        report = zoo.validate_model(seeded(make), candidate=candidate, inputs=inputs, device=device)
        assert report.passed, report.summary
        assert check(report, "training.gradients").compared


def test_the_callers_modules_and_flags_are_left_as_they_were(device, monkeypatch, request):
    module = seeded(nets.resnet).train()
    module.blocks.eval()
    module.stem[0].weight.grad = gradient = torch.ones_like(module.stem[0].weight)
    port, before = copy.deepcopy(module), copy.deepcopy(module.state_dict())
    port.stem[0].weight.data *= 1.01
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    for owner, value in ((torch.backends.cuda.matmul, "tf32"), (torch.backends.mkldnn.conv, "bf16")):
        request.addfinalizer(partial(setattr, owner, "fp32_precision", owner.fp32_precision))
        owner.fp32_precision = value

    def surroundings():
        backends = torch.backends
        precisions = [
            owner.fp32_precision for owner in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.conv)
        ]
        flags = backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()
        layers = [
            (layer.training, len(layer._forward_hooks), len(layer._forward_pre_hooks)) for layer in module.modules()
        ]
        return precisions, flags, layers, module.head[2].p, torch.get_rng_state().tolist()

    found = surroundings()
    with torch.inference_mode():
        assert zoo.validate_model(module, input_shape=(3, 16, 16), device=device).passed
    assert zoo.validate_model(module, candidate=port, input_shape=(3, 16, 16), device=device).culprit == "stem.0"
    assert surroundings() == found and module.stem[0].weight.grad is gradient
    assert_same_state(module.state_dict(), before)


def test_a_port_with_wrapped_or_renamed_layers_is_paired():
    module = seeded(nets.mlp)
    wrapped, renamed = copy.deepcopy(module), nn.Sequential(*copy.deepcopy(module))
    wrapped.fc1 = nn.Sequential(wrapped.fc1)
    for port in (wrapped, renamed, nn.DataParallel(copy.deepcopy(module)).cpu()):
        port.device_ids = []
        assert zoo.validate_model(module, candidate=port, device="cpu").passed
    wrapped.fc1[0].weight.register_hook(lambda gradient: gradient * 1.001)
    assert zoo.validate_model(module, candidate=wrapped, device="cpu").culprit == "fc1"


def test_folded_batch_norm_passes_inference_and_says_that_layers_were_not_judged():
    module = seeded(nets.smallnet)
    module.bn1.running_var += 1
    port = copy.deepcopy(module)
    port.conv1, port.bn1 = nn.utils.fuse_conv_bn_eval(port.conv1, port.bn1), nn.Identity()
    report = zoo.validate_model(module, candidate=port, input_shape=(3, 16, 16), checks="inference", device="cpu")
    assert report.passed and check(report, "inference.layers").status == "not observed"


def test_a_port_that_raises_fails_at_the_layer_with_the_wrong_shape():
    module = seeded(nets.resnet)
    port = copy.deepcopy(module)
    port.blocks[1].conv.padding = (0, 0)
    report = zoo.validate_model(module, candidate=port, input_shape=(3, 16, 16), device="cpu")
    assert (report.passed, report.culprit) == (False, "blocks.1.conv")
    with pytest.raises(zoo.BadInput, match="channels"):
        zoo.validate_model(module, candidate=port, input_shape=(5, 16, 16), device="cpu")


def test_a_wrong_decision_is_not_hidden_by_its_replay():
    module = Function(lambda self, x: self.a(x).relu(), a=seeded(nn.Linear, 6, 300))
    port = Function(lambda self, x: (y := self.a(x)) * (y - 0.005 > 0), a=module.a)
    assert "training.decisions" in failed(zoo.validate_model(module, candidate=port, inputs=ROWS, device="cpu"))


@pytest.mark.parametrize("result", [None, (), torch.zeros(0, 3)])
def test_a_run_that_compared_nothing_fails(result):
    assert not zoo.validate_model(Function(lambda self, x: result), inputs=ROWS, device="cpu").passed


def test_a_layer_that_got_no_rows_compared_nothing():
    module = Function(lambda self, x: self.a(x[:0]), a=seeded(nn.Linear, 6, 3))
    assert not zoo.validate_model(module, inputs=ROWS, device="cpu").passed


def test_a_model_that_gives_nan_fails_against_itself():
    module = seeded(nets.mlp)
    module.fc2.bias.data[0] = torch.nan
    report = zoo.validate_model(module, device="cpu")
    assert (report.passed, report.culprit) == (False, "fc2")


def test_training_is_not_run_where_there_is_no_gradient():
    report = zoo.validate_model(Function(lambda self, x: x.argmax(1)), inputs=ROWS, device="cpu")
    assert report.passed and check(report, "training.step").status == "not applicable"


def test_the_users_loss_and_labels_are_used():
    module, seen = seeded(nets.mlp), []

    def loss(output, labels):
        seen.append(labels.dtype)
        return functional.l1_loss(output, labels)

    assert zoo.validate_model(module, inputs=noise(8, 12), labels=noise(8, 4), loss=loss, device="cpu").passed
    assert set(seen) == {torch.float32, torch.float64}
    with pytest.raises(zoo.BadInput, match="label 7"):
        zoo.validate_model(module, inputs=noise(8, 12), labels=torch.full((8,), 7), device="cpu")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_lower_precisions_have_limits_of_their_own(precision, device):
    module = seeded(nets.resnet)
    judge = partial(zoo.validate_model, module, input_shape=(3, 16, 16), precision=precision, device=device)
    report = judge()
    assert report.passed and check(report, "inference.outputs").error > 1e-5, report.summary
    port = copy.deepcopy(module)
    port.blocks[0].conv.weight.data *= 1.1
    assert judge(candidate=port).culprit == "blocks.0.conv"


@pytest.mark.parametrize(
    ("layer", "fault"), [(None, None), (1, lambda found: found * 1.001), (0, lambda found: found + 1)]
)
def test_a_bias_gradient_that_cancels_over_large_images_is_no_alarm_and_hides_no_fault(layer, fault):
    def make():
        return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten())

    module, port = nets.seeded(make), nets.seeded(make)
    if fault:
        port[layer].bias.register_hook(fault)
    inputs = nets.noise(8, 3, 224, 224)
    report = zoo.validate_model(module, candidate=port, inputs=inputs, checks="training", device="cpu")
    assert (report.passed, report.culprit) == ((False, str(layer)) if fault else (True, None)), report.summary


@pytest.mark.parametrize("relu", [lambda x: torch.maximum(x, x.new_zeros(())), lambda x: x.clamp(min=0)])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_port_may_take_another_slope_exactly_on_a_kink(relu, in_place):
    module, port = (nn.Sequential(nn.Linear(4, 4, bias=False), nn.ReLU(in_place)) for _ in range(2))
    module[0].weight.data, port[0].weight.data, port[1].forward = torch.eye(4), torch.eye(4), relu
    inputs = nets.noise(8, 4)
    inputs[2, 1] = 0
    report = zoo.validate_model(module, candidate=port, inputs=inputs, device="cpu")
    assert report.passed and check(report, "training.gradients").limit == 1e-4, report.summary
