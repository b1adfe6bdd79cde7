"""The error-compensating quantizer, its grids, and the GGUF files that they make."""

import re
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from llama_programs import last_logits, needs_llama_cpp
from model_folders import TEXT, byte_tokenizer, read_json, save_repo

import zoo
from zoo.converters.gguf.blocks import BLOCK_TYPES
from zoo.converters.quantize import calibrating, matrices, sampling
from zoo.converters.quantize.language_model import LanguageModel
from zoo.converters.quantize.rounding import DAMPING
from zoo.models.gguf import settings

WIDE = {"hidden_size": 256, "intermediate_size": 288, "num_hidden_layers": 1, "max_position_embeddings": 64}
MODELS = {
    "LlamaForCausalLM": WIDE | {"tie_word_embeddings": False},
    "Qwen3ForCausalLM": {"max_position_embeddings": 64, "tie_word_embeddings": True},
    "GPT2LMHeadModel": {"n_positions": 64},
    "Gemma3ForCausalLM": {"max_position_embeddings": 64, "num_hidden_layers": 6},
    **{
        f"{name}ForCausalLM": {"max_position_embeddings": 64}
        for name in ("Phi3", "Qwen3Moe", "Mixtral", "Granite", "SmolLM3")
    },
}
PROMPT = " ".join(TEXT.split()[:8])


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@given(st.sampled_from(list(BLOCK_TYPES)), st.integers(0, 999), st.sampled_from([1e-2, 1.0, 50.0]), st.floats(-2, 2))
def test_the_gguf_package_decodes_the_values_that_were_meant(kind, seed, size, shift):
    weights = (noise(seed, 3, 512) + shift) * size
    weights[0, :256], weights[1, :32] = 0, size
    rounded = matrices.nearest(weights, BLOCK_TYPES[kind].grid)
    decoded = gguf.dequantize(BLOCK_TYPES[kind].packed(rounded), gguf.GGMLQuantizationType[kind])
    np.testing.assert_allclose(decoded, rounded.values, rtol=1e-6, atol=1e-6 * size)
    assert (rounded.values - weights).norm() < 2.0 ** (1 - int(kind[1])) * weights.norm()


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K", "Q6_K"])
def test_compensation_lowers_the_error_on_other_inputs_and_survives_dead_ones(kind):
    weights, mixing = noise(0, 16, 256), noise(1, 256, 256) * torch.logspace(0, -3, 256)[:, None]
    mixing[:, 5] = 0
    seen, unseen, grid = noise(2, 2048, 256) @ mixing, noise(3, 512, 256) @ mixing, BLOCK_TYPES[kind].grid
    plain, better = matrices.nearest(weights, grid), matrices.compensated(weights, seen.T @ seen, grid)
    assert (unseen @ (better.values - weights).T).norm() < 0.5 * (unseen @ (plain.values - weights).T).norm()


def test_a_refit_is_the_ridge_regression_towards_the_weights():
    weights, exact = noise(0, 8, 32), noise(1, 4096, 32)
    changed = exact @ (torch.eye(32) + 0.05 * noise(2, 32, 32))
    wanted = exact @ weights.T
    fitted = matrices.refitted(weights, changed.T @ changed, wanted.T @ changed)
    pull = (DAMPING * changed.square().sum(0).mean()).sqrt() * torch.eye(32)
    expected = torch.linalg.lstsq(torch.cat([changed, pull]), torch.cat([wanted, pull @ weights.T])).solution
    torch.testing.assert_close(fitted, expected.T, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["Qwen3ForCausalLM", "GPT2LMHeadModel"])
def test_sampling_with_a_cache_follows_the_model(name, monkeypatch):
    save_repo(name, dtype=torch.bfloat16)
    model, stored = zoo.load_model("hf:repo"), transformers.AutoModelForCausalLM.from_pretrained("repo")
    monkeypatch.setattr("zoo.converters.quantize.language_model._WIDENED_UP_TO", 0)
    monkeypatch.setattr(torch, "rand", lambda *shape, generator: torch.full(shape, 0.5))
    with torch.no_grad():
        own = LanguageModel(stored), settings.of_config(read_json("repo/config.json"), [])
        ids = sampling.sampled(*own, torch.tensor([[0, 5], [0, 9]]), 12, None, lambda count: None)
        medians = (model(ids).logits.softmax(-1).cumsum(-1) < 0.5).sum(-1)
    assert ids[:, 2:].tolist() == medians[:, 1:-1].tolist()


