"""int4-weights as a compressed-tensors folder and as ONNX, and the quantizer on a GPU."""

import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from model_folders import TEXT, byte_tokenizer, read_json, save_repo
from safetensors.torch import load_file

import zoo

LLAMA, GPT2 = "LlamaForCausalLM", "GPT2LMHeadModel"
SHORT = {"max_position_embeddings": 48}
ANY_LOSS = {"max_kl": 9, "min_agreement": 0}
IDS = torch.tensor(byte_tokenizer().encode(TEXT).ids[:480]).view(-1, 48)


def kl(exact, found):
    return float((exact.softmax(-1) * (exact.log_softmax(-1) - found.log_softmax(-1))).sum(-1).mean())


@torch.no_grad()
def kl_of_plain_rounding(model):
    exact, state = model(IDS).logits, dict(model.named_parameters())
    for name, held in state.items():
        if held.ndim == 2 and (".layers." in name or ".h." in name):
            rows = held.T if ".h." in name else held
            runs = rows.reshape(-1, 32)
            step = runs.gather(1, runs.abs().argmax(1, keepdim=True)) / -8
            rounded = ((runs / step).round().clamp(-8, 7) * step).view(rows.shape)
            state[name] = rounded.T if ".h." in name else rounded
    return kl(exact, torch.func.functional_call(model, state, IDS).logits)


@pytest.mark.parametrize(("name", "dtype"), [(LLAMA, torch.bfloat16), ("Qwen2ForCausalLM", torch.float32)])
@torch.no_grad()
def test_stock_transformers_loads_the_folder_and_computes_what_zoo_reads(name, dtype):
    model = save_repo(name, dtype=dtype, **SHORT).float()
    result = zoo.convert_checkpoint("repo", "out/", quantize="int4-weights", keep_float="*.1.mlp.up_proj", **ANY_LOSS)
    loaded, found = transformers.AutoModelForCausalLM.from_pretrained(
        "out", dtype=torch.float32, output_loading_info=True
    )
    assert not any(found.values()) and "sampled" in result.quality.calibrated_on
    logits = loaded(IDS).logits
    torch.testing.assert_close(logits, zoo.load_model("hf:repo", checkpoint="out")(IDS).logits, rtol=1e-4, atol=1e-4)
    assert kl(model(IDS).logits, logits) < 0.8 * kl_of_plain_rounding(model)
    stored = load_file("out/model.safetensors")
    assert stored["model.layers.0.mlp.up_proj.weight_scale"].dtype == stored["model.layers.1.mlp.up_proj.weight"].dtype
    assert read_json("out/config.json")["quantization_config"]["ignore"] == ["lm_head", "model.layers.1.mlp.up_proj"]
    assert zoo.validate_model("hf:repo", candidate="out", checks="inference", **ANY_LOSS).passed


@pytest.mark.parametrize(
    ("name", "changes", "kv_cache"),
    [
        (LLAMA, SHORT | {"tie_word_embeddings": False}, True),
        pytest.param(GPT2, {"n_positions": 48}, False, marks=pytest.mark.slow),
        pytest.param("Qwen3ForCausalLM", SHORT | {"tie_word_embeddings": True}, False, marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_a_graph_has_its_matrices_in_four_bits(name, changes, kv_cache):
    model = save_repo(name, **changes)
    Path("mine.txt").write_text(TEXT[3000:])
    options = {"quantize": "int4-weights", "kv_cache": kv_cache, "data": "texts" if kv_cache else None}
    os.renames("mine.txt", "texts/mine.txt")
    result = zoo.convert_checkpoint("hf:repo", "a.onnx", **options, **ANY_LOSS)
    assert ("other tokens of that text" in result.quality.calibrated_on) == kv_cache
    graph = onnx.load("a.onnx").graph
    bits = [
        item.i for node in graph.node for item in node.attribute if (node.op_type, item.name) == ("MatMulNBits", "bits")
    ]
    assert bits == [4] * (8 if name == GPT2 else 14) + [8] * (name == LLAMA)
    assert max(np.prod(held.dims) for held in graph.initializer if held.data_type == held.FLOAT) <= 48 * 32
    session = onnxruntime.InferenceSession("a.onnx", providers=["CPUExecutionProvider"])
    given = {
        "input_ids": IDS,
        "attention_mask": torch.ones_like(IDS),
        "position_ids": torch.arange(48).expand(IDS.shape),
    }
    feed = {item.name: given.get(item.name, torch.zeros(len(IDS), 2, 0, 8)).numpy() for item in session.get_inputs()}
    assert kl(model(IDS).logits, torch.tensor(session.run(None, feed)[0])) < 0.8 * kl_of_plain_rounding(model)
    report = zoo.validate_model("hf:repo", candidate="a.onnx", **ANY_LOSS)
    assert report.passed and not [entry for entry in report.unchecked if entry.what.startswith("weights")]


@pytest.mark.parametrize(
    ("name", "dest", "options", "named"),
    [
        (GPT2, "out/", [], "only Linear layers"),
        ("BertModel", "out/", [], "this is BertModel"),
        ("BertModel", "a.onnx", [], "this is BertModel"),
        (LLAMA, "a.safetensors", [], "write a folder"),
        (LLAMA, "a.gguf", [], "takes q8_0"),
        (LLAMA, "out/", ["--opset", "20"], "--opset does not apply"),
        (LLAMA, "out/", ["--keep-float", "model.layers"], "nothing to quantize"),
    ],
)
def test_what_can_not_be_written_is_refused(cli, name, dest, options, named):
    save_repo(name)
    outcome = cli("convert", "hf:repo", dest, "--quantize", "int4-weights", *options)
    assert (outcome.status, os.listdir()) == (2, ["repo"]) and named in outcome.err


def test_a_folder_past_its_limit_is_discarded():
    save_repo(LLAMA, **SHORT)
    with pytest.raises(zoo.CheckFailed, match="KL"):
        zoo.convert_checkpoint("repo", "out/", quantize="int4-weights", max_kl=1e-6)
    assert os.listdir() == ["repo"]


@pytest.mark.gpu
@pytest.mark.parametrize(("dest", "mode"), [("a.gguf", "q4_k"), ("out/", "int4-weights")])
def test_the_quantizer_runs_on_a_gpu(dest, mode):
    wide = {"hidden_size": 256, "intermediate_size": 32} if mode == "q4_k" else {}
    save_repo(LLAMA, max_position_embeddings=8, num_hidden_layers=1, **wide)
    torch.cuda.reset_peak_memory_stats()
    there = zoo.convert_checkpoint("repo", dest, quantize=mode, device="gpu", **ANY_LOSS)
    assert torch.cuda.max_memory_allocated() > 0
    here = zoo.convert_checkpoint("repo", dest, quantize=mode, force=True, **ANY_LOSS)
    assert there.quality.snr_db == pytest.approx(here.quality.snr_db, abs=2)
