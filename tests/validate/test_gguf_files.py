"""Anyone's GGUF file as a candidate: honest ones pass, and each kind of fault that real conversions had fails."""

import os
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from llama_programs import needs_llama_cpp, needs_the_llama_extra
from model_folders import TEMPLATE, byte_tokenizer, edit_json, save_repo
from tokenizers import pre_tokenizers, processors

import zoo
from zoo.models.gguf import engine
from zoo.validate.backends.gguf import gguf_settings

LLAMA, GPT2, QWEN2, MISTRAL = "LlamaForCausalLM", "GPT2LMHeadModel", "Qwen2ForCausalLM", "MistralForCausalLM"
SHORT = {"max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED = {"original_max_position_embeddings": 16, "rope_theta": 300.0}
ANY_LOSS = {"max_kl": 9, "min_agreement": 0}


@pytest.fixture
def without_llama_cpp(monkeypatch):
    monkeypatch.setattr(engine, "find_spec", lambda name: None)


@pytest.fixture
def weights_unseen(monkeypatch):
    monkeypatch.setattr("zoo.validate.engine.run.compare", lambda case: (case, []))
    monkeypatch.setattr("zoo.validate.engine.run._handed_over", lambda case: ())


def written(name=LLAMA, tokenizer=None, options=None, **changes):
    save_repo(name, tokenizer=tokenizer, **({"n_positions": 64} if name == GPT2 else SHORT) | changes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "find_spec", lambda name: None)
        zoo.convert_checkpoint("repo", "a.gguf", **options or {})


def rewritten(keys=None, tensors=None, kind="F32"):
    """As another converter would write it. A change is a value, None to drop one, or a function of the old one."""

    def changed(old, changes):
        new = {name: change(old.get(name)) if callable(change) else change for name, change in (changes or {}).items()}
        return {name: value for name, value in (old | new).items() if value is not None}

    reader = gguf.GGUFReader("a.gguf")
    fields = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    fields = changed(fields, keys)
    writer = gguf.GGUFWriter("b.gguf", fields.pop("general.architecture"))
    for name, value in fields.items():
        is_count = type(value) is int
        writer.add_key_value(name, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value))
    for name, values in changed({one.name: np.array(one.data) for one in reader.tensors}, tensors).items():
        stored = gguf.GGMLQuantizationType[kind if values.ndim == 2 and "position" not in name else "F32"]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values, np.float32), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return "b.gguf"


def judged(path="a.gguf", allow=(), **options):
    allow = [*allow, *["llama.cpp"] * bool(engine.why_no_llama_cpp())]
    return zoo.validate_model("hf:repo", candidate=path, checks="inference", allow=allow, **options)


def row(report, name):
    return next(check for check in report.checks if check.name == name)


@needs_the_llama_extra
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (LLAMA, {"rope_parameters": LLAMA3 | SCALED, "attention_bias": True, "tie_word_embeddings": False}),
        (GPT2, {}),
        (QWEN2, {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
        ("Qwen3ForCausalLM", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0} | SCALED}),
    ],
)
def test_a_float32_file_agrees_in_llama_cpp(name, changes):
    written(name, **changes)
    report = judged()
    assert report.passed and report.executor == "llama.cpp", report.summary
    assert all(
        row(report, name).error < 1e-5 for name in ("outputs", "cached decoding", "left padding", "far positions")
    )
    assert [entry.what for entry in report.unchecked] == ["inference layers"]


@needs_the_llama_extra
@pytest.mark.parametrize(("name", "kind"), [(LLAMA, "F16"), (QWEN2, "BF16"), (GPT2, "Q4_0"), (LLAMA, "Q8_0")])
def test_a_rounded_file_passes_with_its_loss_and_its_float_copy_is_exact(name, kind):
    written(name)
    report = judged(rewritten(kind=kind), **ANY_LOSS)
    assert report.passed, report.summary
    assert row(report, "float32 outputs").error < 1e-5 and row(report, "KL").error > 0
    assert kind != "Q8_0" or not row(report, "tensors").allowances  # Its scale's own rounding is no compensation.


