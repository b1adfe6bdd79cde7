"""Other members of each task's kind than those that it was written with."""

import nets
import pytest
import repos
import transformers

import zoo

pytestmark = pytest.mark.slow
LONG = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
SOUND = repos.MODELS["wav2vec2"][1]
FAMILIES = {
    "BloomForCausalLM": ("generate", {"hidden_size": 32, "n_layer": 2, "n_head": 4, "vocab_size": 320}),
    "OPTForCausalLM": ("generate", repos.TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.15}),
    "FalconForCausalLM": ("generate", repos.TEXT | {"initializer_range": 0.15}),
    "GPTNeoXForCausalLM": ("generate", repos.TEXT | {"initializer_range": 0.15}),
    "Phi3ForCausalLM": ("generate", repos.DECODER | {"rope_parameters": LONG, "original_max_position_embeddings": 64}),
    "Qwen3ForCausalLM": ("generate", repos.DECODER),
    "Gemma3ForCausalLM": ("generate", repos.DECODER | {"sliding_window": 8}),
    "MambaForCausalLM": ("generate", {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 320, "state_size": 4}),
    "MarianMTModel": ("translate", repos.TWO_HALVES | repos.STARTS | {"decoder_vocab_size": 320}),
    "M2M100ForConditionalGeneration": ("translate", repos.TWO_HALVES | repos.STARTS),
    "Speech2TextForConditionalGeneration": ("transcribe", repos.TWO_HALVES | repos.STARTS | {"conv_channels": 16}),
    "HubertForCTC": ("transcribe", SOUND),
    "Wav2Vec2ForSequenceClassification": ("classify", SOUND),
    "YolosForObjectDetection": ("detect", repos.SMALL | {"image_size": [64, 96], "num_detection_tokens": 5}),
    "RobertaForQuestionAnswering": ("classify", repos.TEXT),
    "MPNetModel": ("embed", repos.TEXT),
}
PROCESSORS = {
    "Speech2TextForConditionalGeneration": lambda: None,
    "HubertForCTC": transformers.Wav2Vec2FeatureExtractor,
    "Wav2Vec2ForSequenceClassification": transformers.Wav2Vec2FeatureExtractor,
    "YolosForObjectDetection": lambda: transformers.YolosImageProcessor(size={"shortest_edge": 64, "longest_edge": 96}),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_no_option_is_needed(name):
    kind, (task, settings) = getattr(transformers, name), FAMILIES[name]
    nets.seeded(kind, kind.config_class(**settings)).save_pretrained("repo")
    if (processor := PROCESSORS.get(name, repos.tokenizer)()) is not None:
        processor.save_pretrained("repo")
    report = zoo.validate_model("repo", device="cpu")
    assert (report.passed, report.task) == (True, task), report.summary
    assert name == "MambaForCausalLM" or not [
        row.reason for row in report.checks if row.status.startswith("not ") and row.name != "far positions"
    ]
