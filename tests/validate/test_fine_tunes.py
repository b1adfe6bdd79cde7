"""A fine-tune can be smaller than a quantizer's step, and a file of its base must still not pass for it."""

import subprocess

import peft
import pytest
import torch
import transformers
from llama_programs import needs_llama_cpp, needs_the_llama_extra
from model_folders import edit_json, save_repo
from torch import nn

import zoo
from zoo.validate.measure import shares

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SIZES = {"hidden_size": 128, "intermediate_size": 256, "max_position_embeddings": 64}
FLOORS = ["KL", "top-1 agreement", "signal to noise"]
LENIENT = {"max_kl": 9, "min_agreement": 0}


def tuned(size, folder="tuned", skipped="no layer", times=1, **sizes):
    """Writes base/ too. Each matrix of the blocks moves by this share, along a few directions."""
    save_repo("LlamaForCausalLM", "base", **SIZES | sizes)
    model, chance = save_repo("LlamaForCausalLM", folder, **SIZES | sizes), torch.Generator().manual_seed(1)
    for name, weight in (pair for pair in model.named_parameters() if "_proj" in pair[0]):
        change = torch.randn(len(weight), 8, generator=chance) @ torch.randn(8, weight.shape[1], generator=chance)
        weight.data += times * (skipped not in name) * size * weight.norm() / change.norm() * change
    model.save_pretrained(folder)


def judged(candidate, model="tuned", allow=(), **options):
    settings = {"checks": "inference", "batch_size": 2, "probe": "none", "allow": [*FLOORS, *allow], "device": "cpu"}
    return zoo.validate_model(model, candidate=candidate, **settings | options)


def share(report, stage="weights"):
    return next(row for row in report.checks if row.key == f"{stage}.fine-tune")


@pytest.mark.parametrize("size", [0.0005, 0.004])
@pytest.mark.parametrize("dest", ["{}.safetensors", "{}.pt", pytest.param("{}.gguf", marks=needs_the_llama_extra)])
def test_the_bases_8_bit_file_is_a_rounding_of_other_values(dest, size):
    tuned(size)
    for name in ("base", "tuned"):
        zoo.convert_checkpoint(name, dest.format(name), quantize="q8_0" if "gguf" in dest else "int8-weights")
    assert judged(dest.format("tuned")).passed
    assert "rounding of other values" in judged(dest.format("base")).summary.lower()


@needs_llama_cpp
@needs_the_llama_extra
@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K_M", "IQ4_NL"])
def test_so_are_llama_cpps_own_four_bits_and_a_detour_through_16_bits_is_not(kind):
    tuned(0.02, hidden_size=256)
    for name in ("base", "tuned"):
        zoo.convert_checkpoint(name, "half.gguf", dtype="bf16", force=True, **LENIENT)
        subprocess.run(["llama-quantize", "half.gguf", f"{name}.gguf", kind, "1"], capture_output=True, check=True)
    assert judged("tuned.gguf").passed
    assert "rounding of other values" in judged("base.gguf").summary.lower()


@pytest.mark.parametrize(
    ("dest", "mode"),
    [
        ("{}4/", "int4-weights"),
        pytest.param("{}.gguf", "q4_0", marks=needs_the_llama_extra),
        pytest.param("{}.onnx", "int4-weights", marks=pytest.mark.slow),
    ],
)
def test_a_calibrated_file_says_whose_it_is_and_shows_its_share(dest, mode):
    tuned(0.02)
    zoo.convert_checkpoint("base", dest.format("base"), quantize=mode, **LENIENT)
    result = zoo.convert_checkpoint("tuned", dest.format("tuned"), quantize=mode, base="base", **LENIENT)
    (figure,) = (one for one in result.quality.figures if one.name == shares.IN_WEIGHTS)
    assert abs(figure.value - 1) < 4 * figure.standard_error < 0.1
    assert judged(dest.format("tuned"), base="base").passed
    assert "made from other values" in judged(dest.format("base")).summary.lower()
    report = judged(dest.format("base"), base="base", allow=["source"])
    assert not report.passed and abs(share(report).error) < 0.1


