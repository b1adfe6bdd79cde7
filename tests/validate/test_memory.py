"""Weights that are widened on demand give the reference's results, and a run that can't fit is refused."""

import copy
import json
from pathlib import Path

import nets
import pytest
import repos
import torch
from support import assert_same_state, check
from torch import nn

import zoo
from zoo.models import stored
from zoo.models.batch import Batch
from zoo.models.build import build
from zoo.options import ModelOptions
from zoo.pipeline.validate import memory
from zoo.pipeline.validate.saving import digest_of
from zoo.validate.backends.module import on_demand
from zoo.validate.backends.module.reference.standard import ModuleReference
from zoo.validate.backends.module.state import starting_weights
from zoo.validate.core import spilling
from zoo.validate.core.objective import Objective
from zoo.validate.core.runtime import Setup

IDS = torch.randint(300, (3, 9), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def all_is_large(monkeypatch):
    monkeypatch.setattr(stored, "LARGE", 1)
    monkeypatch.setattr(on_demand, "SLICE", 700)
    monkeypatch.setattr(spilling, "_LEAST", 0)
    monkeypatch.setattr(spilling, "HEAVY", 0)
    monkeypatch.setitem(spilling.BUDGET, "inference", 0)
    monkeypatch.setitem(spilling.BUDGET, "training", 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["llama", "gemma", "mixtral", "gpt2"])
def test_the_reference_is_that_of_a_whole_float64_copy(name, dtype, all_is_large):
    repos.module(name).to(dtype).save_pretrained("repo")
    module, whole = build("repo", ModelOptions(), as_stored=True).module, zoo.load_model("repo")
    assert {held.dtype for held in module.parameters() if held.ndim > 1} == {dtype}
    assert digest_of(starting_weights(module)) == digest_of(starting_weights(whole))
    for objective in (None, Objective()):
        sparing, copying = ModuleReference(module).exact, ModuleReference(whole).exact
        copying.workarounds.copies_weights = True
        found, exact = (
            one.replay(Setup(Batch({"input_ids": IDS}, 0), starting_weights(one.module), objective), [], 0.0)
            for one in (sparing, copying)
        )
        assert not sparing.workarounds.copies_weights and found.gradients.keys() == exact.gradients.keys()
        torch.testing.assert_close(found.outputs, exact.outputs, rtol=0, atol=1e-12)
        for key, gradient in exact.gradients.items():
            assert (found.gradients[key] - gradient).abs().max() <= 2e-7 * gradient.abs().max(), key


def test_products_that_share_a_buffer_are_those_of_float64_copies():
    first, second, given = torch.randn(3, 6, 6, generator=torch.Generator().manual_seed(0))

    def products(a, b, x):
        return [nn.functional.linear(x, a), x @ b, a @ b, torch.addmm(a, x, b), x @ a.T, torch.mm(a, a)]

    with torch.no_grad(), on_demand.OnDemand([first, second], torch.float64).active():
        found = products(first, second, given.double())
    torch.testing.assert_close(found, products(first.double(), second.double(), given.double()), rtol=0, atol=1e-14)


def test_no_cast_inside_the_model_rounds_the_reference():
    """In float32, the angle of a far position would be off by 1e-4."""
    module = repos.module("llama", attn_implementation="eager")
    near, far = (Batch({"input_ids": IDS, "position_ids": torch.arange(9)[None] + at}, 0) for at in (0, 8000))
    logits = [
        ModuleReference(module).exact.run(Setup(batch, starting_weights(module))).outputs["logits"]
        for batch in (near, far)
    ]
    torch.testing.assert_close(*logits, rtol=0, atol=1e-10)


def test_a_float32_norm_in_a_bf16_file_is_not_rounded(all_is_large):
    module = repos.module("llama").bfloat16()
    module.model.norm.weight.data = torch.linspace(0.9, 1.1, 32)
    module.save_pretrained("repo")
    assert torch.equal(build("repo", ModelOptions(), as_stored=True).module.model.norm.weight, module.model.norm.weight)


class Clipping(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


@pytest.mark.parametrize("make", [lambda: Clipping(6, 5), lambda: nn.Sequential(nn.Linear(6, 5), nn.Tanh())])
def test_the_callers_weights_are_never_written(make, all_is_large):
    module = nets.seeded(make)
    before = copy.deepcopy(module.state_dict())
    report = zoo.validate_model(module, device="cpu", optimizer="sgd:momentum=0.9")
    assert check(report, "inference.outputs").status == check(report, "training.gradients").status == "passed"
    assert_same_state(module.state_dict(), before)
    assert all(held.grad is None and held.grad_dtype == torch.float32 for held in module.double().float().parameters())


def test_calls_that_waited_in_a_file_still_name_the_layer(all_is_large):
    module = repos.module("llama")
    port = copy.deepcopy(module)
    port.model.layers[1].mlp.up_proj.register_forward_hook(lambda layer, args, output: output * 1.001)
    assert zoo.validate_model(module, candidate=copy.deepcopy(module), device="cpu").passed
    assert zoo.validate_model(module, candidate=port, device="cpu").culprit == "model.layers.1.mlp.up_proj"


def test_a_run_that_cannot_fit_is_refused_before_any_weight_is_made(cli):
    repos.module("llama").config.save_pretrained("repo")
    sizes = {
        "hidden_size": 65536,
        "intermediate_size": 2**20,
        "num_hidden_layers": 40,
        "architectures": ["LlamaForCausalLM"],
    }
    Path("repo/config.json").write_text(json.dumps(json.loads(Path("repo/config.json").read_text()) | sizes))
    for more in ([], ["--random-weights", "--checks", "inference"]):
        done = cli("validate", "repo", *more)
        assert done.status == 3 and "needs an estimated" in done.err
        assert ("--checks inference" in done.err) == (not more)


def test_the_options_that_it_names_do_help(monkeypatch):
    module = nn.Linear(300, 300)
    monkeypatch.setattr(memory, "available", lambda: 500_000)
    with pytest.raises(zoo.Unavailable, match="--checks inference"):
        zoo.validate_model(module, device="cpu")
    assert zoo.validate_model(module, device="cpu", checks="inference").passed
