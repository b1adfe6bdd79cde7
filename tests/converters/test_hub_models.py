"""`hf:` takes a folder too, so tiny repos stand in for most of the hub's."""

import json
from pathlib import Path

import nets
import onnx
import pytest
import transformers

import zoo

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
REPOS = {
    "GPT2LMHeadModel": {"n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": 300, "n_positions": 32},
    "BertForSequenceClassification": SMALL | {"vocab_size": 300},
    "ViTForImageClassification": SMALL | {"image_size": 32, "patch_size": 8},
}


def save_repo(name):
    kind = getattr(transformers, name)
    nets.seeded(kind, kind.config_class(**REPOS[name])).save_pretrained("repo")
    return "hf:repo"


@pytest.mark.parametrize("name", REPOS)
def test_the_configs_class_converts_and_validates(name):
    model = save_repo(name)
    assert type(zoo.load_model(model)).__name__ == name
    report = zoo.validate_model(model, device="cpu")
    assert report.passed, report.summary
    assert zoo.validate_model(model, candidate="repo", device="cpu").passed
    zoo.convert_checkpoint(model, "a.onnx")
    graph = onnx.load("a.onnx").graph
    inputs = {item.name: [size.dim_param for size in item.type.tensor_type.shape.dim][:2] for item in graph.input}
    text = {name: ["batch", "sequence"] for name in ("input_ids", "attention_mask")}
    assert (inputs, graph.output[0].name) == ({"pixel_values": ["batch", ""]} if "ViT" in name else text, "logits")


def test_a_repos_own_code_never_runs():
    model = save_repo("BertForSequenceClassification")
    Path("repo/own.py").write_text("open('ran', 'w')")
    changes = {"architectures": ["Own"], "auto_map": {"AutoModel": "own.Own", "AutoConfig": "own.Config"}}
    Path("repo/config.json").write_text(json.dumps(json.loads(Path("repo/config.json").read_text()) | changes))
    with pytest.raises(zoo.BadInput, match="never runs remote code"):
        zoo.load_model(model)
    assert not Path("ran").exists()


@pytest.mark.hub
@pytest.mark.slow
def test_distilgpt2_stores_its_tied_weights_once_and_takes_padded_sentences():
    result = zoo.convert_checkpoint("distilgpt2", "a.onnx")
    assert result.bytes < 1.02 * result.source_bytes
    assert zoo.validate_model("distilgpt2", candidate="a.onnx", batch_size=3, input_shape=(40,), device="cpu").passed