@needs_the_llama_extra
@pytest.mark.parametrize("name", [LLAMA, GPT2])
def test_zoos_own_four_bits_run_before_they_are_published_and_pass(name):
    save_repo(name, **{"n_positions": 64} if name == GPT2 else SHORT | {"tie_word_embeddings": False})
    result = zoo.convert_checkpoint("repo", "a.gguf", quantize="q4_0", **ANY_LOSS)
    assert any(check.startswith("validated in llama.cpp") for check in result.checks)
    assert {gap["kind"] for gap in result.unchecked} == {"not applicable"}
    assert judged(**ANY_LOSS).passed


@needs_the_llama_extra
@needs_llama_cpp
def test_llama_cpps_own_k_types_pass_also_when_split():
    written(hidden_size=256, intermediate_size=256, num_hidden_layers=1, tie_word_embeddings=False)
    for command in ("llama-quantize a.gguf k.gguf Q4_K_M 1", "llama-gguf-split --split-max-tensors 5 k.gguf part"):
        subprocess.run(command.split(), capture_output=True, check=True)
    report = judged("part-00002-of-00003.gguf", **ANY_LOSS)
    assert report.passed and report.executor == "llama.cpp", report.summary


@pytest.mark.parametrize("has_llama_cpp", [pytest.param(True, marks=needs_the_llama_extra), False])
def test_a_second_copy_of_a_tied_head_is_judged_as_the_table(has_llama_cpp, request):
    if not has_llama_cpp:
        request.getfixturevalue("without_llama_cpp")
    written()
    table = np.array(next(one for one in gguf.GGUFReader("a.gguf").tensors if one.name == "token_embd.weight").data)
    report = judged(rewritten(tensors={"output.weight": table}, kind="Q8_0"))
    assert report.passed and ("llama.cpp" in [entry.what for entry in report.unchecked]) != has_llama_cpp
    assert "ties it to" in judged(rewritten(tensors={"output.weight": table[::-1]}, kind="Q8_0")).summary


def in_halves(heads):
    return lambda rows: rows.reshape(heads, -1, 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


def scaled_row(rows):
    return rows * np.where(np.arange(len(rows)) == 3, 1.6, 1)[:, None]


def digits_apart():
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    return byte_tokenizer(pre_tokenizers.Sequence(steps))


def with_bos():
    tokenizer = byte_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


TOKENS = "tokenizer.ggml."
# The model, the file's changed keys and tensors, and words of the verdict.
FAULTS = {
    "q not permuted": ({}, {}, {"blk.1.attn_q.weight": in_halves(4)}, "starts in model.layers.1.self_attn.q_proj"),
    "k by the wrong count": (
        {},
        {},
        {"blk.0.attn_k.weight": in_halves(4)},
        "starts in model.layers.0.self_attn.k_proj",
    ),
    "a scaled row": ({}, {}, {"blk.1.ffn_up.weight": scaled_row}, "starts in model.layers.1.mlp.up_proj"),
    "a lost column": ({}, {}, {"blk.1.ffn_up.weight": lambda rows: rows * (np.arange(32) != 5)}, "up_proj"),
    "a bias dropped": ({"name": QWEN2}, {}, {"blk.1.attn_v.bias": None}, "v_proj.bias"),
    "a head dropped": ({"tie_word_embeddings": False}, {}, {"output.weight": None}, "lm_head"),
    "no rotary factors": ({"rope_parameters": LLAMA3 | SCALED}, {}, {"rope_freqs.weight": None}, "left out"),
    "the default base": ({"rope_parameters": {"rope_theta": 1e5}}, {"llama.rope.freq_base": None}, {}, "freq_base"),
    "no scaling": (
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0}},
        {"llama.rope.scaling.factor": None},
        {},
        "rope.scaling",
    ),
    "a fixed epsilon": ({"rms_norm_eps": 1e-5}, {"llama.attention.layer_norm_rms_epsilon": 1e-6}, {}, "it is 1e-06"),
    "half the dimensions": ({}, {"llama.rope.dimension_count": 4}, {}, "dimension_count"),
    "a mask that is not causal": ({}, {"llama.attention.causal": False}, {}, "causal"),
    "a window ignored": ({"name": MISTRAL, "sliding_window": 40}, {"llama.context_length": 64}, {}, "window of 40"),
    "a window off by one": (
        {"name": MISTRAL, "sliding_window": 40},
        {"llama.attention.sliding_window": 41},
        {},
        "is 41",
    ),
    "no pre-tokenizer": ({}, {f"{TOKENS}pre": None}, {}, "tokenizer.ggml.pre"),
    "another pre-tokenizer": ({"tokenizer": digits_apart}, {f"{TOKENS}pre": "gpt-2"}, {}, "'smollm'"),
    "special tokens split": ({}, {f"{TOKENS}token_type": lambda kinds: [1] * len(kinds)}, {}, "split into pieces"),
    "merges lost": ({}, {f"{TOKENS}merges": lambda merges: merges[:-1]}, {}, "merges"),
    "BOS missing": ({"tokenizer": with_bos}, {f"{TOKENS}add_bos_token": None}, {}, "it adds []"),
    "BOS doubled": ({}, {f"{TOKENS}add_bos_token": True}, {}, "it adds [0]"),
    "another end": ({}, {f"{TOKENS}eos_token_id": 7}, {}, "eos_token_id"),
    "another template": ({}, {"tokenizer.chat_template": "{{ bos_token }}" + TEMPLATE}, {}, "chat template"),
    "no template": ({}, {"tokenizer.chat_template": None}, {}, "has none"),
}