@pytest.mark.parametrize(
    ("fault", "words"), [({"skipped": "1.mlp.up"}, "1.mlp.up_proj"), ({"times": 2}, "layers that it changes")]
)
def test_a_merge_that_skipped_a_layer_or_ran_twice_is_named(fault, words):
    tuned(0.02, "wrong", **fault)
    tuned(0.02)
    zoo.convert_checkpoint("wrong", "wrong4/", quantize="int4-weights", **LENIENT)
    row = share(judged("wrong4", base="base"))
    assert row.fails and words in row.reason and (len(row.failures) == 1) == ("skipped" in fault)


def test_a_change_that_rounding_hides_is_inconclusive():
    tuned(2e-5)
    zoo.convert_checkpoint("tuned", "tuned4/", quantize="int4-weights", base="base", **LENIENT)
    assert share(judged("tuned4", base="base")).status == "inconclusive"


def test_the_standard_error_is_that_of_the_estimate():
    chance, found = torch.Generator().manual_seed(0), []
    for _ in range(200):
        base, change, noise = torch.randn(3, 64, 64, generator=chance)
        exact = base + 0.05 * (change + 0.3 * base)
        found.append(shares.share("", shares.sums(0.98 * exact + 0.1 * noise, exact, base)))
    values = torch.tensor([one.value for one in found])
    assert abs(values.mean() - 1) < 0.01 and 0.8 < found[0].standard_error / values.std() < 1.25


def test_any_module_may_have_a_base():
    torch.manual_seed(0)
    base, model = (nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4)) for _ in range(2))
    model.load_state_dict({name: held + 0.002 * torch.randn_like(held) for name, held in base.state_dict().items()})
    torch.save(base.state_dict(), "base.pt")
    zoo.convert_checkpoint(model, "a.safetensors", dtype="fp16")
    for given in (base, "base.pt"):
        report = zoo.validate_model(model, candidate="a.safetensors", base=given, inputs=torch.randn(16, 64))
        assert (
            report.passed and abs(share(report).error - 1) < 0.01 and abs(share(report, "inference").error - 1) < 0.02
        )
    with pytest.raises(zoo.BadInput, match="own weights"):
        zoo.validate_model(model, candidate="a.safetensors", base=model, inputs=torch.randn(16, 64))


def test_an_adapter_is_a_model_and_names_its_base(cli):
    save_repo("LlamaForCausalLM", "base", **SIZES)
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False, lora_alpha=1)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("base"), settings)
    model.save_pretrained("adapter")
    save_repo("LlamaForCausalLM", "merged", **SIZES)
    model.merge_and_unload().save_pretrained("merged")
    report = judged("merged", "adapter")
    assert report.passed and report.model == "adapter" and share(report).error == pytest.approx(1, abs=1e-3)
    assert share(judged("base", "adapter")).error == pytest.approx(0, abs=1e-3)
    result = zoo.convert_checkpoint("adapter", "merged4/", base="base", quantize="int4-weights", **LENIENT)
    assert shares.IN_WEIGHTS in [one.name for one in result.quality.figures]
    assert judged("merged4", "adapter").passed and judged("merged4", "merged").passed
    edit_json("adapter/adapter_config.json", base_model_name_or_path="/elsewhere/base")
    assert "--base" in cli("validate", "adapter/").err
    assert cli("validate", "adapter/", "--base", "base", "--checks", "inference", "--probe", "none").status == 0
    assert "--candidate" in cli("validate", "merged", "--base", "base").err


def test_a_head_that_was_untied_is_a_fine_tune_too():
    model = save_repo("LlamaForCausalLM", "base", **SIZES, tie_word_embeddings=True)
    save_repo("LlamaForCausalLM", "tuned", **SIZES, tie_word_embeddings=True)
    model.config.tie_word_embeddings = False
    model.lm_head.weight = nn.Parameter(model.lm_head.weight + 0.01 * torch.randn_like(model.lm_head.weight))
    model.save_pretrained("tuned")
    assert share(judged("tuned/model.safetensors", base="base")).error == pytest.approx(1)
