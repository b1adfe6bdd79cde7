"""Files of llama.cpp's own converter, in architectures that zoo has no row for, or has one for."""

import shutil
import subprocess
from pathlib import Path

import gguf
import pytest
import transformers
from gguf_architectures import TYPES, in_type, judged, wrong_verdicts
from llama_programs import needs_llama_cpp, needs_the_llama_extra
from model_folders import CONFIGS, VISION, save_repo
from strangers import llama_converter, of_llama_cpp

import zoo

pytestmark = [needs_llama_cpp, needs_the_llama_extra, pytest.mark.filterwarnings("ignore")]
QUICK = ("Gemma3", "Qwen3Moe", "Olmo2", "DeepseekV3", "GPTNeoX", "Mamba2")
OTHERS = (
    *("Apertus", "Arcee", "Bloom", "Cohere", "Cohere2", "DeepseekV2", "Ernie4_5", "Falcon", "FalconH1", "GPTBigCode"),
    *("Gemma", "Gemma2", "Glm4", "Glm4Moe", "GptOss", "Granite", "GraniteMoe", "Lfm2", "Lfm2Moe", "Llama", "Llama4"),
    *("MiniMaxM2", "Mixtral", "Nemotron", "Olmo", "Olmo3", "Olmoe", "Phi", "Phi3", "Qwen2Moe", "Qwen3Next", "SeedOss"),
    *("SmolLM3", "StableLm", "Starcoder2"),
)
NAMES = [*(f"{name}ForCausalLM" for name in QUICK), "BertModel"]
SLOW = [*(f"{name}ForCausalLM" for name in OTHERS), "RobertaModel", "T5ForConditionalGeneration"]
# What llama.cpp does not compute, and its converter writes without a word. The class, its settings, and the culprit.
LOST = {
    "weights": ("Qwen3MoeForCausalLM", {"norm_topk_prob": False}, "model.layers.0.mlp"),
    "gelu": ("Gemma2ForCausalLM", {"hidden_activation": "gelu"}, "model.layers.0.mlp"),
}


@pytest.fixture(scope="module")
def converted(request, tmp_path_factory):
    """All at once, as the converter takes seconds to start."""
    folder = tmp_path_factory.mktemp("converted")
    wanted = {item.callspec.params.get("name") for item in request.session.items if hasattr(item, "callspec")}
    models = {name: (name, {}) for name in (*NAMES, *wanted.intersection(SLOW))}
    for label, (name, settings, *_) in (models | LOST).items():
        of_llama_cpp.save(name, folder / label, **settings)
    assert not llama_converter.convert(*folder.iterdir())
    return lambda name: (shutil.copytree(folder / name, name), shutil.copy(folder / f"{name}.gguf", "."))


@pytest.mark.parametrize("name", [*NAMES, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_it_passes_and_fails_with_one_matrix_too_large(name, converted):
    converted(name)
    assert not list(wrong_verdicts(name, 0, TYPES if name == "Qwen3MoeForCausalLM" else TYPES[:2]))


@pytest.mark.parametrize("case", LOST)
def test_a_setting_that_the_converter_loses_fails_in_its_block(case, converted):
    converted(case)
    report = judged(case, in_type(f"{case}.gguf", "Q8_0"))
    assert not report.passed and report.culprit == LOST[case][2]


@pytest.mark.parametrize(
    ("tensor", "index"),
    [
        ("blk.1.ffn_down_exps.weight", ([0, 1],)),
        ("blk.1.ffn_up_exps.weight", (3, [0, 1])),
        ("token_embd.weight", ([200, 201],)),
        ("blk.1.attn_kv_a_mqa.weight", ([0, 1],)),
    ],
)
def test_swapped_experts_or_rows_are_no_layout(tensor, index, converted):
    converted(name := "DeepseekV3ForCausalLM")
    (values,) = (one.data for one in gguf.GGUFReader(f"{name}.gguf", "r+").tensors if one.name == tensor)
    values[index] = values[index][::-1]
    assert not judged(name, f"{name}.gguf").passed


def test_the_language_model_of_one_that_sees_is_judged_on_text():
    text = CONFIGS["LlamaForCausalLM"] | {"model_type": "llama", "max_position_embeddings": 64}
    config = transformers.LlavaConfig(
        text_config=text, vision_config=VISION, image_token_id=319, tie_word_embeddings=True
    )
    model = transformers.LlavaForConditionalGeneration(config)
    save_repo("LlamaForCausalLM", "text", max_position_embeddings=64)
    model.model.language_model.load_state_dict(transformers.AutoModel.from_pretrained("text").state_dict())
    zoo.convert_checkpoint("text", "a.gguf")
    Path("text/model.safetensors").unlink()
    model.save_pretrained("text")
    report = zoo.validate_model("text", candidate="a.gguf", batch_size=2)
    assert report.passed and report.task == "generate" and "vision_tower" in str(report.unchecked), report.summary


@pytest.mark.slow
@pytest.mark.hub
def test_a_real_embedding_model_passes_by_its_cosine():
    zoo.convert_checkpoint("minilm", "own/")
    assert not llama_converter.convert("own")
    report = zoo.validate_model("minilm", candidate=in_type("own.gguf", "Q8_0"))
    assert report.passed and report.quality[0].value > 0.999, report.summary
    subprocess.run(
        ["llama-quantize", "--override-kv", "bert.pooling_type=int:2", "own.gguf", "a.gguf", "Q8_0"], check=True
    )
    assert not zoo.validate_model("minilm", candidate="a.gguf").passed
