"""peft writes each adapter, and its unmerged model says what the merge must compute."""

import json
import os
import re
from pathlib import Path

import onnxruntime
import peft
import pytest
import torch
import transformers
from model_folders import read_json, save_repo
from safetensors.torch import load_file

import zoo

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LLAMA, LAYER = "LlamaForCausalLM", "model.layers.0.self_attn.q_proj.weight"
IDS = torch.tensor([[0, 3, 17, 5, 319, 33]])
NEW_IDS = torch.tensor([[0, 3, 320, 5, 322, 33]])


def tuned(size=0.05, kind=LLAMA, dtype=torch.float32, added=0, untouched=(), **options):
    """Writes repo/ and adapter/. Training is in float32, whatever the repo's type."""
    save_repo(kind, dtype=dtype)
    model = getattr(transformers, kind).from_pretrained("repo", dtype=torch.float32)
    torch.manual_seed(0)
    if added:
        tokenizer = transformers.AutoTokenizer.from_pretrained("repo")
        tokenizer.add_tokens([f"<{number}>" for number in range(added)])
        tokenizer.save_pretrained("adapter")
        model.resize_token_embeddings(320 + added, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj"]} | options))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and not any(word in name for word in untouched):
                parameter += size * torch.randn_like(parameter)
    model.save_pretrained("adapter")
    return model.eval()


def loaded(folder="out"):
    kind = getattr(transformers, read_json(f"{folder}/config.json")["architectures"][0])
    model, found = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values()), found
    return model


def surviving(found, model, name=LAYER):
    exact = model.merge_and_unload().state_dict()[name]
    update = exact - load_file("repo/model.safetensors")[name].float()
    return float(1 - (found.float() - exact).norm() / update.norm())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("base", ["repo", "hf:repo"])
def test_a_small_update_is_written_in_a_type_that_keeps_it(dtype, base):
    model = tuned(1e-3, dtype=dtype)
    for dest in ("out/", "out.pt"):
        notes = zoo.convert_checkpoint("adapter", dest, base=base).notes
        assert any(re.search(r"\d+% .* would survive .* float32", note) for note in notes)
    state = torch.load("out.pt")
    assert {tensor.dtype for tensor in state.values()} == {loaded().dtype} == {torch.float32}
    assert torch.equal(state[LAYER], loaded().state_dict()[LAYER]) and surviving(state[LAYER], model) > 0.999


def test_a_large_update_keeps_the_bases_type():
    model = tuned(0.3, dtype=torch.bfloat16, modules_to_save=["model.norm"])
    zoo.convert_checkpoint("adapter", "out/", base="repo")
    assert {tensor.dtype for tensor in load_file("out/model.safetensors").values()} == {loaded().dtype}
    assert loaded().dtype == torch.bfloat16 and surviving(loaded().state_dict()[LAYER], model) > 0.95


def test_the_update_of_a_layer_that_was_trained_in_full_counts():
    model = tuned(1e-3, dtype=torch.bfloat16, modules_to_save=["model.norm"], untouched=["lora_"])
    zoo.convert_checkpoint("adapter", "out/", base="repo")
    assert surviving(loaded().model.norm.weight.detach(), model, "model.norm.weight") == 1


def test_a_type_that_is_asked_for_is_written_with_its_share():
    model = tuned(2e-3, dtype=torch.bfloat16, layers_to_transform=[0])
    notes = zoo.convert_checkpoint("adapter", "out/", base="repo", dtype="bf16").notes
    share = surviving(loaded().state_dict()[LAYER], model)
    assert loaded().dtype == torch.bfloat16 and 0 < share < 0.95
    assert any(note.startswith(f"{int(100 * share)}% of the adapter's update survives") for note in notes)


def test_a_spared_weight_keeps_its_update_also_when_it_is_loaded():
    model = tuned(1e-3, dtype=torch.bfloat16)
    zoo.convert_checkpoint("adapter", "out/", base="repo", dtype="bf16", keep_float="*q_proj")
    assert load_file("out/model.safetensors")["model.norm.weight"].dtype == torch.bfloat16
    assert surviving(loaded().state_dict()[LAYER], model) > 0.999


