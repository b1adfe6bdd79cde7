"""One tiny model through every backend: its own file passes, and another model's fails. `make check` runs this."""

import pytest
from llama_programs import needs_the_llama_extra
from model_folders import save_repo

import zoo
from zoo.validate.backends import table

# By backend: the file, and how it is written.
FILES = {
    "weights": ("a.safetensors", {"quantize": "int8-weights", "min_agreement": 0}),
    "folder": ("a/", {}),
    "onnx": ("a.onnx", {}),
    "gguf": ("a.gguf", {}),
}
SMALL = {"num_hidden_layers": 1, "max_position_embeddings": 64}


@pytest.fixture(autouse=True)
def models():
    return [save_repo("LlamaForCausalLM", name, seed=seed, **SMALL) for seed, name in enumerate(("repo", "other"))]


def test_no_backend_is_left_out():
    assert {backend.__name__.rpartition(".")[2] for backend in table.BACKENDS} == {*FILES, "module", "saved"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[needs_the_llama_extra] * (name == "gguf")) for name in FILES]
)
def test_a_file(name):
    dest, options = FILES[name]
    zoo.convert_checkpoint("hf:repo", dest, **options)
    floors = {key: value for key, value in options.items() if key != "quantize"}
    verdicts = [zoo.validate_model(model, candidate=dest, batch_size=2, **floors).passed for model in ("repo", "other")]
    assert verdicts == [True, False] and (name != "onnx" or zoo.validate_model(dest, input_shape=(8,)).passed)


def test_a_module(models):
    assert [zoo.validate_model("repo", candidate=one, batch_size=2).passed for one in models] == [True, False]


def test_a_saved_run():
    zoo.validate_model("repo", batch_size=2, save_run="a.run")
    assert zoo.validate_model("repo", run="a.run").passed
    assert not zoo.validate_model("repo", run="a.run", model_args={"rms_norm_eps": 0.1}).passed