@pytest.mark.filterwarnings("ignore:.*sliding window")
@pytest.mark.parametrize("has_llama_cpp", [pytest.param(True, marks=[needs_the_llama_extra, pytest.mark.slow]), False])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_in_a_four_bit_file_whatever_its_loss(fault, has_llama_cpp, request):
    if not has_llama_cpp:
        request.getfixturevalue("without_llama_cpp")
    model, keys, tensors, words = FAULTS[fault]
    written(**model | {"tokenizer": model.get("tokenizer", byte_tokenizer)()})
    report = judged(rewritten(keys, tensors, "Q4_0"), input_shape=(8,), batch_size=2, **ANY_LOSS)
    told = [report.summary, *(f"{check.tensor}: {check.reason}" for check in report.failed_checks)]
    assert not report.passed and words in " ".join(told), told


def test_a_model_with_exact_gelu_is_not_what_llama_cpp_computes(without_llama_cpp):
    written(GPT2)
    edit_json("repo/config.json", activation_function="gelu")
    assert "activation_function='gelu'" in judged().summary


@needs_the_llama_extra
@pytest.mark.parametrize(
    ("keys", "culprit"),
    [
        ({"llama.rope.freq_base": 9e3}, "model.layers.0.self_attn"),
        ({"llama.attention.layer_norm_rms_epsilon": 1e-4}, "model.layers.0.input_layernorm"),
    ],
)
def test_the_float_copy_shows_a_fault_below_the_noise_and_names_its_block(keys, culprit, monkeypatch):
    written()
    monkeypatch.setattr(gguf_settings, "check", lambda *_: ())
    report = judged(rewritten(keys, kind="Q4_0"), **ANY_LOSS)
    assert (report.failed_checks[0].name, report.culprit) == ("float32 outputs", culprit)


