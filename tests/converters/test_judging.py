"""`convert` and `validate` have one judge, and a result says what that judge did not see."""

import os

import pytest
import torch
import transformers
from llama_programs import needs_the_llama_extra
from model_folders import edit_json, save_repo

import zoo
from zoo.converters.folder import compressed_tensors
from zoo.converters.gguf import storage
from zoo.pipeline.convert import to_folder
from zoo.pipeline.validate import memory
from zoo.validate.backends import streamed

LLAMA, GPT2 = "LlamaForCausalLM", "GPT2LMHeadModel"
SHORT = {"max_position_embeddings": 32, "num_hidden_layers": 1}
ANY_LOSS = {"max_kl": 9, "min_agreement": 0}
LLAMA_CPP, SLOW = needs_the_llama_extra, pytest.mark.slow


@pytest.fixture
def no_room(monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 0)
    monkeypatch.setattr(streamed, "_VALUES_AT_ONCE", 1)


def not_observed(result):
    return [gap["what"] for gap in result.unchecked if gap["kind"] == "not observed"]


@pytest.mark.parametrize(
    ("dest", "options"),
    [
        pytest.param("a.gguf", {}, marks=LLAMA_CPP),
        pytest.param("a.gguf", {"dtype": "fp16"}, marks=LLAMA_CPP),
        pytest.param("a.gguf", {"quantize": "q8_0"}, marks=LLAMA_CPP),
        ("a.onnx", {"kv_cache": True}),
        pytest.param("a.onnx", {"kv_cache": True, "dtype": "fp16"}, marks=SLOW),
        pytest.param("a.onnx", {"kv_cache": True, "quantize": "int8-weights"}, marks=SLOW),
        pytest.param("a.onnx", {"kv_cache": True, "quantize": "int8-dynamic"}, marks=SLOW),
        pytest.param("a.onnx", {"kv_cache": True, "quantize": "int4-weights"}, marks=SLOW),
        pytest.param("a.onnx", {}, marks=SLOW),
        pytest.param("out/", {"kv_cache": True}, marks=SLOW),
        ("a.safetensors", {"quantize": "int8-weights"}),
        ("a.pt", {"quantize": "int8-dynamic"}),
        ("out/", {"quantize": "int4-weights"}),
    ],
)
def test_a_language_model_that_convert_passes_is_passed_strictly(dest, options):
    save_repo(LLAMA, **SHORT)
    floors = ANY_LOSS if "quantize" in options else {}
    result = zoo.convert_checkpoint("hf:repo", dest, **options, **floors)
    report = zoo.validate_model("hf:repo", candidate=dest, strict=True, **floors)
    assert report.passed and not not_observed(result), (report.summary, result.unchecked)
    if floors:
        assert result.quality.figures == report.quality


@pytest.mark.parametrize(
    ("dest", "options"),
    [
        *(("a.onnx", {"quantize": mode}) for mode in (None, "int8-weights", "int8-dynamic", "int8-static")),
        ("a.onnx", {"dtype": "fp16"}),
        ("a.safetensors", {"quantize": "int8-weights"}),
        ("a.pt", {"quantize": "int8-dynamic"}),
    ],
)
def test_a_module_that_convert_passes_is_passed_strictly(dest, options):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU(), torch.nn.Flatten()
    model, inputs = torch.nn.Sequential(*layers, torch.nn.Linear(128, 16)).eval(), torch.randn(40, 3, 6, 6)
    result = zoo.convert_checkpoint(model, dest, inputs=inputs, **options)
    report = zoo.validate_model(model, candidate=dest, inputs=inputs, strict=True)
    assert report.passed and not not_observed(result), (report.summary, result.unchecked)


@pytest.mark.parametrize(
    "arguments",
    [["a.pt"], ["a.npz", "--dtype", "fp16"], ["a.pt", "--quantize", "int8-weights"], ["out/", "--dtype", "bf16"]],
)
def test_a_result_that_nothing_ran_says_so(cli, arguments):
    save_repo(LLAMA)
    assert "not observed: outputs (nothing ran the result" in cli("convert", "repo", *arguments).out
    (gap,) = cli("convert", "repo", *arguments, "--force", "--json").json["unchecked"]
    assert (gap["what"], gap["kind"]) == ("outputs", "not observed")


