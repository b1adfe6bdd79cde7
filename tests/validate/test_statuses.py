"""No fault that is seen is let go, a perfect candidate passes --strict, and --allow accepts by name."""

import copy
import json
from functools import partial
from pathlib import Path

import nets
import onnx
import pytest
import repos
import torch
from onnx import helper, numpy_helper
from safetensors.torch import save_file
from support import check, exported, factory, failed
from torch import nn

import zoo

X, IDS = nets.noise(8, 12), torch.arange(64).view(8, 8)
judge = partial(zoo.validate_model, inputs=X, device="cpu")


def mlp(high=1):
    module = nets.seeded(nets.mlp)
    if high != 1:
        module.register_forward_hook(lambda _, inputs, output: output * high)
    return module


def converted(name, **options):
    zoo.convert_checkpoint(mlp(), name, inputs=nets.noise(64, 12), **options)
    return name


def saved_run():
    judge(mlp(), candidate=exported(mlp(), X), save_run="a.run")
    return {"run": "a.run", "inputs": None, "checks": "inference"}


PERFECT = {
    "itself": dict,
    "port": lambda: {"candidate": mlp()},
    "half module": lambda: {"candidate": mlp().half()},
    "int8 module": lambda: {"candidate": torch.ao.quantization.quantize_dynamic(mlp())},
    "weights": lambda: {"candidate": converted("a.pt")},
    "int8 weights": lambda: {"candidate": converted("a.npz", quantize="int8-weights")},
    "training checkpoint": lambda: (
        torch.save({"model": mlp().state_dict(), "epoch": 3}, "a.pt") or {"candidate": "a.pt"}
    ),
    "graph": lambda: {"candidate": exported(mlp(), X)},
    "fp16 graph": lambda: {"candidate": converted("a.onnx", dtype="fp16")},
    "int8 graph": lambda: {"candidate": converted("a.onnx", quantize="int8-static")},
    "export": lambda: {"executor": "export"},
    "saved run": saved_run,
}


@pytest.mark.parametrize("kind", PERFECT)
def test_strict_passes_a_perfect_candidate(kind):
    report = judge(mlp(), strict=True, **PERFECT[kind]())
    assert report.passed and {gap.kind for gap in report.unchecked} <= {"not applicable"}, report.summary


def test_the_last_line_says_what_passed_and_what_was_not_seen():
    module = mlp()
    module.fc1.spare = nn.Linear(2, 2)
    assert judge(mlp()).summary == "passed: inference and the training step match the model."
    assert (
        judge(module, checks="inference").summary
        == "passed: inference matches the model. Not seen in this run: layers."
    )
    assert judge(mlp(), candidate=exported(mlp(), X)).summary == (
        "passed: the weights and inference match the model. "
        "Nothing to see in this kind of candidate: inference layers and training step."
    )
    assert not judge(module, strict=True).passed and judge(module, strict=True, allow="layers").passed


def test_allow_accepts_one_check_by_name_and_every_report_shows_it(cli):
    state = nets.seeded(nets.mlp).state_dict()
    state["fc1.weight"][0, 0] += 2e-6
    save_file(state, "near.safetensors")
    command = "validate", factory("mlp"), "--candidate", "near.safetensors", "--device", "cpu", "--out", "out"
    assert cli(*command).status == cli(*command, "--allow", "outputs").status == 1
    done = cli(*command, "--allow", "Weights.Tensors")
    assert done.status == 0 and "Allowed to differ: tensors" in done.out.splitlines()[-1]
    (result,) = json.loads(Path("out/results.json").read_text())["results"]
    assert result["checks"][0]["allowed"] and result["culprit"] is None and "--allow" in result["command"]
    assert "allowed" in Path("out/report.html").read_text()
    refused = cli(*command, "--allow", "tensor")
    assert refused.status == 2 and "Did you mean tensors?" in refused.err


def test_what_was_allowed_in_a_saved_run_must_be_allowed_again():
    port = mlp()
    port.fc1.weight.data[0, 0] += 2e-6
    assert judge(mlp(), candidate=port, allow="tensors", save_run="a.run").passed
    assert failed(zoo.validate_model(mlp(), run="a.run")) == ["weights.tensors"]
    assert zoo.validate_model(mlp(), run="a.run", allow="tensors").passed


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.int8])
@pytest.mark.parametrize("kind", ["buffer", "parameter"])
def test_an_unused_narrow_tensor_loosens_nothing(kind, dtype):
    for high in (1, 1.0005):
        port, table = mlp(high), (nets.noise(16, 16) * 3).to(dtype)
        port.table = nn.Parameter(table, requires_grad=False) if kind == "parameter" else nn.Buffer(table)
        report = judge(mlp(), candidate=port)
        assert report.passed == (high == 1), report.summary
        assert any(row.name.endswith("layer gradients") and row.compared for row in report.checks)


@pytest.mark.parametrize("high", [1, 1.004])
def test_a_half_constant_in_a_graph_explains_only_its_own_rounding(high):
    class Shifted(nn.Sequential):
        def forward(self, x):
            return super().forward(x) + 0.0123

    graph = onnx.load(exported(mlp(high), X))
    output, graph.graph.node[-1].output[0] = graph.graph.output[0].name, "unshifted"
    graph.graph.initializer.append(numpy_helper.from_array(torch.tensor(0.0123).half().numpy(), "shift"))
    cast = helper.make_node("Cast", ["shift"], ["wide"], to=onnx.TensorProto.FLOAT)
    graph.graph.node.extend([cast, helper.make_node("Add", ["unshifted", "wide"], [output])])
    onnx.save(graph, "shifted.onnx")
    assert judge(Shifted(*mlp()), candidate="shifted.onnx").passed == (high == 1)