@needs_the_llama_extra
@pytest.mark.parametrize(
    ("name", "tensor", "culprit"),
    [
        (LLAMA, "blk.1.attn_norm", "model.layers.1.input_layernorm"),
        (LLAMA, "blk.1.attn_output", "model.layers.1.self_attn"),
        (LLAMA, "blk.0.ffn_norm", "model.layers.0.post_attention_layernorm"),
        (LLAMA, "blk.1.ffn_down", "model.layers.1.mlp"),
        (LLAMA, "output_norm", "model.norm"),
        (LLAMA, "output", "lm_head"),
        (GPT2, "blk.1.attn_output", "transformer.h.1.attn"),
        (GPT2, "blk.0.ffn_down", "transformer.h.0.mlp"),
    ],
)
def test_llama_cpps_values_alone_place_a_fault(name, tensor, culprit, weights_unseen):
    written(name, **{"tie_word_embeddings": False} if name == LLAMA else {})
    report = judged(rewritten(tensors={f"{tensor}.weight": lambda values: values * 1.01}))
    assert (report.failed_checks[0].name, report.culprit) == ("outputs", culprit)


@needs_the_llama_extra
def test_a_fault_in_one_faint_token_of_the_longest_text_is_placed(weights_unseen):
    """The first token's values are a million times larger, and the shorter text and the padding lack that token."""
    model = save_repo(LLAMA, **SHORT, tie_word_embeddings=False)
    model.model.embed_tokens.weight.data[5] *= 1e6
    model.save_pretrained("repo")
    zoo.convert_checkpoint("repo", "a.gguf")
    table = {"token_embd.weight": lambda rows: rows * np.where(np.arange(len(rows)) == 9, 1.05, 1)[:, None]}
    ids, mask = torch.tensor([[5, 6, 7, 7, 7], [5, 6, 8, 9, 7]]), torch.tensor([[1, 1, 0, 0, 0], [1, 1, 1, 1, 0]])
    report = judged(rewritten(tensors=table), inputs={"input_ids": ids, "attention_mask": mask})
    assert report.culprit == "model.embed_tokens"


@needs_the_llama_extra
def test_a_wrong_token_in_the_padding_takes_no_blame(weights_unseen):
    written(tie_word_embeddings=False)
    changes = {"token_embd.weight": lambda rows: rows + (np.arange(len(rows)) == 7)[:, None]}
    changes["blk.1.ffn_down.weight"] = lambda values: values * 1.01
    inputs = {"input_ids": torch.tensor([[5, 6, 8, 7]]), "attention_mask": torch.tensor([[1, 1, 1, 0]])}
    assert judged(rewritten(tensors=changes), inputs=inputs).culprit == "model.layers.1.mlp"


@needs_the_llama_extra
@pytest.mark.parametrize("longest", [64, 48])
def test_a_crash_on_a_long_text_alone_is_a_failure(longest, monkeypatch):
    written()
    logits = engine.Engine.logits

    def crashing(own, tokens, *rest):
        return logits(own, tokens + 10**6 * (len(tokens) > longest), *rest)

    monkeypatch.setattr(engine.Engine, "logits", crashing)
    failed = judged(input_shape=(8,)).failed_checks
    assert [(one.name, "invalid token" in one.reason) for one in failed] == [("far positions", True)] * (longest < 64)


@pytest.mark.parametrize(("length", "passes"), [(512, True), (511, False), (16, False)])
def test_a_shorter_context_fails_unless_it_is_allowed(length, passes):
    written(max_position_embeddings=512)
    path = rewritten({"llama.context_length": length})
    assert [one.name for one in judged(path).failed_checks] == ["context length"] * (not passes)
    assert judged(path, allow=["context-length"]).passed


@needs_the_llama_extra
def test_activations_that_overflow_float16_fail():
    model = save_repo(LLAMA, **SHORT)
    with torch.no_grad():
        model.model.layers[1].self_attn.v_proj.weight *= 5e4
    model.save_pretrained("repo")
    with pytest.raises(zoo.CheckFailed, match="overflow float16"):
        zoo.convert_checkpoint("repo", "a.gguf", dtype="fp16")
    zoo.convert_checkpoint("repo", "a.gguf")
    report = judged(rewritten(kind="F16"))
    assert row(report, "outputs").status == "failed" and report.culprit == "model.layers.1.self_attn"


