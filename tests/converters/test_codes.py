"""No stock loader takes codes for weights from a file that zoo wrote."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import MODERN

import zoo

pytestmark = pytest.mark.filterwarnings("ignore")
CONFIG = transformers.LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=4
)
STOCK_READERS = {
    "safetensors": load_file,
    "pt": torch.load,
    "npz": lambda path: {name: torch.from_numpy(array) for name, array in np.load(path).items()},
}


@pytest.fixture
def model():
    module = transformers.LlamaForCausalLM(CONFIG)
    torch.save(module.state_dict(), "floats.pt")
    CONFIG.save_pretrained("folder")
    return module


@pytest.mark.parametrize("suffix", STOCK_READERS)
@pytest.mark.parametrize("options", [{}, {"strict": False}, {"strict": False, "assign": True}], ids=str)
def test_load_state_dict_raises_on_int8_weights(suffix, options, model):
    zoo.convert_checkpoint("floats.pt", f"int8.{suffix}", quantize="int8-weights")
    with pytest.raises(RuntimeError, match=r"lm_head\.weight"):
        model.load_state_dict(STOCK_READERS[suffix](f"int8.{suffix}"), **options)
    exact = torch.load("floats.pt")
    torch.testing.assert_close(
        dict(zoo.load_checkpoint(f"int8.{suffix}", dequantize=True)), dict(exact), rtol=0, atol=1e-3
    )


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("shard_size", [None, 4000])
def test_from_pretrained_raises_on_int8_weights(name, shard_size, model):
    zoo.convert_checkpoint("floats.pt", f"folder/{name}", shard_size=shard_size)
    assert torch.equal(transformers.AutoModelForCausalLM.from_pretrained("folder").lm_head.weight, model.lm_head.weight)
    zoo.convert_checkpoint("floats.pt", f"folder/{name}", shard_size=shard_size, quantize="int8-weights", force=True)
    with pytest.raises(RuntimeError):
        transformers.AutoModelForCausalLM.from_pretrained("folder")


def test_zoo_loads_int8_weights_that_only_transformers_can_match(model):
    model.save_pretrained("folder")
    torch.save(model.state_dict() | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}, "older.pt")
    zoo.convert_checkpoint("older.pt", "int8.safetensors", quantize="int8-weights")
    loaded = zoo.load_model("hf:folder", checkpoint="int8.safetensors")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=1e-3)


def test_an_int8_file_that_lost_its_note_is_not_decoded(model):
    zoo.convert_checkpoint("floats.pt", "int8.safetensors", quantize="int8-weights")
    save_file(load_file("int8.safetensors"), "bare.safetensors")
    with pytest.raises(zoo.BadInput, match="q_codes"):
        zoo.convert_checkpoint("bare.safetensors", "out.pt", dtype="fp32")


def with_a_float_config(source):
    config = json.loads((source / "config.json").read_text())
    del config["quantization_config"]
    Path("plain").mkdir()
    Path("plain/config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("case", ["fp8_channel", "bnb_int8", "ct_int8"])
def test_codes_never_go_beside_a_config_that_does_not_name_them(case):
    with_a_float_config(source := MODERN / case / "model")
    with pytest.raises(zoo.BadInput, match="does not say so"):
        zoo.convert_checkpoint(source, "plain/model.safetensors")
    copy = zoo.convert_checkpoint(source, "codes.safetensors").files[0]
    for codes in (copy, source / "model.safetensors"):  # with the config in its metadata, and without
        shutil.copy(codes, "plain/model.safetensors")
        with pytest.raises(zoo.BadInput, match="does not say so"):
            zoo.convert_checkpoint("plain", "out/")
        assert not Path("out").exists()
    zoo.convert_checkpoint(source, "plain/model.safetensors", dtype="fp32", force=True)


@pytest.mark.parametrize("case", ["fp8_channel", "bnb_int8"])
def test_zoo_itself_decodes_a_folder_whose_config_does_not_name_its_codes(case):
    with_a_float_config(MODERN / case / "model")
    shutil.copy(MODERN / case / "model" / "model.safetensors", "plain")
    found = zoo.load_model("hf:plain").state_dict()
    for name, expected in load_file(MODERN / case / "expected.safetensors").items():
        torch.testing.assert_close(found[name], expected.float(), rtol=1e-2, atol=1e-6)


def test_a_quantized_folder_takes_only_its_own_kind():
    shutil.copytree(source := MODERN / "gptq" / "model", "gptq")
    for other, options in ((source, {"dtype": "fp16"}), (MODERN / "awq" / "model", {})):
        with pytest.raises(zoo.BadInput, match="would misread"):
            zoo.convert_checkpoint(other, "gptq/model.safetensors", force=True, **options)
    zoo.convert_checkpoint(source, "gptq/model.safetensors", force=True)
    zoo.convert_checkpoint("gptq", "again/")
    assert json.loads(Path("again/config.json").read_text())["quantization_config"]["quant_method"] == "gptq"
