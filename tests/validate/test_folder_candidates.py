"""A folder is judged as transformers and sentence-transformers load it. Each fault has an honest twin."""

import shutil
from pathlib import Path

import pytest
import repos
import torch
import transformers
from model_folders import edit_json, read_json
from mutated import folder_models, folders
from safetensors.torch import load_file, save_file
from support import failed

import zoo

GENERATION, TOKENIZER, PROCESSOR = "generation_config.json", "tokenizer_config.json", "preprocessor_config.json"
CUT = {"direction": "Right", "max_length": 32, "strategy": "LongestFirst", "stride": 0}
WITH_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}" + folder_models.TEMPLATE


def copy_of(name, *without):
    shutil.copytree(folders.original(name)[0], "model")
    shutil.copytree("model", "copy", ignore=shutil.ignore_patterns(*without))


def judged(candidate="copy", **options):
    return zoo.validate_model("./model", candidate=candidate, **{"device": "cpu", "checks": "inference"} | options)


def edit_weights(change, path="copy/model.safetensors"):
    state = change({name: held.clone() for name, held in load_file(path).items()})
    Path(path).unlink()
    save_file(state, path, {"format": "pt"})


@pytest.mark.parametrize(
    ("name", "file", "key", "value", "row"),
    [
        ("roberta", "config.json", "pad_token_id", 0, "settings"),
        ("llama", "config.json", "sliding_window", 48, "settings"),
        ("llama", "config.json", "architectures", ["LlamaForSequenceClassification"], "settings"),
        ("llama", "config.json", "dtype", "bfloat16", "settings"),
        ("llama", "config.json", "max_position_embeddings", 16, "context length"),
        ("bert", TOKENIZER, "model_max_length", 16, "context length"),
        ("bert", TOKENIZER, "model_max_length", 10**6, "context length"),
        ("sentence-bert", "sentence_bert_config.json", "max_seq_length", 16, "context length"),
        ("bert", "config.json", "id2label", {0: "yes", 1: "maybe", 2: "no"}, "labels"),
        ("bert", "config.json", "problem_type", "multi_label_classification", "labels"),
        ("llama", GENERATION, "temperature", 1.5, "generation config"),
        ("t5", GENERATION, "num_beams", 1, "generation config"),
        ("t5", "config.json", "task_specific_params", {"translation": {"prefix": "say: "}}, "generation config"),
        ("vit", PROCESSOR, "resample", 0, "processor"),
        ("hubert", PROCESSOR, "do_normalize", False, "processor"),
        ("llama", TOKENIZER, "padding_side", "right", "tokenizer"),
        ("bert", TOKENIZER, "truncation_side", "left", "tokenizer"),
        ("bert", TOKENIZER, "model_input_names", ["input_ids", "attention_mask"], "tokenizer"),
        ("bert", "tokenizer.json", "post_processor", None, "tokenizer"),
        ("llama", "tokenizer.json", "decoder", None, "tokenizer"),
        ("llama", "tokenizer.json", "truncation", CUT, "tokenizer"),
        ("sentence-bert", "1_Pooling/config.json", "pooling_mode", "mean", "sentence steps"),
        ("sentence-bert", "config_sentence_transformers.json", "prompts", {}, "sentence steps"),
    ],
)
def test_a_setting_that_differs_is_named_and_can_be_allowed(name, file, key, value, row):
    copy_of(name)
    edit_json(f"copy/{file}", **{key: value})
    report = judged(allow=[row.replace(" ", "-")])
    assert any(one.allowed and one.name == row for one in report.checks)
    assert report.passed or row == "settings", report.summary
    summary = judged().summary
    assert summary.startswith(f"FAILED: weights {row}") and file in summary and key in summary, summary


def test_a_generation_setting_that_only_a_logits_processor_reads():
    repos.saved("whisper", "model")
    edit_json(f"model/{GENERATION}", max_initial_timestamp_index=50, _from_model_config=False)
    shutil.copytree("model", "copy")
    edit_json(f"copy/{GENERATION}", max_initial_timestamp_index=1)
    assert failed(report := judged()) == ["weights.generation config"] and "max_initial_timestamp" in report.summary