DAMAGE = {
    None: lambda rows: rows,
    "noise": lambda rows: nets.noise(*rows.shape),
    "another factor": lambda rows: rows * 1.5,
    "swapped": lambda rows: rows.flip(0),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("moved", ["one factor", "by column", "reordered"])
def test_a_moved_factor_explains_only_the_rows_that_it_fits(moved, damage):
    port = nets.seeded(nets.Lookup)
    turn = {
        "one factor": 2 * torch.eye(16),
        "by column": nets.noise(16).exp().diag(),
        "reordered": torch.eye(16).flip(0),
    }
    port.table.weight.data, port.head.weight.data = (
        port.table.weight.data @ turn[moved],
        port.head.weight.data @ turn[moved].inverse().T,
    )
    port.table.weight.data[280:] = DAMAGE[damage](port.table.weight.data[280:])
    report = judge(nets.seeded(nets.Lookup), candidate=port, inputs=IDS, checks="inference")
    assert (report.passed, report.culprit) == ((False, "table") if damage else (True, None)), report.summary


def test_reordered_units_pass_though_some_are_silent():
    module, order = mlp(), torch.randperm(32, generator=torch.Generator().manual_seed(0))
    module.fc1.bias.data[:3] = -9
    port = copy.deepcopy(module)
    port.fc1.weight.data, port.fc1.bias.data = module.fc1.weight.data[order], module.fc1.bias.data[order]
    port.fc2.weight.data = module.fc2.weight.data[:, order]
    assert (report := judge(module, candidate=port, checks="inference")).passed, report.summary


class Experts(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.experts, self.how = nn.ModuleList(nn.Linear(12, 4) for _ in range(2)), how

    def forward(self, x):
        rare, common = x[:, :1] > 9, self.experts[0](x)
        if self.how == "lacking" or (self.how == "skipping" and not rare.any()):
            return common
        other = x @ self.experts[1].weight.T if self.how == "without its bias" else self.experts[1](x)
        return torch.where(rare, other, common)


@pytest.mark.parametrize("graph", ["whole", "lacking", "without its bias"])
@pytest.mark.parametrize("model", ["whole", "skipping"])
def test_a_graph_that_lacks_what_the_model_uses_fails(model, graph):
    report = judge(nets.seeded(Experts, model), candidate=exported(nets.seeded(Experts, graph), X))
    assert (report.passed, report.culprit) == ((True, None) if graph == "whole" else (False, "experts.1"))


def test_a_graph_may_lack_what_none_of_its_outputs_needs():
    module, inputs = repos.module("bert"), torch.randint(5, 300, (2, 6), generator=torch.Generator().manual_seed(0))

    class Headless(nn.Sequential):
        def forward(self, x):
            return self[0](x).last_hidden_state

    path = exported(Headless(module).eval(), inputs)
    report = zoo.validate_model(module, candidate=path, inputs=inputs, device="cpu", strict=True)
    assert report.passed and any("pooler" in gap.what and "weights" in gap.what for gap in report.unchecked)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_module_that_can_not_run_in_its_own_type_fails(dtype):
    class Mixed(nn.Sequential):
        def forward(self, x):
            return super().forward(x) @ torch.eye(4)

    assert judge(mlp().to(dtype)).passed
    assert "inference.outputs" in failed(judge(Mixed(*mlp()).to(dtype)))
    assert "inference.outputs" in failed(judge(Mixed(*mlp()), candidate=Mixed(*mlp()).to(dtype)))


def test_a_graph_that_breaks_on_a_batch_that_it_says_it_takes_fails():
    class Baked(nn.Sequential):
        def forward(self, x):
            return super().forward(x).reshape(3, 4)

    assert failed(judge(mlp(), candidate=exported(Baked(*mlp()), X[:3]))) == ["inference.outputs"]


@pytest.mark.parametrize("keeps", [1, 0.7, 0, None])
def test_a_router_excuses_no_fault_in_the_cache(keeps):
    model = repos.module("mixtral")

    class Forgetful(type(model)):
        def forward(self, input_ids=None, attention_mask=None, position_ids=None, past_key_values=None, **options):
            for layer in past_key_values.layers if past_key_values and self.dtype == torch.bfloat16 else ():
                layer.values.mul_(keeps)
            result = super().forward(input_ids, attention_mask, position_ids, past_key_values, **options)
            return {"logits": result.logits} if keeps is None else result

    port = copy.deepcopy(model).bfloat16()
    port.__class__ = Forgetful
    report = zoo.validate_model(model, candidate=port, checks="inference", device="cpu")
    assert check(report, "inference.cached decoding").status == ("passed" if keeps == 1 else "failed")
    assert report.passed == (keeps == 1), report.summary


def test_one_outputs_baseline_error_does_not_widen_anothers_limit():
    def two(high):
        module = mlp()
        module.register_forward_hook(lambda _, inputs, y: (y * high, (y + 300) - 300))
        return module

    assert judge(two(1), candidate=two(1), checks="inference").passed
    assert check(judge(two(1), candidate=two(1.00005), checks="inference"), "inference.outputs").failures == [
        "output.0"
    ]


def test_a_limit_is_called_derived_only_where_it_is():
    rows = [check(judge(mlp(), precision=name), "inference.outputs") for name in ("fp32", "bf16")]
    assert [(row.limit, row.limit_source) for row in rows[:1]] == [(1e-5, "fixed")]
    assert rows[1].limit > 3e-2 and rows[1].limit_source == "derived"
