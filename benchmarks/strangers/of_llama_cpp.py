"""Each class that both transformers and llama.cpp's converter know, as a tiny folder with a tokenizer."""

import json
import re
import string
from pathlib import Path

import tokenizers
import torch
import transformers
from tokenizers import decoders, models, pre_tokenizers, trainers

from strangers import llama_converter
from strangers.of_transformers import shrunk
from zoo.models.hard_texts import shipped_text

VOCABULARY = 320
ENCODERS = ("BertModel", "DistilBertModel", "RobertaModel", "ModernBertModel", "NomicBertModel", "EuroBertModel")
_OTHERS = ("GPT2LMHeadModel", "T5ForConditionalGeneration", *ENCODERS)
_WORD_PIECES = ("BertModel", "DistilBertModel", "NomicBertModel")
_ALL = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1, "vocab_size": VOCABULARY}
_WHERE_KNOWN = {"max_position_embeddings": 256, "num_key_value_heads": 2, "num_nextn_predict_layers": 0}
_WHERE_KNOWN |= {"sliding_window": None, "norm_topk_prob": True, "original_max_position_embeddings": 256}
_WINDOW = {"sliding_window": 24}
# What real models of a class have, and llama.cpp or its converter counts on.
_AS_PUBLISHED = {
    "Gemma2ForCausalLM": _WINDOW | {"query_pre_attn_scalar": 16},
    "Gemma3ForCausalLM": _WINDOW | {"query_pre_attn_scalar": 16, "num_hidden_layers": 6, "layer_types": None},
    "Cohere2ForCausalLM": _WINDOW | {"num_hidden_layers": 4, "layer_types": None},
    "Olmo3ForCausalLM": _WINDOW | {"num_hidden_layers": 4, "layer_types": None},
    "SmolLM3ForCausalLM": {"num_hidden_layers": 4, "layer_types": None, "no_rope_layers": None},
    "GptOssForCausalLM": _WINDOW | {"rope_parameters": {"rope_type": "default", "rope_theta": 150000.0}},
    "OlmoeForCausalLM": {"norm_topk_prob": False, "num_key_value_heads": 4},
    "PhiForCausalLM": {"num_key_value_heads": 4, "intermediate_size": 256},
    "DeepseekV2ForCausalLM": {"norm_topk_prob": False},
    "Lfm2ForCausalLM": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "Qwen2MoeForCausalLM": {"norm_topk_prob": False},
    "GraniteForCausalLM": {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2}
    | {"logits_scaling": 2.0},
    "T5ForConditionalGeneration": {"decoder_start_token_id": 0, "n_positions": 256, "tie_word_embeddings": False}
    | {"scale_decoder_outputs": False},
    "FalconForCausalLM": {"multi_query": False, "new_decoder_architecture": True, "num_kv_heads": 2}
    | {"ffn_hidden_size": 256},
    "MambaForCausalLM": {"intermediate_size": 128, "time_step_rank": 32},
    "FalconMambaForCausalLM": {"intermediate_size": 128, "time_step_rank": 32, "mixer_rms_eps": 1e-5},
    "Mamba2ForCausalLM": {"num_heads": 8},
    "BambaForCausalLM": {"attn_layer_indices": [1]},
    "FalconH1ForCausalLM": {"mamba_d_ssm": 128, "mlp_multipliers": [0.5, 0.7], "key_multiplier": 0.4}
    | {"embedding_multiplier": 2.0, "lm_head_multiplier": 0.3, "ssm_multipliers": [0.9, 0.8, 0.6, 0.5, 0.7]},
    "Lfm2MoeForCausalLM": {"layer_types": ["conv", "full_attention"]},
    "BitNetForCausalLM": {"tie_word_embeddings": True},
}
# Keys of published configs that transformers no longer saves.
_FOR_THE_CONVERTER = {
    "GPT2LMHeadModel": {"n_ctx": 160},
    "GPTNeoXForCausalLM": {"rotary_pct": 0.25},
    "DeepseekV3ForCausalLM": {"scoring_func": "sigmoid"},
    "BambaForCausalLM": {"attn_rotary_emb": 8},
    "Cohere2ForCausalLM": {"rotary_pct": 1.0},
    "MiniMaxM2ForCausalLM": {"rotary_dim": 16, "scoring_func": "sigmoid"},
    "FalconH1ForCausalLM": {"head_dim": 16},
}


def names():
    listed = (llama_converter.source() / "conversion/__init__.py").read_text().partition("MMPROJ_MODEL_MAP")[0]
    known = set(re.findall(r'"(\w+)":', listed)) & set(dir(transformers))
    return sorted(name for name in known if name.endswith("ForCausalLM") or name in _OTHERS)


def save(name, folder, seed=0, **changes):
    kind = getattr(transformers, name)
    settings = shrunk(kind.config_class().to_dict(), True) | _ALL
    is_latent = settings.get("kv_lora_rank")
    settings |= {key: value for key, value in _WHERE_KNOWN.items() if settings.get(key) is not None}
    settings |= {"num_key_value_heads": 4, "head_dim": 8, "qk_head_dim": 40} if is_latent else {}
    settings |= (
        dict.fromkeys(("qk_nope_head_dim", "v_head_dim", "kv_lora_rank", "q_lora_rank"), 32) if is_latent else {}
    )
    if "sliding_attention" in (settings.get("layer_types") or ()):
        settings |= _WINDOW
    config = kind.config_class.from_dict(settings | _AS_PUBLISHED.get(name, {}) | changes)
    with torch.device("meta"):
        if sum(held.numel() for held in kind(config).parameters()) > 12_000_000:
            raise ValueError("it does not get small")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = kind(config).eval()
        for held in model.parameters():  # Under neat starting values, a mix-up would not show.
            held += 0.1 * torch.randn_like(held)
        tokens = torch.arange(8)[None]
        model(input_ids=tokens, use_cache=False, **{"decoder_input_ids": tokens} if config.is_encoder_decoder else {})
    model.save_pretrained(folder)
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | _FOR_THE_CONVERTER.get(name, {})))
    (_word_pieces if name in _WORD_PIECES else _bytes)().save_pretrained(folder)


def _bytes():
    found = tokenizers.Tokenizer(models.BPE())
    found.pre_tokenizer, found.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options = {"special_tokens": ["<s>", "</s>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    found.train_from_iterator(
        [shipped_text()], trainers.BpeTrainer(vocab_size=VOCABULARY, show_progress=False, **options)
    )
    roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "unk_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=found, **roles)


def _word_pieces():
    letters = [*string.ascii_lowercase, *string.digits]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.punctuation, *letters]
    tokens += [f"##{letter}" for letter in letters]
    tokens += [first + second for first in letters for second in letters][: VOCABULARY - len(tokens)]
    return transformers.BertTokenizer(vocab={token: at for at, token in enumerate(tokens)})
