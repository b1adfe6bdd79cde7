"""Tiny transformers models in folders, as the hub holds them."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
DECODER = SMALL | {"vocab_size": 320, "num_key_value_heads": 2, "max_position_embeddings": 512}
DECODER |= {"bos_token_id": 0, "eos_token_id": 1}
VISION = SMALL | {"image_size": 16, "patch_size": 8}
CONFIGS = {
    "LlamaForCausalLM": DECODER | {"tie_word_embeddings": True},
    "MistralForCausalLM": DECODER | {"sliding_window": None},
    "Qwen2ForCausalLM": DECODER,
    "Qwen3ForCausalLM": DECODER | {"head_dim": 16},
    "MixtralForCausalLM": DECODER | {"num_local_experts": 2},
    "Qwen3MoeForCausalLM": DECODER
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "norm_topk_prob": True},
    "Gemma3ForCausalLM": DECODER | {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 24},
    "Phi3ForCausalLM": DECODER | {"pad_token_id": 1},
    "GraniteForCausalLM": DECODER
    | {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2, "logits_scaling": 2.0},
    "SmolLM3ForCausalLM": DECODER | {"num_hidden_layers": 4, "pad_token_id": 1},
    "GPT2LMHeadModel": {"n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 320, "n_positions": 512}
    | {"bos_token_id": 0, "eos_token_id": 1},
    "BertModel": SMALL | {"vocab_size": 320},
    "BertForMaskedLM": SMALL | {"vocab_size": 320},
    "T5ForConditionalGeneration": {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "vocab_size": 320},
    "ViTForImageClassification": VISION,
    "CLIPModel": {"text_config": SMALL | {"vocab_size": 320}, "vision_config": VISION, "projection_dim": 8},
}
TEXT = (Path(__file__).parents[1] / "LICENSE").read_text()
TEMPLATE = "{% for message in messages %}<s>{{ message.content }}</s>{% endfor %}"


def tiny(name, seed=0, **changes):
    """No tensor keeps its neat starting values, under which a mix-up would not show."""
    kind = getattr(transformers, name)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = kind(kind.config_class(**CONFIGS[name] | changes))
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return model.eval()


def byte_tokenizer(pre_tokenizer=None, size=320):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    steps = tokenizers.pre_tokenizers
    tokenizer.pre_tokenizer = pre_tokenizer or steps.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=steps.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT, "2024 1234 " * 200], trainer)
    return tokenizer


def save_repo(name, folder="repo", dtype=torch.float32, tokenizer=None, **changes):
    model = tiny(name, **changes).to(dtype)
    model.save_pretrained(folder)
    (tokenizer or byte_tokenizer()).save(f"{folder}/tokenizer.json")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    if name == "Qwen2ForCausalLM":  # transformers would add a token that the table has no row for.
        settings |= {"pad_token": "</s>", "unk_token": None}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
    Path(folder, "chat_template.jinja").write_text(TEMPLATE)
    return model


def read_json(path):
    return json.loads(Path(path).read_bytes())


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(read_json(path) | changes))
