import json
import shutil
from pathlib import Path

import pytest
import repos
import torch
import transformers
from planted import language
from safetensors.torch import load_file, save_file
from support import check, failed, unchecked

import zoo

FAMILIES = ("llama", "qwen2", "gemma", "mixtral", "gpt2")
QUICK = {"biases dropped": "qwen2", "rotary factors left out": "llama", "a tied head loaded untied": "gpt2"}


def judged(folder, candidate, **options):
    return zoo.validate_model(str(folder), candidate=candidate, **{"device": "cpu", "checks": "inference"} | options)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: language.tiny(name, tmp_path_factory.mktemp(name), seed=3) for name in FAMILIES}


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        pytest.param(kind, family, marks=[] if family == QUICK.get(kind, "gemma") else pytest.mark.slow)
        for kind in language.FAULTS
        for family in FAMILIES
    ],
)
def test_a_planted_fault_is_caught_and_named(kind, family, folders):
    fault = language.FAULTS[kind]
    try:
        candidate = fault.make(folders[family], Path("candidate"))
    except language.DoesNotApply:
        assert family != QUICK.get(kind, "gemma")
        pytest.skip("this family has no such part")
    report = judged(folders[family], candidate)
    assert not report.passed and any(word in report.summary for word in fault.names), report.summary


@pytest.mark.parametrize(("kind", "family"), [("eager attention", "mixtral"), ("bf16", "qwen2"), ("fp16", "gpt2")])
def test_an_honest_twin_passes(kind, family, folders):
    report = judged(folders[family], language.loaded(folders[family], **language.HONEST[kind]))
    assert report.passed and check(report, "inference.cached decoding").compared, report.summary


def test_a_router_may_flip_at_a_tie_and_not_otherwise(folders):
    flipping = language.loaded(folders["mixtral"], dtype=torch.bfloat16)
    report = judged(folders["mixtral"], flipping, batch_size=16, checks="inference,training")
    assert report.passed and check(report, "inference.decisions").error > 0, report.summary

    wrong = language.loaded(folders["mixtral"])
    wrong.model.layers[1].mlp.gate.register_forward_hook(lambda _, args, out: (*out[:2], out[2].flip(-1)))
    assert judged(folders["mixtral"], wrong).culprit == "model.layers.1.mlp.gate"


def test_generation_on_each_device(folders, device):
    report = judged(folders["gemma"], None, device=device)
    assert report.passed and all(
        check(report, f"inference.{name}").compared for name in ("cached decoding", "far positions")
    )


def test_a_window_that_only_the_code_ignores_shows_past_it(folders):
    port = language.loaded(folders["mixtral"], sliding_window=25)
    port.config = transformers.AutoConfig.from_pretrained(folders["mixtral"])
    found = failed(judged(folders["mixtral"], port, input_shape=(10,)))
    assert "inference.far positions" in found and "inference.outputs" not in found


def test_a_folder_that_is_only_written_otherwise_passes(folders):
    shutil.copytree(folders["gpt2"], "copy")
    changes = {
        "activation_function": "gelu_pytorch_tanh",
        "attn_pdrop": 0.0,
        "own_note": 1,
        "layer_norm_epsilon": 9.99999975e-06,
    }
    config = json.loads(Path("copy/config.json").read_text()) | changes
    Path("copy/config.json").write_text(json.dumps(config, indent=1), newline="\r\n")
    Path("copy/chat_template.jinja").write_text("{# the same #}" + Path("copy/chat_template.jinja").read_text())
    report = judged(folders["gpt2"], "copy", strict=True)
    assert report.passed and check(report, "weights.chat template").compared, report.summary


def test_a_byte_order_mark_that_transformers_stops_at_is_named(folders):
    shutil.copytree(folders["gpt2"], "copy")
    Path("copy/config.json").write_text(Path("copy/config.json").read_text(), "utf-8-sig")
    with pytest.raises(OSError, match="not a valid JSON"):
        transformers.AutoConfig.from_pretrained("copy")
    assert "config.json starts with a byte order mark" in judged(folders["gpt2"], "copy").summary


def test_a_folder_without_the_models_tokenizer_fails(folders):
    shutil.copytree(folders["llama"], "copy", ignore=shutil.ignore_patterns("tok*", "chat*"))
    report = judged(folders["llama"], "copy")
    assert failed(report) == ["weights.tokenizer"] and "lacks chat_template.jinja, tokenizer.json" in report.summary


def test_another_end_of_text_is_named(folders):
    change = language.edited("generation_config.json", lambda file, _: file.update(eos_token_id=[5]))
    assert "eos_token_id" in judged(folders["llama"], change(folders["llama"], Path("copy"))).summary


@pytest.mark.parametrize(
    "template",
    ["{{ cycler.__init__.__globals__.os.mkdir('ran') }}", "{{ 'a' * 10**10 }}", "{% if %}", "{{ messages.pop() }}"],
)
def test_a_template_runs_only_in_the_sandbox(template, folders):
    shutil.copytree(folders["llama"], "copy")
    Path("copy/chat_template.jinja").write_text(template)
    assert failed(judged(folders["llama"], "copy")) == ["weights.chat template"] and not Path("ran").exists()


@pytest.mark.parametrize("theta", [1e5, 1e4])
def test_a_quantized_folder_is_judged_with_its_own_config(theta, folders):
    shutil.copytree(folders["qwen2"], "fp8")
    state = load_file("fp8/model.safetensors")
    for name in [name for name in state if name.endswith("_proj.weight")]:
        state[f"{name}_scale_inv"] = scale = state[name].abs().max().view(1, 1) / 448
        state[name] = (state[name] / scale).to(torch.float8_e4m3fn)
    Path("fp8/model.safetensors").unlink()
    save_file(state, "fp8/model.safetensors")
    config = json.loads(Path("fp8/config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "fp8",
        "weight_block_size": [128, 128],
        "activation_scheme": "dynamic",
    }
    config["rope_parameters"]["rope_theta"] = theta
    Path("fp8/config.json").write_text(json.dumps(config))
    report = judged(folders["qwen2"], "fp8")
    assert check(report, "inference.KL").error > 0 and "the rounding of activations" in unchecked(report)
    assert report.passed if theta == 1e5 else {"weights.settings", "inference.outputs"} <= set(failed(report))


def test_a_model_runs_as_it_is_stored_and_is_recorded_so(cli):
    repos.module("llama").bfloat16().save_pretrained("repo")
    asked = "validate", "repo", "--device", "cpu", "--json"
    assert cli(*asked, "--precision", "stored", "--record").status == 0
    stored, widened = cli(*asked, "--precision", "stored").json, cli(*asked).json
    assert (stored["passed"], stored["precision"], stored["tolerances"]) == (True, "stored-bf16", "recorded")
    assert (widened["passed"], widened["precision"], widened["tolerances"]) == (True, "fp32", "derived")
    assert stored["checks"][0]["error"] > 1e-3 > 1e-5 > widened["checks"][0]["error"]
    assert cli(*asked, "--precision", "stored", "--executor", "export").status == 2


def test_the_page_plots_error_against_position(cli, folders):
    assert cli("validate", folders["llama"], "--checks", "inference", "--device", "cpu", "--out", "out").status == 0
    page = Path("out/report.html").read_text()
    assert 'class="positions"' in page and "far positions, position 1023" in page
