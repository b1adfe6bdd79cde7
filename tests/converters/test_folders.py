"""Stock transformers is the judge of every folder."""

import codecs
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from model_folders import byte_tokenizer, edit_json, read_json, save_repo, tiny
from safetensors.torch import load_file, save_file
from support import MODERN, assert_same_state, factory

import zoo

LLAMA, VIT = "LlamaForCausalLM", "ViTForImageClassification"


def stock(folder="out"):
    kind = getattr(transformers, read_json(f"{folder}/config.json")["architectures"][0])
    model, found = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values()), found
    return model


def assert_holds(model, folder="out"):
    loaded = stock(folder)
    assert loaded.dtype == model.dtype
    assert_same_state(loaded.to(model.dtype).state_dict(), model.state_dict())  # T5 widens some layers as it loads.


def save_adapter(layer, shape, folder="adapter"):
    """What it adds to the layer's weight."""
    down, up = torch.linspace(-1, 1, 2 * shape[1]).view(2, -1), torch.linspace(1, 2, 2 * shape[0]).view(-1, 2)
    os.mkdir(folder)
    factors = {f"base_model.model.{layer}.lora_{side}.weight": value for side, value in (("A", down), ("B", up))}
    save_file(factors, f"{folder}/adapter_model.safetensors")
    Path(folder, "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 1}))
    return up @ down / 2


@pytest.mark.parametrize("name", [LLAMA, VIT, "MixtralForCausalLM", "T5ForConditionalGeneration", "CLIPModel"])
def test_a_folder_keeps_its_types_or_takes_the_one_asked_for(name):
    model = save_repo(name, dtype=torch.bfloat16)
    zoo.convert_checkpoint("hf:repo", "out/")
    assert_holds(model)
    result = zoo.convert_checkpoint("repo", Path("out"), to="Folder", dtype="fp16", shard_size="20KB", force=True)
    assert_holds(model.half())
    assert "bfloat16" not in Path("out/config.json").read_text() and not Path("out/model.safetensors").exists()
    assert result.files[0] == Path("out/model.safetensors.index.json") and set(result.files) == set(
        Path("out").iterdir()
    )
    for copied in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        assert Path("out", copied).read_bytes() == Path("repo", copied).read_bytes()


def test_what_is_spared_is_not_rounded_on_loading_either():
    model = save_repo(LLAMA)
    model.model.norm.weight.data[0] = 1e6
    model.save_pretrained("repo")
    zoo.convert_checkpoint("repo", "out/", dtype="fp16", keep_float="model.norm")
    assert load_file("out/model.safetensors")["model.embed_tokens.weight"].dtype == torch.float16
    assert torch.equal(stock().model.norm.weight, model.model.norm.weight)


@pytest.mark.filterwarnings("ignore::zoo.ZooWarning")
@pytest.mark.parametrize("is_exact", [False, True])
def test_a_module_of_two_types_loads_with_its_values(is_exact):
    model = tiny(LLAMA).bfloat16()
    model.model.norm.weight.data = model.model.norm.weight.data.float() / (2 if is_exact else 3)
    zoo.convert_checkpoint(model, "out/")
    assert stock().dtype == (torch.bfloat16 if is_exact else torch.float32)
    assert torch.equal(stock().model.norm.weight.float(), model.model.norm.weight)


def test_a_folder_is_written_without_torch():
    save_repo(LLAMA, dtype=torch.bfloat16)
    code = "import sys, zoo; zoo.convert_checkpoint('hf:repo', 'out/', dtype='fp32'); print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


@pytest.mark.parametrize("name", [LLAMA, "GPT2LMHeadModel", "BertForMaskedLM", "T5ForConditionalGeneration"])
@pytest.mark.parametrize("pickled", [False, True])
def test_ties_are_stored_once(name, pickled):
    model = save_repo(name)
    once = load_file("repo/model.safetensors").keys()
    os.remove("repo/model.safetensors")
    if pickled:
        torch.save(model.state_dict(), "repo/pytorch_model.bin")
    else:
        copies = {key: held.clone() for key, held in model.state_dict().items() if held.ndim == 2 or key in once}
        save_file(copies, "repo/model.safetensors")
    zoo.convert_checkpoint("repo", "out/")
    assert_holds(model)
    assert len(load_file("out/model.safetensors")) == len(once)


@pytest.mark.parametrize("stated", [True, False])
def test_a_shared_tensor_that_the_class_does_not_tie_is_stored_twice(stated):
    model = save_repo(LLAMA)
    os.remove("repo/model.safetensors")
    torch.save(model.state_dict(), "repo/pytorch_model.bin")
    config = read_json("repo/config.json") | {"tie_word_embeddings": False}
    Path("repo/config.json").write_text(json.dumps({k: v for k, v in config.items() if stated or "tie" not in k}))
    zoo.convert_checkpoint("repo", "out/")
    assert_holds(model)


def test_what_is_not_copied_is_reported_and_a_folder_as_people_save_it_is_read(cli):
    model = save_repo(LLAMA)
    for name in ("own.py", "notes.txt", "tf_model.h5", "LICENSE", ".DS_Store"):
        Path("repo", name).write_text("open('ran', 'w')")
    edit_json("repo/config.json", auto_map={"AutoModel": "own.Own"}, dtype="float16")
    Path("repo/tokenizer.json").rename("repo/Tokenizer.JSON")
    for path in (Path("repo/config.json"), Path("repo/tokenizer_config.json")):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    outcome = cli("convert", "repo", "out/")
    assert "not copied: notes.txt, own.py, tf_model.h5\n" in outcome.out and "own code" in outcome.err
    assert "config says float16, and the tensors are float32" in outcome.out
    assert Path("out/LICENSE").exists() and not Path("ran").exists()
    assert_holds(model)
    assert transformers.AutoTokenizer.from_pretrained("out").encode("a work") == byte_tokenizer().encode("a work").ids


def test_sentence_transformers_modules_come_along():
    model = save_repo("BertModel")
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Normalize": "Normalize"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    Path("repo/modules.json").write_text(json.dumps(modules))
    for name in ("1_Pooling", "2_Dense"):
        os.mkdir(f"repo/{name}")
        Path("repo", name, "config.json").write_text(json.dumps({"of": name}))
    dense = {"linear.weight": torch.linspace(-1, 1, 256).view(8, 32)}
    torch.save(dense, "repo/2_Dense/pytorch_model.bin")
    for force in (False, True):
        assert not zoo.convert_checkpoint("repo", "out/", dtype="fp16", force=force).skipped
    assert_holds(model.half())
    assert_same_state(load_file("out/2_Dense/model.safetensors"), {"linear.weight": dense["linear.weight"].half()})
    assert read_json("out/1_Pooling/config.json") == {"of": "1_Pooling"} and Path("out/3_Normalize").is_dir()


def test_a_new_heads_class_count_reaches_the_config():
    save_repo(VIT)
    tuned = tiny(VIT, seed=1, num_labels=7).bfloat16()
    torch.save({f"module.{name}": held for name, held in tuned.state_dict().items()}, "tuned.pt")
    tuned.save_pretrained("saved")
    zoo.convert_checkpoint("tuned.pt", "out/", model="hf:repo")
    zoo.convert_checkpoint("repo", "again/", checkpoint="saved/model.safetensors")
    for folder in ("out", "again"):
        assert_holds(tuned, folder)
        assert load_file(f"{folder}/model.safetensors").keys() == load_file("saved/model.safetensors").keys()


def test_names_that_stock_loaders_would_miss_are_fitted():
    model = save_repo(LLAMA)
    save_file({f"_orig_mod.{k}": v for k, v in load_file("repo/model.safetensors").items()}, "repo/model.safetensors")
    zoo.convert_checkpoint("repo", "out/")
    assert_holds(model)


def test_model_arguments_reach_the_config_and_zoos_own_settings_do_not():
    save_repo(LLAMA)
    options = {"random_weights": True, "model_args": {"num_hidden_layers": 1}, "seed": 3}
    zoo.convert_checkpoint("hf:repo", "out/", **options)
    assert_holds(zoo.load_model("hf:repo", **options))
    assert read_json("out/config.json") == read_json("repo/config.json") | {"num_hidden_layers": 1}
    assert read_json("out/generation_config.json") == read_json("repo/generation_config.json")


@pytest.mark.parametrize("layer", ["model.layers.1.mlp.up_proj", "lm_head"])
@pytest.mark.parametrize("base", ["repo", "hf:repo"])
def test_a_merge_is_rounded_once_and_may_undo_a_tie(layer, base):
    expected = {name: held.float() for name, held in save_repo(LLAMA, dtype=torch.bfloat16).state_dict().items()}
    expected[f"{layer}.weight"] += save_adapter(layer, expected[f"{layer}.weight"].shape)
    Path("adapter/chat_template.jinja").write_text("tuned")
    zoo.convert_checkpoint("adapter", "out/", base=base, dtype="fp32")
    torch.testing.assert_close(stock().state_dict(), expected)
    assert read_json("out/config.json")["tie_word_embeddings"] == (layer != "lm_head")
    assert Path("out/chat_template.jinja").read_text() == "tuned" and Path("out/tokenizer.json").exists()


def test_a_module_brings_the_tokenizer_that_it_was_loaded_with():
    save_repo(LLAMA, dtype=torch.bfloat16)
    model = transformers.AutoModelForCausalLM.from_pretrained("repo").train()
    model.generation_config.max_new_tokens = 7
    before = model.config.to_dict()
    zoo.convert_checkpoint(model, "out/", dtype="fp32")
    assert model.training and model.dtype == torch.bfloat16 and model.config.to_dict() == before
    assert_holds(model.float())
    assert stock().generation_config.max_new_tokens == 7 and Path("out/tokenizer.json").exists()
    model.resize_token_embeddings(330, mean_resizing=False)
    with pytest.warns(zoo.ZooWarning, match="vocabulary"):
        zoo.convert_checkpoint(model, "out/", force=True)
    assert_holds(model)
    assert not Path("out/tokenizer.json").exists()


@pytest.mark.filterwarnings("ignore::zoo.ZooWarning")
def test_a_module_that_its_config_does_not_describe_is_refused():
    model = tiny(VIT)
    model.classifier = torch.nn.Linear(32, 5)
    with pytest.raises(zoo.CheckFailed, match="discarded"):
        zoo.convert_checkpoint(model, "out/")
    assert os.listdir() == []


def test_another_librarys_codes_keep_their_config_and_real_values_lose_it():
    source = MODERN / "gptq" / "model"
    zoo.convert_checkpoint(source, "same/")
    assert read_json("same/config.json") == read_json(source / "config.json")
    assert Path("same/quantize_config.json").exists()
    zoo.convert_checkpoint(source, "out/", dtype="fp32")
    expected, found = load_file(MODERN / "gptq" / "expected.safetensors"), stock().state_dict()
    torch.testing.assert_close({name: found[name] for name in expected}, expected, check_dtype=False)
    assert not Path("out/quantize_config.json").exists()


def test_refusals(cli):
    save_repo(LLAMA)
    shutil.copytree("repo", "cut")
    Path("cut/tokenizer.json").write_text('{"version": ')
    told = cli("convert", "repo", "int8.safetensors", "--quantize", "int8-weights").out
    assert "only zoo's loader" in told
    for arguments, why in (
        (["repo", "out/", "--quantize", "int8-weights"], "codes"),
        (["int8.safetensors", "out/", "--model", "hf:repo"], "codes"),
        (["repo/model.safetensors", "out/"], "--model"),
        (["resnet18", "out/"], "not a transformers model"),
        ([factory("mlp"), "out/"], "not one of transformers"),
        (["repo", "repo/", "--force"], "holds the source"),
        (["repo/model.safetensors", "cut/", "--model", "hf:cut", "--force"], "holds the source"),
        (["cut", "out/"], "tokenizer.json is not valid JSON"),
    ):
        outcome = cli("convert", *arguments)
        assert outcome.status == 2 and why in outcome.err, arguments
    assert sorted(os.listdir()) == ["cut", "int8.safetensors", "repo"]


@pytest.mark.parametrize("name", [LLAMA, VIT, "MixtralForCausalLM"])
@pytest.mark.parametrize("types", [(torch.bfloat16,) * 2, (torch.float32, torch.float16), (torch.float64,) * 2])
def test_a_file_has_the_modules_names_and_the_repos_types(name, types, cli):
    model = tiny(name)
    for held in model.parameters():
        held.data = (held.data.double() / 3).to(types[held.ndim > 1])
    model.save_pretrained("repo")
    zoo.convert_checkpoint("hf:repo", "a.safetensors")
    found, expected = zoo.load_checkpoint("a.safetensors"), model.state_dict()
    if types[0] == torch.float64 and "Mixtral" in name:  # Joined tensors have passed through float32.
        expected = {
            key: held.float().double() if "gate_up" in key or "down" in key else held for key, held in expected.items()
        }
    assert_same_state(found, expected)
    assert cli("diff", "hf:repo", "a.safetensors").status == 0


def test_a_folder_is_a_model_only_where_one_is_needed():
    save_repo(LLAMA)
    zoo.convert_checkpoint("repo", "plain.pt")
    assert "lm_head.weight" not in zoo.load_checkpoint("plain.pt")
    result = zoo.convert_checkpoint("repo", "int8.pt", quantize="int8-dynamic", min_snr=5, min_agreement=0)
    assert result.quality.top1_agreement is not None
    with zoo.open_checkpoint("int8.pt") as written:
        assert written.provenance["source"] == "hf:repo"


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(
    "repo", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny", "sentence-transformers/all-MiniLM-L6-v2"]
)
def test_real_repos_and_again_offline(repo):
    zoo.convert_checkpoint(f"hf:{repo}", "out/")
    loaded = stock()
    assert_same_state(loaded.state_dict(), type(loaded).from_pretrained(repo).state_dict())
    assert transformers.AutoProcessor.from_pretrained("out") is not None
    command = [sys.executable, "-m", "zoo", "convert", f"hf:{repo}", "offline/"]
    subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True)
    assert sorted(os.listdir("offline")) == sorted(os.listdir("out"))