def test_a_floor_is_refused_for_a_folder_that_is_not_run_and_applies_to_one_that_is():
    save_repo(LLAMA, **SHORT)
    with pytest.raises(zoo.BadInput, match="nothing runs it"):
        zoo.convert_checkpoint("repo", "out/", dtype="bf16", max_kl=0)
    with pytest.raises(zoo.CheckFailed, match="KL"):
        zoo.convert_checkpoint("repo", "out/", checkpoint="repo/model.safetensors", dtype="fp16", max_kl=0)


@pytest.mark.filterwarnings("ignore::zoo.ZooWarning")
@pytest.mark.parametrize("dest", ["out/", "a.gguf"])
@pytest.mark.parametrize("change", ["activation", "frequencies", "rounded frequencies"])
def test_a_module_that_computes_something_else_than_its_config_is_refused(dest, change):
    save_repo(LLAMA, **SHORT)
    model = transformers.AutoModelForCausalLM.from_pretrained("repo")
    if change == "rounded frequencies":
        assert zoo.convert_checkpoint(model.bfloat16().float(), dest).files
        return
    if change == "activation":
        model.model.layers[0].mlp.act_fn = torch.nn.ReLU()
    else:
        model.model.rotary_emb.inv_freq *= 1.1
    if dest == "a.gguf":
        pytest.importorskip("llama_cpp")
    with pytest.raises(zoo.CheckFailed, match="discarded"):
        zoo.convert_checkpoint(model, dest)
    assert os.listdir() == ["repo"]


@pytest.mark.filterwarnings("ignore::zoo.ZooWarning")
def test_rounded_frequencies_pass_where_llama_cpp_is_missing(monkeypatch):
    monkeypatch.setattr("zoo.validate.backends.gguf.opening.why_no_llama_cpp", lambda: "it is not installed")
    save_repo(LLAMA, **SHORT)
    model = transformers.AutoModelForCausalLM.from_pretrained("repo").bfloat16().float()
    assert "llama.cpp" in [gap["what"] for gap in zoo.convert_checkpoint(model, "a.gguf").unchecked]


@pytest.mark.filterwarnings("ignore::zoo.ZooWarning")
@pytest.mark.parametrize("has_a_batch", [True, False])
def test_a_model_that_zoo_can_not_run_still_gets_a_folder_whose_weights_are_judged(has_a_batch, monkeypatch):
    config = transformers.PatchTSTConfig(d_model=8, ffn_dim=8, num_hidden_layers=1, num_attention_heads=1)
    model = transformers.PatchTSTModel(config)
    if not has_a_batch:
        monkeypatch.setattr("zoo.tasks.media.images.Images.own_shape", lambda _: None)
    result = zoo.convert_checkpoint(model, "out/", dtype="fp16")
    assert "outputs" in not_observed(result) and "tensors" in result.checks[-1]
    monkeypatch.setattr(to_folder.cast, "cast", lambda weights, *_: weights.mapped(doubled))
    with pytest.raises(zoo.CheckFailed, match="weights tensors"):
        zoo.convert_checkpoint(model, "other/", dtype="fp16")


def doubled(name, tensor):
    return zoo.checkpoints.arrays.from_array(tensor.numpy() * 2)


@pytest.mark.parametrize(("dtype", "factor", "passes"), [("fp16", 1, True), ("fp16", 3e4, False), ("bf16", 3e4, True)])
def test_a_folder_whose_activations_overflow_float16_is_discarded(dtype, factor, passes, cli):
    model = save_repo(LLAMA, **SHORT)
    model.model.layers[0].mlp.up_proj.weight.data *= factor
    model.save_pretrained("repo")
    assert cli("convert", "repo", "out/", "--dtype", dtype).status == (0 if passes else 1)
    assert os.path.exists("out") == passes


