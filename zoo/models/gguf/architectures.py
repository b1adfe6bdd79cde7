"""The architectures that zoo writes: what transformers and llama.cpp each call their settings and tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from zoo.checkpoints.huggingface.configs import Config
from zoo.errors import BadInput

TOKENS, POSITIONS, HEAD = "token_embd", "position_embd", "output"


@dataclass(frozen=True)
class Architecture:
    name: str  # llama.cpp's
    model_class: str
    prefix: str  # of all tensors but the head's. Some repos leave it out.
    outer: Mapping[str, str]  # llama.cpp's layers, to transformers'
    block: str
    inner: Mapping[str, str]
    defaults: Mapping[str, Any]  # each setting that zoo applies, with transformers' default
    fixed: Mapping[str, tuple[Any, ...]]  # the values that llama.cpp computes; the first is the default
    spellings: Mapping[str, str] = field(default_factory=dict)  # where a setting is not named as Llama's is
    biased: tuple[str, ...] = ()  # the layers that always have a bias
    rotations: tuple[str, ...] = ("default", "linear", "yarn")  # none for learned positions
    rotates_pairs: bool = False  # llama.cpp rotates neighbours, where transformers rotates a head's two halves
    centres: bool = False  # LayerNorm in place of RMSNorm
    inputs_first: bool = False  # A block's matrices are stored as [inputs, outputs].
    buffers: tuple[str, ...] = ("rotary_emb.inv_freq",)  # Old files hold them, and the model makes its own.


_LLAMA_BLOCK = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_COMMON = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
_LLAMA = Architecture(
    "llama",
    "LlamaForCausalLM",
    "model.",
    {TOKENS: "embed_tokens", "output_norm": "norm", HEAD: "lm_head"},
    "layers",
    _LLAMA_BLOCK,
    _COMMON
    | {"intermediate_size": 11008, "num_key_value_heads": None, "head_dim": None, "max_position_embeddings": 2048}
    | {"attention_bias": False, "mlp_bias": False},
    {"hidden_act": ("silu", "swish"), "is_causal": (True,)},
    rotations=("default", "linear", "yarn", "llama3"),
    rotates_pairs=True,
)
_QWEN = _COMMON | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
}
_QWEN2 = replace(
    _LLAMA,
    name="qwen2",
    model_class="Qwen2ForCausalLM",
    defaults=_QWEN,
    fixed={**_LLAMA.fixed, "head_dim": (None,)},
    biased=("attn_q", "attn_k", "attn_v"),
    rotations=("default", "linear", "yarn"),
    rotates_pairs=False,
)
# By the config's model_type.
ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": replace(
        _LLAMA,
        model_class="MistralForCausalLM",
        defaults=_COMMON
        | {"intermediate_size": 14336, "num_key_value_heads": 8, "head_dim": None}
        | {"max_position_embeddings": 131072, "sliding_window": 4096},
    ),
    "qwen2": _QWEN2,
    "qwen3": replace(
        _QWEN2,
        name="qwen3",
        model_class="Qwen3ForCausalLM",
        inner=_LLAMA_BLOCK | {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"},
        defaults=_QWEN | {"head_dim": 128},
        fixed={**_LLAMA.fixed, "attention_bias": (False,)},
        biased=(),
    ),
    "gpt2": Architecture(
        "gpt2",
        "GPT2LMHeadModel",
        "transformer.",
        {TOKENS: "wte", POSITIONS: "wpe", "output_norm": "ln_f", HEAD: "lm_head"},
        "h",
        {
            "attn_norm": "ln_1",
            "attn_qkv": "attn.c_attn",
            "attn_output": "attn.c_proj",
            "ffn_norm": "ln_2",
            "ffn_up": "mlp.c_fc",
            "ffn_down": "mlp.c_proj",
        },
        {"vocab_size": 50257, "n_embd": 768, "n_layer": 12, "n_head": 12, "n_inner": None, "n_positions": 1024}
        | {"layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
        {
            "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
            "add_cross_attention": (False,),
            "is_causal": (True,),
        },
        {
            "hidden_size": "n_embd",
            "num_hidden_layers": "n_layer",
            "num_attention_heads": "n_head",
            "intermediate_size": "n_inner",
            "max_position_embeddings": "n_positions",
            "rms_norm_eps": "layer_norm_epsilon",
        },
        biased=("attn_norm", "attn_qkv", "attn_output", "ffn_norm", "ffn_up", "ffn_down", "output_norm"),
        rotations=(),
        centres=True,
        inputs_first=True,
        buffers=("attn.bias", "attn.masked_bias"),
    ),
}
# A setting, and the layers to which it gives a bias.
BIAS_SETTINGS = {
    "attention_bias": ("attn_q", "attn_k", "attn_v", "attn_output"),
    "mlp_bias": ("ffn_gate", "ffn_up", "ffn_down"),
}


def architecture_of(config: Config) -> Architecture:
    found = ARCHITECTURES.get(str(config.get("model_type")))
    classes = config.get("architectures") or ([found.model_class] if found else [config.get("model_type")])
    if found is None or classes[0] != found.model_class:
        known = ", ".join(row.model_class for row in ARCHITECTURES.values())
        raise BadInput(f"zoo writes GGUF for {known}, and this is {classes[0]} ({config.get('model_type')}).")
    return found