def test_gguf_keeps_a_small_update():
    model = tuned(1e-3, dtype=torch.bfloat16, target_modules=["up_proj"])
    zoo.convert_checkpoint("adapter", "out.gguf", base="repo")
    found = zoo.load_checkpoint("out.gguf")["blk.0.ffn_up.weight"]
    assert surviving(found, model, "model.layers.0.mlp.up_proj.weight") > 0.999


TABLES = {
    "untouched": {},
    "both trained": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "table trained": {"modules_to_save": ["embed_tokens"]},
    "head trained": {"modules_to_save": ["lm_head"]},
    "trained as one": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "table adapted": {"target_modules": ["embed_tokens"]},
    "head adapted": {"target_modules": ["lm_head"]},
    "adapted as one": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "rows": {"trainable_token_indices": [3, 5]},
    "rows by layer": {"trainable_token_indices": {"embed_tokens": [5, 3]}},
}


@pytest.mark.parametrize("added", [0, 3])
@pytest.mark.parametrize("how", TABLES)
def test_tied_tables_and_added_tokens(how, added):
    model, ids = tuned(added=added, **TABLES[how]), NEW_IDS if added else IDS
    zoo.convert_checkpoint("adapter", "out/", base="repo")
    merged = loaded()
    torch.testing.assert_close(merged(ids).logits, model(ids).logits, atol=1e-4, rtol=1e-4)
    assert len(transformers.AutoTokenizer.from_pretrained("out")) == merged.config.vocab_size == 320 + added
    zoo.convert_checkpoint("adapter", "out.pt", base="repo" if added else "repo/model.safetensors")
    state = torch.load("out.pt")
    assert torch.equal(state.get("lm_head.weight", state["model.embed_tokens.weight"]), merged.lm_head.weight)
    assert merged.config.tie_word_embeddings == torch.equal(merged.lm_head.weight, merged.model.embed_tokens.weight)


@pytest.mark.parametrize(
    ("kind", "layer"),
    [("GPT2LMHeadModel", "c_attn"), ("Qwen2ForCausalLM", "q_proj"), ("T5ForConditionalGeneration", "q")],
)
def test_added_tokens_in_other_families(kind, layer):
    model = tuned(kind=kind, added=3, target_modules=[layer], modules_to_save=["lm_head"])
    zoo.convert_checkpoint("adapter", "out/", base="repo")
    inputs = {"input_ids": NEW_IDS} | ({"decoder_input_ids": NEW_IDS} if "T5" in kind else {})
    torch.testing.assert_close(loaded()(**inputs).logits, model(**inputs).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_a_graph_gets_the_update_and_the_adapters_tokenizer():
    model = tuned(dtype=torch.bfloat16, added=3, modules_to_save=["embed_tokens", "lm_head"])
    zoo.convert_checkpoint("adapter", "out.onnx", base="repo")
    session = onnxruntime.InferenceSession("out.onnx")
    given = {"input_ids": NEW_IDS.numpy(), "attention_mask": torch.ones_like(NEW_IDS).numpy()}
    found = session.run(None, {entry.name: given[entry.name] for entry in session.get_inputs()})[0]
    torch.testing.assert_close(torch.from_numpy(found), model(NEW_IDS).logits, atol=1e-4, rtol=1e-4)
    zoo.convert_checkpoint("adapter", "out/", base="repo", kv_cache=True)
    assert len(transformers.AutoTokenizer.from_pretrained("out")) == read_json("out/config.json")["vocab_size"] == 323


def test_an_adapter_is_merged_into_the_base_that_it_names(cli):
    model = tuned()
    done = cli("convert", "adapter", "out/")
    assert done.status == 0 and "repo" in done.out + done.err
    torch.testing.assert_close(loaded()(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("named", [None, "/elsewhere/repo"])
def test_an_adapter_alone_is_asked_for_its_base(cli, named):
    tuned()
    config = Path("adapter/adapter_config.json")
    config.write_text(json.dumps(read_json(config) | {"base_model_name_or_path": named}))
    for arguments in (["out/"], ["out.gguf"], ["out.onnx"], ["out/", "--model", "hf:repo"]):
        done = cli("convert", "adapter", *arguments)
        assert done.status == 2 and "--base MODEL" in done.err
    assert sorted(os.listdir()) == ["adapter", "repo"]