@pytest.mark.parametrize(
    ("name", "file", "changes"),
    [
        ("llama", "config.json", {"bos_token_id": 7, "own_note": 1, "is_causal": True, "max_position_embeddings": 99}),
        (
            "llama",
            "config.json",
            {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": None},
        ),
        ("bert", "config.json", {"problem_type": "single_label_classification", "initializer_range": 1.0}),
        ("llama", GENERATION, {"top_k": 50, "eos_token_id": [2], "transformers_version": "4.40.0"}),
        ("vit", PROCESSOR, {"size": 16, "image_processor_type": "ViTImageProcessorFast"}),
        ("sentence-bert", "sentence_bert_config.json", {"max_seq_length": 64, "do_lower_case": False}),
        ("sentence-bert", "1_Pooling/config.json", {"pooling_mode": ["cls"], "pooling_mode_mean_tokens": False}),
    ],
)
def test_what_the_library_reads_alike_passes(name, file, changes):
    copy_of(name)
    edit_json(f"copy/{file}", **changes)
    assert folder_models.same(folders.original(name)[1], folder_models.answers(name, "copy"))
    assert (report := judged(strict=True)).passed, report.summary


@pytest.mark.parametrize(
    ("name", "lost", "row"),
    [
        ("vit", PROCESSOR, "processor"),
        ("llama", GENERATION, "generation config"),
        ("llama", "config.json", "names and shapes"),
        ("llama", "model.safetensors", "names and shapes"),
        ("sentence-bert", "modules.json", "sentence steps"),
    ],
)
def test_a_lost_file_is_named(name, lost, row):
    copy_of(name, lost)
    assert failed(report := judged()) == [f"weights.{row}"] and lost in report.summary


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "gemma", "architectures": ["GemmaForCausalLM"]},
        {"model_type": "vit"},
        {"model_type": "lama"},
        {"hidden_size": "wide"},
        {"num_hidden_layers": 3},
        {"num_hidden_layers": 1},
        {"quantization_config": {"quant_method": "fp8"}},
    ],
)
def test_a_config_of_another_model_or_of_none_fails(changes):
    copy_of("llama")
    edit_json("copy/config.json", **changes)
    assert not (report := judged()).passed and "config.json" in f"{report.summary} {report.notes}"


@pytest.mark.parametrize("candidate", ["copy", "hf:copy"])
def test_weights_that_only_zoo_would_find_fail(candidate):
    copy_of("llama")
    assert judged(candidate, strict=True).passed
    edit_weights(lambda state: {f"_orig_mod.{name}": held for name, held in state.items()})
    assert "at random" in judged(candidate).summary and judged("copy/model.safetensors").passed


def test_codes_that_no_config_declares_fail():
    copy_of("llama")
    zoo.convert_checkpoint("model/model.safetensors", "copy/model.safetensors", quantize="int8-weights", force=True)
    assert "without a quantization_config" in judged().summary


def test_a_tokenizer_that_panics_fails():
    copy_of("llama")
    model = read_json("copy/tokenizer.json")["model"] | {"continuing_subword_prefix": "####"}
    edit_json("copy/tokenizer.json", model=model)
    assert failed(judged()) == ["weights.tokenizer"]


