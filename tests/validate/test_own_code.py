"""Models as researchers write and call them: other arguments, targets, losses, and modules from other tools."""

import copy
import json
from functools import partial

import model_folders
import nets
import pytest
import torch
from support import check, failed
from torch import nn
from torch.nn import functional

import zoo
from zoo.validate.backends.module import capture

X = nets.noise(8, 12)
judge = partial(zoo.validate_model, device="cpu")


class Called(nn.Linear):
    def __init__(self):
        super().__init__(12, 4)
        self.calls = set()

    def forward(self, x, times, mode, skip, parts, *, options):
        self.calls.add(repr((times, mode, skip, len(parts), options["sizes"])))
        return super().forward(x + parts[1]) * times


def test_a_file_of_inputs_means_what_the_values_do():
    inputs = {"x": X, "times": 2.5, "mode": "sum", "skip": None, "parts": [X, X + 1], "options": {"sizes": (1, [2])}}
    torch.save(inputs, "inputs.pt")
    reports = [judge(module := nets.seeded(Called), inputs=inputs), judge(module, inputs="inputs.pt", strict=True)]
    assert module.calls == {"(2.5, 'sum', None, 2, (1, [2]))"} and reports[0].checks == reports[1].checks
    assert reports[1].passed


def test_a_saved_tuple_is_the_arguments_and_an_object_is_never_built():
    torch.save((X, X + 1), "pair.pt")
    assert judge(nets.seeded(nn.Bilinear, 12, 12, 4), inputs="pair.pt").passed
    torch.save({"x": X, "times": range(3)}, "object.pt")
    with pytest.raises(zoo.BadInput, match="times is an object"):
        judge(Called(), inputs="object.pt")


@pytest.mark.parametrize("from_a_file", [False, True])
def test_labels_go_to_a_model_that_takes_them_and_otherwise_to_the_loss(from_a_file):
    def given(**inputs):
        torch.save(inputs, "inputs.pt")
        return "inputs.pt" if from_a_file else inputs

    model, ids = model_folders.tiny("LlamaForCausalLM"), torch.arange(24).view(2, 12)
    port = copy.deepcopy(model)
    port.loss_function = lambda logits, labels, **_: functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
    assert judge(model, inputs=given(input_ids=ids, labels=ids), loss="model").passed
    report = judge(model, candidate=port, inputs=given(input_ids=ids, labels=ids))
    assert check(report, "inference.outputs").failures == ["loss"]
    with pytest.raises(zoo.BadInput, match="there is a label 4"):
        judge(nets.seeded(nets.mlp), inputs=given(input=X, labels=torch.arange(8)))


@pytest.mark.parametrize("loss", ["MSE", "cross-entropy", "own.py:loss", "torch.nn:SmoothL1Loss"])
def test_the_loss_of_the_command_line_is_the_one_that_is_trained_on(cli, loss):
    with open("own.py", "w") as file:
        file.write("import nets\ndef loss(output, labels):\n    return (output * labels).sum()\n")
        file.write("def make():\n    return nets.seeded(nets.mlp)\n")
    torch.save({"input": X, "labels": (labels := nets.noise(8, 4).softmax(1))}, "inputs.pt")
    done = cli("validate", "own.py:make", "--inputs", "inputs.pt", "--loss", loss, "--steps", 2, "--json")
    expected = {"MSE": functional.mse_loss, "cross-entropy": functional.cross_entropy, "own.py:loss": torch.mul}
    wanted = expected.get(loss, functional.smooth_l1_loss)(nets.seeded(nets.mlp)(X), labels).sum().item()
    assert done.status == 0 and done.json["steps"][0]["loss"] == pytest.approx(wanted, 1e-5), done


class WantsTargets(nn.Linear):
    def forward(self, x, targets=None):
        if not self.training:
            return super().forward(x)
        return {"fit": (super().forward(x) - targets[0]["values"]).square().mean()}


def test_without_its_targets_the_step_is_not_observed_and_inference_is_judged():
    module = nets.seeded(WantsTargets, 12, 4)
    report = judge(module, inputs=X)
    assert report.passed and check(report, "training.step").status == "not observed"
    assert not judge(module, inputs=X, strict=True).passed
    assert judge(module, inputs=(X, [{"values": X[:, :4]}]), strict=True).passed
    port = copy.deepcopy(module)
    port.register_forward_hook(lambda _, inputs, result: result * 1.01)
    assert not judge(module, candidate=port, inputs=X).passed
    # The model trains, so a port that wants more has failed.
    assert failed(judge(nets.seeded(nn.Linear, 12, 4), candidate=module, inputs=X)) == ["training.outputs"]