def test_a_folder_of_a_class_that_transformers_lacks_is_still_cast():
    save_repo(LLAMA, **SHORT)
    edit_json("repo/config.json", architectures=["OwnForCausalLM"], model_type="own")
    (gap,) = zoo.convert_checkpoint("repo", "out/", dtype="fp16").unchecked
    assert "OwnForCausalLM" in gap["why"]


@LLAMA_CPP
def test_a_head_that_differs_from_the_table_that_it_is_tied_to_stays():
    save_repo(LLAMA, **SHORT, tie_word_embeddings=False)
    edit_json("repo/config.json", tie_word_embeddings=True)
    assert any("a head of their own" in note for note in zoo.convert_checkpoint("repo", "a.gguf").notes)


@pytest.mark.filterwarnings("ignore::zoo.ZooWarning")
def test_the_source_of_a_gguf_file_may_be_quantized_or_name_no_class():
    save_repo(LLAMA, **SHORT)
    zoo.convert_checkpoint("repo", "int4/", quantize="int4-weights", **ANY_LOSS)
    edit_json("int4/config.json", architectures=None)
    assert zoo.convert_checkpoint("hf:int4", "a.gguf", dtype="fp32").quality.snr_db > 50


@pytest.mark.parametrize(
    ("name", "dest", "mode"),
    [
        pytest.param(GPT2, "a.gguf", "q8_0", marks=LLAMA_CPP),
        pytest.param(LLAMA, "a.gguf", "q4_0", marks=LLAMA_CPP),
        (LLAMA, "out/", "int4-weights"),
    ],
)
def test_a_model_too_large_for_float32_is_still_measured_and_the_rest_is_listed(name, dest, mode, request):
    sizes = {"n_positions": 32, "n_inner": 544} if name == GPT2 else SHORT | {"intermediate_size": 544}
    save_repo(name, dtype=torch.bfloat16, **sizes)
    whole = zoo.convert_checkpoint("repo", dest, quantize=mode, **ANY_LOSS)
    request.getfixturevalue("no_room")
    result = zoo.convert_checkpoint("repo", dest, quantize=mode, force=True, **ANY_LOSS)
    assert result.quality.snr_db == pytest.approx(whole.quality.snr_db, abs=0.5)
    assert "inference outputs" in not_observed(result) and "tensors" in result.checks[-1]
    with pytest.raises(zoo.CheckFailed, match="KL"):
        zoo.convert_checkpoint("repo", dest, quantize=mode, force=True, max_kl=1e-9)


@pytest.mark.parametrize("dest", ["a.gguf", "out/"])
def test_a_wrong_row_in_the_last_slice_of_such_a_model_is_found(dest, no_room, monkeypatch):
    save_repo(LLAMA, **SHORT, intermediate_size=544)

    def shifted(rows):
        rows = rows.copy()
        rows[-1] = rows[-2] if len(rows) == 544 else rows[-1]
        return rows

    encoded, tensors, arrays = storage.encoded, compressed_tensors.tensors, zoo.checkpoints.arrays
    monkeypatch.setattr(storage, "encoded", lambda *given: arrays.from_array(shifted(encoded(*given).numpy())))
    monkeypatch.setattr(compressed_tensors, "tensors", lambda rows, *rest: tensors(shifted(rows), *rest))
    with pytest.raises(zoo.CheckFailed, match=r"weights tensors: .*mlp"):
        zoo.convert_checkpoint("repo", dest, quantize="q8_0" if dest == "a.gguf" else "int4-weights", **ANY_LOSS)


def test_without_room_or_llama_cpp_nothing_runs_the_file_and_the_result_says_so(no_room, monkeypatch):
    save_repo(LLAMA, **SHORT)
    monkeypatch.setattr("zoo.validate.backends.gguf.opening.why_no_llama_cpp", lambda: "it is not installed")
    result = zoo.convert_checkpoint("repo", "a.gguf", quantize="q8_0")
    assert result.quality is None and {"llama.cpp", "quality", "inference outputs"} <= set(not_observed(result))