def test_a_repos_code_does_not_run():
    copy_of("llama")
    Path("copy/own.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w')")
    edit_json("copy/config.json", auto_map={"AutoConfig": "own.A", "AutoModelForCausalLM": "own.B"})
    edit_json(f"copy/{TOKENIZER}", auto_map={"AutoTokenizer": [None, "own.C"]})
    shutil.copytree("copy", "copy/custom_generate", ignore=shutil.ignore_patterns("[!o]*"))
    Path("copy/custom_generate/own.py").rename("copy/custom_generate/generate.py")
    assert judged().passed and not Path("ran").exists()
    Path("copy/adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert "adapter_config.json" in judged().summary


@pytest.mark.parametrize("factor", [1, 1000])
def test_a_folder_runs_in_the_type_that_it_declares(factor):
    module = repos.module("llama")
    for layer in (module.model.layers[0].mlp.up_proj, module.model.layers[0].mlp.down_proj):
        layer.weight.data *= factor
    module.save_pretrained("model")
    module.half().save_pretrained("copy")
    is_finite = bool(type(module).from_pretrained("copy")(torch.arange(32)[None]).logits.isfinite().all())
    assert judged().passed == is_finite == (factor == 1)


def test_a_copy_of_a_bfloat16_folder_has_lost_nothing():
    repos.module("gemma").bfloat16().save_pretrained("model")
    shutil.copytree("model", "copy")
    report = judged(strict=True)
    assert report.passed and not report.quality, report.summary


def test_a_dense_step_may_be_rounded_and_no_more():
    copy_of("sentence-bert")
    edit_weights(lambda state: {name: held.half() for name, held in state.items()}, "copy/2_Dense/model.safetensors")
    assert judged(strict=True).passed
    edit_weights(lambda state: state | {"linear.bias": -state["linear.bias"]}, "copy/2_Dense/model.safetensors")
    assert "2_Dense: linear.bias" in judged().summary


def test_strict_passes_a_graph_with_a_dense_step():
    copy_of("sentence-bert")
    zoo.convert_checkpoint("./model", "model.onnx")
    assert zoo.validate_model("./model", candidate="model.onnx", device="cpu", strict=True).passed


def test_strict_passes_a_module_that_also_returns_its_cache():
    copy_of("llama")
    port = transformers.AutoModelForCausalLM.from_pretrained("copy", use_cache=True)
    assert zoo.validate_model("./model", candidate=port, device="cpu", strict=True).passed


@pytest.mark.parametrize("file", ["chat_template.jinja", "additional_chat_templates/tool_use.jinja"])
def test_a_chat_template_that_drops_tools_fails(file):
    copy_of("llama")
    for folder in ("model", "copy"):
        Path(folder, file).parent.mkdir(exist_ok=True)
        Path(folder, file).write_text(f"{{# {folder} #}}{WITH_TOOLS}")
    assert judged(strict=True).passed
    Path("copy", file).write_text(folder_models.TEMPLATE)
    assert failed(report := judged()) == ["weights.chat template"] and "tools" in report.summary


@pytest.mark.parametrize("place", ["copy", "copy/onnx"])
def test_the_files_beside_a_graph_are_judged(place):
    copy_of("sentence-bert")
    Path("copy/model.safetensors").unlink()
    Path(place).mkdir(exist_ok=True)
    zoo.convert_checkpoint("./model", f"{place}/model.onnx")
    assert (report := judged()).passed, report.summary
    edit_json("copy/1_Pooling/config.json", pooling_mode="max")
    edit_json(f"copy/{TOKENIZER}", truncation_side="left")
    assert failed(judged()) == ["weights.tokenizer", "weights.sentence steps"]


@pytest.mark.parametrize("name", ["gpt2", "dinov2", "mixtral"])
def test_an_int8_file_keeps_its_encodings_under_saved_names(name):
    repos.saved(name, "model")
    if name == "gpt2":
        edit_weights(
            lambda state: state | {"transformer.h.0.attn.bias": torch.ones(1, 1, 9, 9).tril()},
            "model/model.safetensors",
        )
    zoo.convert_checkpoint("model/model.safetensors", "int8.safetensors", quantize="int8-weights")
    assert (report := judged("int8.safetensors")).passed, report.summary
    if name == "mixtral":
        swap = {"experts.0.": "experts.1.", "experts.1.": "experts.0."}
        state = load_file("model/model.safetensors")
        names = {key: next((key.replace(*pair) for pair in swap.items() if pair[0] in key), key) for key in state}
        save_file({names[key]: held for key, held in state.items()}, "swapped.safetensors")
        zoo.convert_checkpoint("swapped.safetensors", "int8.safetensors", quantize="int8-weights", force=True)
        assert "weights.tensors" in failed(judged("int8.safetensors"))


def test_a_pooler_may_be_unpublished_only_where_no_output_needs_it():
    encoder = transformers.ViTConfig(**folder_models.PATCHES)
    decoder = transformers.TrOCRConfig(vocab_size=32, d_model=16, decoder_layers=1, decoder_attention_heads=2)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    transformers.VisionEncoderDecoderModel(config).save_pretrained("reader")
    copy_of("bert")
    for folder in ("reader", "copy"):
        edit_weights(lambda state: {k: v for k, v in state.items() if "pooler" not in k}, f"{folder}/model.safetensors")
    assert not any("pooler" in name for name in zoo.load_model("./reader").state_dict())
    assert "pooler.dense" in judged().summary
    with pytest.raises(zoo.BadInput, match="pooler"):
        zoo.load_model("./copy")


@pytest.mark.parametrize("name", folders.DEVELOPED_ON)
def test_random_edits_are_judged_as_the_libraries_answer(name):
    honest = folders.runs(name, 1, faulty=False)
    assert honest["passed"] and not honest["changed"] and honest["tolerance"] < 1e-5, honest
    changed = [run for run in (folders.runs(name, seed, faulty=True) for seed in range(3)) if run["changed"]]
    assert changed and not [run for run in changed if run["passed"]]