@pytest.mark.gpu
def test_a_step_that_fails_only_on_the_gpu_is_no_gap():
    module = nets.seeded(nets.mlp)
    module.register_forward_hook(lambda own, _, result: result[99] if own.training and result.is_cuda else result)
    with pytest.raises(zoo.BadInput, match="on the GPU"):
        judge(module, inputs=X, device="gpu")


def test_a_detector_gets_targets_and_its_choice_of_boxes_is_followed():
    from torchvision.models import detection

    backbone = nn.Sequential(nn.Conv2d(3, 8, 8, 8))
    backbone.out_channels, anchors = 8, detection.anchor_utils.AnchorGenerator(((16, 32),), ((1.0,),))
    module = nets.seeded(partial(detection.RetinaNet, backbone, 3, 48, 48, anchor_generator=anchors, score_thresh=0))
    module.head.classification_head.cls_logits.weight.data *= 1e-6  # Its scores are then equal but for rounding.
    images = ([nets.noise(3, 48, 48).sigmoid()],)
    assert (report := judge(module, inputs=images, strict=True)).passed, report.summary
    port = copy.deepcopy(module)
    port.score_thresh = 0.9
    assert check(judge(port, inputs=images, checks="inference"), "inference.outputs").status == "not observed"
    assert not judge(module, candidate=port, inputs=images, checks="inference").passed
    port = copy.deepcopy(module)
    port.nms_thresh = 0.45
    assert not judge(module, candidate=port, inputs=images, checks="inference").passed


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_returned_argmax_is_followed_only_at_a_tie(precision):
    class Labelling(nn.Module):
        def __init__(self, shift):
            super().__init__()
            self.net, self.shift = nets.seeded(nets.mlp), shift

        def forward(self, x):
            scores = self.net(x)
            return (scores + self.shift * torch.tensor([1, 0, 0, 0])).argmax(-1)

    judged = partial(judge, Labelling(0), inputs=nets.noise(512, 12), precision=precision, checks="inference")
    assert judged(candidate=Labelling(0)).passed and not judged(candidate=Labelling(0.1)).passed


def test_a_parameter_that_the_forward_pass_sets():
    class Centring(nn.Linear):
        def __init__(self, share):
            super().__init__(12, 12)
            self.share, self.shift = share, nn.Parameter(torch.zeros(12))

        def forward(self, x):
            result = super().forward(x + self.shift * 1)
            self.shift.data.sub_(x.mean(0) * self.share * self.training)
            return result

    def judged(ours, theirs):
        return failed(judge(nets.seeded(Centring, ours), candidate=nets.seeded(Centring, theirs), inputs=X))

    assert not judged(1, 1) and all("training.buffers" in judged(*pair) for pair in ((1, 0.99), (1, 0), (0, 1)))


def test_a_sparse_input():
    class Graph(nn.Linear):
        def forward(self, x, edges):
            return torch.sparse.mm(edges, super().forward(x))

    module, edges = nets.seeded(Graph, 12, 4), torch.eye(8).roll(1, 0).to_sparse()
    assert judge(module, candidate=copy.deepcopy(module), inputs=(X, edges)).passed