@needs_the_llama_extra
def test_a_file_that_ends_at_the_window_passes_and_says_what_is_beyond():
    with pytest.warns(zoo.ZooWarning, match="sliding window"):
        written(MISTRAL, sliding_window=24)
    report = judged(rewritten(kind="Q8_0"))
    assert report.passed and "the sliding window" in [entry.what for entry in report.unchecked], report.summary


@needs_the_llama_extra
def test_a_file_that_llama_cpp_refuses_is_a_failed_check_with_its_log(cli):
    written()
    outcome = cli("validate", "hf:repo", "--candidate", rewritten({f"{TOKENS}pre": "unheard-of"}))
    assert outcome.status == 1 and "unknown pre-tokenizer type" in outcome.out


@pytest.mark.parametrize("command", ["validate", "convert"])
def test_a_crash_is_a_failed_check_with_its_log(cli, command, monkeypatch):
    written()
    Path("broken").mkdir()
    Path("broken/llama_cpp.py").write_text("import os; os.write(2, b'GGML_ASSERT(last words)'); os.abort()")
    monkeypatch.syspath_prepend("broken")
    monkeypatch.setenv("PYTHONPATH", "broken")
    outcome = cli(command, "hf:repo", *(["--candidate", "a.gguf"] if command == "validate" else ["new.gguf"]))
    assert outcome.status == 1 and not os.path.exists("new.gguf")
    assert "crashed (Aborted)" in outcome.out + outcome.err and "last words" in outcome.out + outcome.err


@needs_the_llama_extra
def test_a_crash_in_the_middle_of_a_run_is_a_failed_check(monkeypatch):
    written()
    logits = engine.Engine.logits
    monkeypatch.setattr(engine.Engine, "logits", lambda own, tokens, *rest: logits(own, tokens + 10**6, *rest))
    assert "invalid token" in row(judged(), "outputs").reason


def test_without_the_extra_there_is_no_verdict_unless_that_is_allowed(without_llama_cpp, cli):
    save_repo(GPT2, n_positions=64)
    *_, entry = gaps = zoo.convert_checkpoint("repo", "a.gguf", quantize="q8_0").unchecked
    outcome = cli("validate", "hf:repo", "--candidate", "a.gguf")
    assert outcome.status == 3 and "[llama]" in outcome.err and "--allow llama.cpp" in outcome.err
    report = zoo.validate_model("hf:repo", candidate="a.gguf", allow="llama.cpp")
    assert (entry["what"], entry["kind"]) == ("llama.cpp", "not observed") and "pip install '.[llama]'" in entry["why"]
    assert report.passed and gaps == report.to_dict()["unchecked"]


@needs_the_llama_extra
def test_options_of_torch_still_run_the_decoded_weights_in_torch():
    written()
    report = zoo.validate_model("hf:repo", candidate="a.gguf", optimizer="adam")
    assert report.passed and row(report, "update").status == "passed"
    assert any("--optimizer" in entry.why for entry in report.unchecked)


def test_a_model_that_is_stored_in_16_bits_takes_a_rounded_candidate(without_llama_cpp):
    written(dtype=torch.bfloat16, hidden_size=256, num_hidden_layers=1, options={"quantize": "q8_0"})
    assert "greedy text" in [figure.name for figure in judged(**ANY_LOSS).quality]


@needs_llama_cpp
@needs_the_llama_extra
@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0", "Q4_K_M"])
def test_llama_cpps_own_files_of_a_real_model_pass_and_a_wrong_setting_does_not(kind):
    model = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
    zoo.convert_checkpoint(model, "a.gguf", dtype="fp32")

    def judged(*overrides):
        subprocess.run(["llama-quantize", *overrides, "a.gguf", "b.gguf", kind], check=True, capture_output=True)
        return zoo.validate_model(model, candidate="b.gguf")

    report = judged()
    assert report.passed and any(check.name == "KL" and check.error > 0 for check in report.checks)
    if kind == "Q4_0":  # This one costs less than the rounding does.
        assert not judged("--override-kv", "llama.attention.layer_norm_rms_epsilon=float:0.000001").passed