@needs_llama_cpp
@pytest.mark.parametrize(("name", "mode"), [*((name, "q4_0") for name in MODELS), ("LlamaForCausalLM", "q4_k")])
def test_llama_cpp_runs_a_file_that_is_closer_than_its_own_and_no_larger(name, mode):
    save_repo(name, **MODELS[name] | ({"intermediate_size": 256} if mode == "q4_k" else {}))
    zoo.convert_checkpoint("repo", "exact.gguf")
    zoo.convert_checkpoint("repo", "ours.gguf", quantize=mode, max_kl=9, min_agreement=0)
    kind = ["--pure", "--output-tensor-type", "q6_k"] if mode == "q4_k" else []
    subprocess.run(
        ["llama-quantize", *kind, "exact.gguf", "theirs.gguf", mode.upper(), "1"], capture_output=True, check=True
    )
    ids = torch.tensor(byte_tokenizer().encode(TEXT).ids[:1024]).view(-1, 64)
    models = [zoo.load_model("hf:repo", checkpoint=f"{stem}.gguf") for stem in ("exact", "ours", "theirs")]
    with torch.no_grad():
        exact, *others = (model(ids).logits.log_softmax(-1) for model in models)
        ours, theirs = (torch.kl_div(other, exact, log_target=True).mean() for other in others)
        meant = models[1](torch.tensor([byte_tokenizer().encode(PROMPT).ids])).logits[0, -1].numpy()
    assert ours < (0.9 if name == "MixtralForCausalLM" else 0.8) * theirs  # Experts are not refitted.
    sizes = [{one.name: one.n_bytes for one in gguf.GGUFReader(f"{stem}.gguf").tensors} for stem in ("ours", "theirs")]
    assert sizes[0] == sizes[1]
    assert np.linalg.norm(last_logits("ours.gguf", PROMPT) - meant) < 0.1 * np.linalg.norm(meant)


def test_q4_k_falls_back_by_width_and_calibrates_on_the_users_text():
    save_repo("LlamaForCausalLM", **MODELS["LlamaForCausalLM"])
    Path("mine.txt").write_text(TEXT[:2000])
    options = {"quantize": "q4_k", "data": "mine.txt", "keep_float": "*.k_proj", "max_kl": 9, "min_agreement": 0}
    result = zoo.convert_checkpoint("repo", "a.gguf", **options)
    types = {tensor.name.split(".")[-2]: tensor.tensor_type.name for tensor in gguf.GGUFReader("a.gguf").tensors}
    expected = {"token_embd": "Q4_K", "attn_q": "Q4_K", "attn_k": "F32", "ffn_down": "Q4_0", "output": "Q6_K"}
    assert expected.items() <= types.items() and "In Q4_0: blk.0.ffn_down.weight" in result.notes[-1]
    own, sampled, _ = map(int, re.findall(r"\d+", result.quality.calibrated_on))
    assert own > 0 and own + sampled == 64 * calibrating.TEXTS
    zoo.convert_checkpoint("repo", "b.gguf", **options)
    assert Path("a.gguf").read_bytes() == Path("b.gguf").read_bytes()


@pytest.mark.parametrize(("outlier", "kind"), [(0, "Q6_K"), (200, "Q8_0")])
def test_a_head_whose_inputs_have_outliers_gets_short_runs(outlier, kind):
    model = save_repo("GPT2LMHeadModel", n_embd=256, n_layer=1, n_inner=32, n_positions=16)
    with torch.no_grad():
        model.transformer.ln_f.bias[7], model.transformer.wte.weight[:, 7] = outlier, 0
    model.save_pretrained("repo")
    result = zoo.convert_checkpoint("repo", "a.gguf", quantize="q4_0", max_kl=9, min_agreement=0)
    assert gguf.GGUFReader("a.gguf").tensors[0].tensor_type.name == kind
    assert any("rounding of its inputs" in note for note in result.notes) == bool(outlier)