class Dividing(nn.Linear):
    def forward(self, x, target, step):
        return functional.soft_margin_loss(super().forward(x + step // 0.3), target)


def test_inputs_that_cannot_have_a_gradient():
    report = judge(nets.seeded(Dividing, 12, 4), inputs=(X, X[:, :4].sign(), X + 1))
    assert report.passed and check(report, "training.gradients").compared == 3


def test_a_target_whose_gradient_is_not_finite_in_the_reference_either():
    class Rooting(nn.Sequential):
        def forward(self, x, target):
            return super().forward(x) - target.sqrt()

    assert judge(Rooting(nets.seeded(nets.mlp)), inputs=(X, X[:, :4].relu())).passed


def test_a_layer_under_no_grad_is_no_false_alarm_unless_only_the_port_has_it_so():
    class Choosing(nn.Module):
        def __init__(self, tracked):
            super().__init__()
            self.net, self.gate, self.tracked = nets.seeded(nets.mlp), nets.seeded(nn.Linear, 12, 4), tracked

        def forward(self, x):
            with torch.set_grad_enabled(self.tracked and torch.is_grad_enabled()):
                gates = self.gate(x)
            return self.net(x) * gates

    assert judge(Choosing(False), inputs=X).passed
    assert "training.gradients" in failed(judge(Choosing(True), candidate=Choosing(False), inputs=X))


@pytest.mark.parametrize("has_a_port", [False, True])
def test_a_failure_of_zoos_own_is_not_the_models(has_a_port, monkeypatch):
    module = nets.seeded(nets.mlp)
    monkeypatch.setattr(capture.Capture, "_copy", lambda *_, **__: {}["lost"])
    with pytest.raises(zoo.ZooError, match="fault in zoo") as raised:
        judge(module, candidate=copy.deepcopy(module) if has_a_port else None, inputs=X)
    assert raised.value.exit_status == 70


def test_a_model_that_has_no_float64_form_exits_70_and_one_that_does_not_run_exits_2(cli):
    with open("net.py", "w") as file:
        file.write("import torch\nclass Bits(torch.nn.Linear):\n    def forward(self, x):\n")
        file.write("        return super().forward(x) + x.detach().view(torch.int32).view(x.shape)[:, :1] % 2\n")
        file.write("def make():\n    return Bits(4, 4)\n")
    assert cli("validate", "net.py:make", "--device", "cpu").status == 70
    assert cli("validate", "net.py:make", "--device", "cpu", "--input-shape", 5).status == 2


@pytest.mark.parametrize(
    "config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig", "Float8WeightOnlyConfig"]
)
def test_a_torchao_module_is_a_candidate(config):
    quantization = pytest.importorskip("torchao.quantization")

    def quantized(change):
        change(port := nets.seeded(nets.mlp))
        quantization.quantize_(port, getattr(quantization, config)())
        return judge(nets.seeded(nets.mlp), candidate=port, inputs=X, min_agreement=0.7)

    assert (report := quantized(lambda port: None)).passed, report.summary
    assert failed(quantized(lambda port: port.fc1.weight.data[3].mul_(1.3)))[0] == "weights.tensors"
    assert not quantized(lambda port: port.relu.register_forward_hook(lambda _, __, result: result * 1.001)).passed


class Scaling(nn.Module):
    def __init__(self, by):
        super().__init__()
        self.by = by

    def forward(self, x):
        return x * self.by


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("has_a_norm", [False, True])
def test_an_exported_module_is_a_candidate(is_dynamic, has_a_norm):
    def net(by):
        return nn.Sequential(nets.seeded(nets.mlp), nn.BatchNorm1d(4) if has_a_norm else nn.Tanh(), Scaling(by)).eval()

    def exported(by):
        return torch.export.export(
            net(by), (X,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC} if is_dynamic else None]
        )

    report = judge(net(2), candidate=exported(2).module(), inputs=X, strict=True)
    assert report.passed and ("batch sizes" in report.probes) == is_dynamic, report.summary
    assert any(row.key == "training.gradients" for row in report.checks) != has_a_norm
    report = judge(net(2), candidate=exported(2.01), inputs=X)
    assert (report.passed, report.culprit, report.source_line) == (False, "2", "return x * self.by")


def test_the_attention_is_chosen_and_reported_and_never_fetched(cli):
    model_folders.save_repo("LlamaForCausalLM")
    run = partial(cli, "validate", "./repo", "--checks", "inference", "--probe", "none", "--device", "cpu")
    assert "attention: sdpa" in run().out
    assert json.loads(run("--model-arg", "attn_implementation=eager", "--json").out)["attention"] == "eager"
    for setting in ("attn_implementation=org/kernels", "_attn_implementation=org/kernels"):
        assert run("--model-arg", setting).status == 2


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(5, 2)

    def forward(self, sample):
        return {"sample": self.mix(sample.T).squeeze(1)}


@pytest.mark.parametrize("make", [TimeFirst, nn.Softplus])
def test_a_model_with_no_batch_or_no_weights_exports(make):
    module, inputs = nets.seeded(make), nets.noise(5, 3)
    notes = zoo.convert_checkpoint(module, "model.onnx", inputs=inputs).notes
    assert any("sample:0 is 5" in note for note in notes) == (make is TimeFirst), notes
    assert judge(module, candidate="model.onnx", inputs=inputs).passed
