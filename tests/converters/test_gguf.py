"""GGUF files, against transformers and llama.cpp's programs."""

import os
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from llama_programs import greedy_text, last_logits, needs_llama_cpp, token_ids
from model_folders import TEXT, byte_tokenizer, edit_json, save_repo
from safetensors.torch import load_file, save_file

import zoo
from zoo.checkpoints import arrays
from zoo.checkpoints.formats.gguf_writing import write_verified
from zoo.converters.gguf import storage
from zoo.converters.quantize.language_model import LanguageModel
from zoo.models.gguf import settings
from zoo.pipeline.convert import to_gguf
from zoo.pipeline.validate import memory

LLAMA, GPT2, QWEN2, QWEN3 = "LlamaForCausalLM", "GPT2LMHeadModel", "Qwen2ForCausalLM", "Qwen3ForCausalLM"
PROMPT = " ".join(TEXT.split()[:60])
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"original_max_position_embeddings": 128, "rope_theta": 300.0}
GEMMA = {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e3}}
GEMMA |= {"sliding_attention": {"rope_type": "default", "rope_theta": 50.0}}
LONGROPE = {"rope_type": "longrope", "partial_rotary_factor": 0.75, "rope_theta": 300.0}
LONGROPE |= {"short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 4.0, 8.0]}
MODELS = {
    "llama": (LLAMA, {"rms_norm_eps": 0.01, "rope_parameters": {"rope_theta": 50.0}}),
    "biases": (LLAMA, {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "tie_word_embeddings": False}),
    "llama3": (LLAMA, {"rope_parameters": LLAMA3 | SHORT, "head_dim": 32}),
    "linear": (LLAMA, {"rope_parameters": {"rope_type": "linear", "factor": 2.0}, "num_key_value_heads": 4}),
    "mistral": ("MistralForCausalLM", {"num_key_value_heads": 1}),
    "qwen2": (QWEN2, {}),
    "yarn": (QWEN3, {"rope_parameters": {"rope_type": "yarn", "factor": 4.0} | SHORT}),
    "qwen3": (QWEN3, {"tie_word_embeddings": True}),
    "gpt2": (GPT2, {"n_inner": 96, "layer_norm_epsilon": 0.01}),
    "mixtral": ("MixtralForCausalLM", {"num_local_experts": 4}),
    "qwen3moe": ("Qwen3MoeForCausalLM", {}),
    "gemma3": ("Gemma3ForCausalLM", {"num_hidden_layers": 6, "final_logit_softcapping": 5.0, "rope_parameters": GEMMA}),
    "phi3": ("Phi3ForCausalLM", {"rope_parameters": LONGROPE, "max_position_embeddings": 16384}),
    "granite": ("GraniteForCausalLM", {}),
    "smollm3": ("SmolLM3ForCausalLM", {}),
}


def saved(case):
    name, changes = MODELS[case]
    return save_repo(name, **changes)


@torch.no_grad()
def logits_of(model, ids):
    return model(torch.tensor([ids])).logits[0].numpy()


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def types_in(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


@needs_llama_cpp
@pytest.mark.parametrize("case", MODELS)
def test_llama_cpp_computes_what_transformers_does(case):
    model, ids = saved(case), byte_tokenizer().encode(PROMPT).ids
    zoo.convert_checkpoint("repo", "a.gguf")
    limit = 2e-3 if case in ("gpt2", "gemma3") else 2e-5  # llama.cpp looks GELU up in a table of float16.
    assert relative_error(last_logits("a.gguf", PROMPT), logits_of(model, ids)[-1]) < limit


@needs_llama_cpp
@pytest.mark.parametrize("case", ["biases", "gpt2"])
@pytest.mark.parametrize("option", [{"dtype": "fp16"}, {"dtype": "bf16"}, {"quantize": "q8_0"}])
def test_llama_cpp_runs_the_smaller_types(case, option):
    model, ids = saved(case), byte_tokenizer().encode(PROMPT).ids
    zoo.convert_checkpoint("repo", "a.gguf", **option)
    assert types_in("a.gguf")["blk.0.ffn_up.weight"] == {"fp16": "F16", "bf16": "BF16"}.get(option.get("dtype"), "Q8_0")
    assert relative_error(last_logits("a.gguf", PROMPT), logits_of(model, ids)[-1]) < 0.06


@pytest.mark.parametrize("case", MODELS)
def test_the_quantizers_model_computes_what_transformers_does_and_leaves_it_alone(case):
    model, ids = saved(case), byte_tokenizer().encode(PROMPT).ids
    before, own = logits_of(model, ids), LanguageModel(model)
    assert relative_error(logits_of(own.module, ids), before) < 2e-6
    assert (logits_of(model, ids) == before).all()


@pytest.mark.parametrize("case", MODELS)
def test_a_file_loads_into_the_module_again(case):
    state = saved(case).state_dict()
    assert not [note for note in zoo.convert_checkpoint("repo", "a.gguf").notes if "left out settings" in note]
    torch.testing.assert_close(zoo.load_model("hf:repo", checkpoint="a.gguf").state_dict(), state)


def test_an_older_repo_gives_the_same_file():
    save_repo(LLAMA, dtype=torch.bfloat16, rope_parameters=LLAMA3 | SHORT)
    zoo.convert_checkpoint("repo", "a.gguf")
    old = {
        "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 128},
        "rope_theta": 300,
        "rope_parameters": None,
    }
    edit_json("repo/config.json", **old)
    state = load_file("repo/model.safetensors") | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    os.remove("repo/model.safetensors")
    torch.save(state | {"lm_head.weight": state["model.embed_tokens.weight"]}, "repo/pytorch_model.bin")
    assert zoo.convert_checkpoint("hf:repo", "b", to="GGUF").skipped == ["model.layers.0.self_attn.rotary_emb.inv_freq"]
    with zoo.open_checkpoint("a.gguf") as first, zoo.open_checkpoint("b") as second:
        assert first.metadata == second.metadata and list(first) == list(second)
        assert all(first[name].numpy().tobytes() == second[name].numpy().tobytes() for name in first)
        assert (first["token_embd.weight"].dtype, first.provenance["source"]) == ("bfloat16", "hf:repo")


def test_a_module_and_a_fitted_file_give_the_repos_tensors(cli):
    model = save_repo(GPT2)
    torch.save(model.state_dict(), "own.pt")
    zoo.convert_checkpoint("repo", "a.gguf")
    zoo.convert_checkpoint("own.pt", "b.gguf", model="hf:repo")
    zoo.convert_checkpoint(transformers.AutoModelForCausalLM.from_pretrained("repo"), "c.gguf")
    assert [cli("diff", "a.gguf", other).status for other in ("b.gguf", "c.gguf")] == [0, 0]


def test_a_width_that_suits_no_block_and_a_spared_layer_are_floats(cli):
    save_repo(LLAMA, intermediate_size=48)
    outcome = cli("convert", "repo", "a.gguf", "--quantize", "Q8_0", "--keep-float", "*.1.self_attn.v_proj", "--json")
    types = types_in("a.gguf")
    assert [types[f"blk.1.{layer}.weight"] for layer in ("ffn_up", "ffn_down", "attn_v")] == ["Q8_0", "F16", "F32"]
    assert "In F16: blk.0.ffn_down.weight" in outcome.json["notes"][-1]


def test_a_sliding_window_ends_the_context():
    save_repo("MistralForCausalLM", sliding_window=40)
    with pytest.warns(zoo.ZooWarning, match="only up to 40 tokens"):
        zoo.convert_checkpoint("repo", "a.gguf")
    assert gguf.GGUFReader("a.gguf").fields["llama.context_length"].contents() == 40


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("BertModel", {}, "BertModel"),
        (LLAMA, {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        (LLAMA, {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        (GPT2, {"activation_function": "gelu"}, "activation_function='gelu'"),
        (GPT2, {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        (QWEN2, {"head_dim": 16}, "head_dim=16"),
        (LLAMA, {"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "'dynamic'"),
        (QWEN2, {"rope_parameters": LLAMA3}, "'llama3'"),
        (LLAMA, {"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 8}}, "beta_fast=8"),
        (LLAMA, {"rope_scaling": {"type": "linear"}}, "Missing required keys.*factor"),
        (LLAMA, {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (LLAMA, {"num_hidden_layers": 1}, "not in the model: model.layers.1"),
        (LLAMA, {"num_hidden_layers": "2"}, "num_hidden_layers"),
        (LLAMA, {"tie_word_embeddings": False}, "missing: lm_head.weight"),
        (LLAMA, {"num_key_value_heads": 4}, "another shape"),
    ],
)
def test_what_the_file_could_not_say_is_refused_by_name(name, changes, named):
    save_repo(name)
    edit_json("repo/config.json", **changes)
    with pytest.raises(zoo.BadInput, match=named):
        zoo.convert_checkpoint("repo", "a.gguf")
    assert os.listdir() == ["repo"]


def test_options_that_do_not_apply_are_refused(cli):
    save_repo(LLAMA)
    for options in (["--shard-size", "1MB"], ["--quantize", "int8-weights"], ["--quantize", "q8_0", "--dtype", "fp16"]):
        assert cli("convert", "repo", "a.gguf", *options).status == 2
    assert ".gguf" in cli("convert", "repo", "a.safetensors", "--quantize", "q8_0").err


@pytest.mark.parametrize("option", [{"max_kl": 1e-9}, {"min_snr": 90}])
def test_a_file_past_a_limit_is_discarded(option):
    save_repo(LLAMA)
    os.mkdir("texts")
    Path("texts/A.TXT").write_text(TEXT, "utf-8-sig", newline="\r\n")
    with pytest.raises(zoo.CheckFailed, match="1024 tokens of texts"):
        zoo.convert_checkpoint("repo", "a.gguf", quantize="q8_0", data="texts", **option)
    assert not Path("a.gguf").exists()


@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.parametrize("option", [{}, {"quantize": "q8_0", "max_kl": 9, "min_agreement": 0}])
@pytest.mark.parametrize(("fault", "named"), [("rows", "[qk]_proj"), ("base", "freq_base"), ("epsilon", "epsilon")])
def test_a_fault_in_the_writer_is_caught_before_the_file_is_published(fault, named, option, fits, monkeypatch):
    save_repo(LLAMA, max_position_embeddings=32)
    if not fits:
        monkeypatch.setattr(memory, "available", lambda: 0)
    metadata = settings.Settings.metadata
    if fault == "rows":
        monkeypatch.setattr(to_gguf, "in_file_order", lambda name, tensor, settings: tensor)
    elif fault == "base":
        monkeypatch.setattr(settings.Settings, "metadata", lambda own: metadata(own) | {"llama.rope.freq_base": 9e3})
    else:
        monkeypatch.setattr(to_gguf, "of_config", lambda *given: replace(settings.of_config(*given), epsilon=1e-5))
    with pytest.raises(zoo.CheckFailed, match=named):
        zoo.convert_checkpoint("repo", "a.gguf", **option)
    assert os.listdir() == ["repo"]


@pytest.mark.parametrize("option", [{}, {"quantize": "q8_0"}])
def test_weights_that_are_not_finite_give_no_file(option):
    save_repo(LLAMA)
    state = load_file("repo/model.safetensors")
    state["model.layers.1.mlp.up_proj.weight"][3, 3] = torch.nan
    save_file(state, "repo/model.safetensors")
    with pytest.raises(zoo.ZooError, match=r"not finite|NaN"):
        zoo.convert_checkpoint("repo", "a.gguf", **option)


_VALUES = [st.integers(0, 2**31 - 1), st.floats(-1e6, 1e6, width=32), st.text(min_size=1)]


@given(
    st.lists(
        st.tuples(st.sampled_from(["F32", "F16", "BF16", "Q8_0"]), st.integers(1, 5), st.integers(1, 3)), min_size=1
    ),
    st.lists(st.one_of(st.booleans(), *_VALUES, *(st.lists(kind, min_size=1) for kind in _VALUES))),
)
def test_the_gguf_package_reads_what_was_written(tmp_path_factory, layouts, values):
    path, random, meant, held = tmp_path_factory.mktemp("gguf") / "a.gguf", np.random.default_rng(0), {}, {}
    for index, (kind, rows, runs) in enumerate(layouts):
        meant[f"t{index}"] = matrix = random.normal(size=(rows, 32 * runs)).astype(np.float32)
        held[f"t{index}"] = storage.as_weight(storage.encoded("t", arrays.from_array(matrix), kind), kind, matrix.shape)
    metadata = {"general.architecture": "llama"} | {f"key{index}": value for index, value in enumerate(values)}
    write_verified(path, metadata, held, lambda count: None)
    reader = gguf.GGUFReader(path)
    assert {key: reader.fields[key].contents() for key in metadata} == metadata
    assert [tensor.name for tensor in reader.tensors] == list(meant)
    for tensor in reader.tensors:
        assert tensor.data.tobytes() == gguf.quantize(meant[tensor.name], tensor.tensor_type).tobytes()


@needs_llama_cpp
@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("repo", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_real_models_give_the_same_ids_and_greedy_text(repo):
    import tokenizers

    zoo.convert_checkpoint(f"hf:{repo}", "a.gguf", dtype="fp32")
    tokenizer, prompt = tokenizers.Tokenizer.from_pretrained(repo), "In 1969, after years of work, the"
    text = TEXT + "  12345 café 你好 🦙<|endoftext|>\t\tx\r\n"
    assert token_ids("a.gguf", text) == tokenizer.encode(text).ids
    ids = torch.tensor([tokenizer.encode(prompt).ids])
    expected = zoo.load_model(f"hf:{repo}").generate(ids, max_new_tokens=24, do_sample=False)[0, ids.shape[1] :]
    assert greedy_text("a.gguf", prompt, 24).strip() == tokenizer.decode(expected.tolist()).strip()
