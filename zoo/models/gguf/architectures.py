"""The architectures that zoo writes: what transformers and llama.cpp each call their settings and tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from zoo.checkpoints.huggingface.configs import Config
from zoo.errors import BadInput

TOKENS, POSITIONS, HEAD, ROUTER = "token_embd", "position_embd", "output", "ffn_gate_inp"
GATES, UPS, DOWNS = EXPERTS = "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"
_GEMMA_27B = 62  # llama.cpp knows that model by its number of blocks.


@dataclass(frozen=True)
class Architecture:
    name: str  # llama.cpp's
    model_class: str
    prefix: str  # of all tensors but the head's. Some repos leave it out.
    outer: Mapping[str, str]  # llama.cpp's layers, to transformers'
    block: str
    inner: Mapping[str, str]
    fixed: Mapping[str, tuple[Any, ...]]  # the values that llama.cpp computes; the first is the default
    assumed: Callable[[Config], Config] = lambda config: {}  # what llama.cpp works out, and no key of a file says
    more: Callable[[Config], Config] = lambda config: {}  # further keys of the file
    spellings: Mapping[str, str] = field(default_factory=dict)  # where a setting is not named as Llama's is
    saved_as: Mapping[str, str] = field(default_factory=dict)  # where files name a layer otherwise. {} is an expert.
    biased: tuple[str, ...] = ()  # the layers that always have a bias
    rotations: tuple[str, ...] = ("default", "linear", "yarn")  # none for learned positions
    rotates_pairs: bool = False  # llama.cpp rotates neighbours, where transformers rotates a head's two halves
    centres: bool = False  # LayerNorm in place of RMSNorm
    norms_add_one: bool = False  # The file has the sum.
    joins_gate_and_up: bool = False
    inputs_first: bool = False  # A block's matrices are stored as [inputs, outputs].
    buffers: tuple[str, ...] = ("rotary_emb.inv_freq",)  # Old files hold them, and the model makes its own.


def _every(period: int, config: Config, usual: Any, other: Any) -> list[Any]:
    return [usual if block % period else other for block in range(1, config["num_hidden_layers"] + 1)]


def _assumed_of_gemma(config: Config) -> Config:
    is_largest = config["num_hidden_layers"] == _GEMMA_27B
    size = config["hidden_size"] // config["num_attention_heads"] if is_largest else config["head_dim"]
    return {"query_pre_attn_scalar": size, "layer_types": _every(6, config, "sliding_attention", "full_attention")}


def _more_of_gemma(config: Config) -> Config:
    if (local := config["rope_parameters"]["sliding_attention"])["rope_type"] != "default":
        raise BadInput("zoo can't express rotary scaling in the sliding layers of this model's GGUF.")
    cap = {"final_logit_softcapping": float(config["final_logit_softcapping"] or 0)}
    return {
        "attention.sliding_window": config["sliding_window"],
        "rope.freq_base_swa": float(local["rope_theta"]),
    } | cap


def _of_experts(config: Config) -> Config:
    counts = {"expert_count": config["num_local_experts"], "expert_used_count": config["num_experts_per_tok"]}
    width = config.get("moe_intermediate_size")
    return counts | ({"expert_feed_forward_length": width} if width else {})


_ATTENTION = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
}
_HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_MLP = {"ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj"}
_MIXTURE = {ROUTER: "mlp.gate", GATES: "mlp.experts.gate_up_proj", UPS: "mlp.experts.gate_up_proj"}
_MIXTURE |= {DOWNS: "mlp.experts.down_proj"}
_GRANITE = {"attention.scale": "attention_multiplier", "embedding_scale": "embedding_multiplier"}
_GRANITE |= {"residual_scale": "residual_multiplier", "logit_scale": "logits_scaling"}
_LLAMA = Architecture(
    "llama",
    "LlamaForCausalLM",
    "model.",
    {TOKENS: "embed_tokens", "output_norm": "norm", HEAD: "lm_head"},
    "layers",
    _ATTENTION | _MLP,
    {"hidden_act": ("silu", "swish"), "is_causal": (True,)},
    rotations=("default", "linear", "yarn", "llama3"),
    rotates_pairs=True,
)
_IN_HALVES = replace(_LLAMA, rotations=("default", "linear", "yarn"), rotates_pairs=False)
_WITHOUT_BIASES = {**_LLAMA.fixed, "attention_bias": (False,), "mlp_bias": (False,)}
_QWEN3 = replace(
    _IN_HALVES,
    name="qwen3",
    model_class="Qwen3ForCausalLM",
    inner=_ATTENTION | _MLP | _HEAD_NORMS,
    fixed=_WITHOUT_BIASES,
)
# By the config's model_type.
ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": replace(_LLAMA, model_class="MistralForCausalLM"),
    "mixtral": replace(
        _LLAMA,
        model_class="MixtralForCausalLM",
        inner=_ATTENTION | _MIXTURE,
        more=_of_experts,
        saved_as={ROUTER: "block_sparse_moe.gate"}
        | {name: f"block_sparse_moe.experts.{{}}.w{at}" for name, at in zip(EXPERTS, (1, 3, 2), strict=True)},
    ),
    "granite": replace(
        _LLAMA,
        name="granite",
        model_class="GraniteForCausalLM",
        more=lambda config: {key: float(config[name]) for key, name in _GRANITE.items()},
    ),
    "smollm3": replace(
        _IN_HALVES,
        name="smollm3",
        model_class="SmolLM3ForCausalLM",
        fixed=_WITHOUT_BIASES,
        assumed=lambda config: {"no_rope_layers": _every(4, config, 1, 0)},
        rotates_pairs=True,
    ),
    "qwen2": replace(
        _IN_HALVES,
        name="qwen2",
        model_class="Qwen2ForCausalLM",
        assumed=lambda config: {"head_dim": config["hidden_size"] // config["num_attention_heads"]},
        biased=("attn_q", "attn_k", "attn_v"),
    ),
    "qwen3": _QWEN3,
    "qwen3_moe": replace(
        _QWEN3,
        name="qwen3moe",
        model_class="Qwen3MoeForCausalLM",
        inner=_ATTENTION | _MIXTURE | _HEAD_NORMS,
        fixed=_WITHOUT_BIASES | {"norm_topk_prob": (True,), "decoder_sparse_step": (1,), "mlp_only_layers": ([], None)},
        more=_of_experts,
        saved_as={name: f"mlp.experts.{{}}.{name.split('_')[1]}_proj" for name in EXPERTS},
    ),
    "phi3": replace(
        _IN_HALVES,
        name="phi3",
        model_class="Phi3ForCausalLM",
        inner={name: _ATTENTION[name] for name in ("attn_norm", "attn_output", "ffn_norm")}
        | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj", "ffn_down": "mlp.down_proj"},
        rotations=("default", "longrope", "partial"),
        joins_gate_and_up=True,
    ),
    "gemma3_text": replace(
        _QWEN3,
        name="gemma3",
        model_class="Gemma3ForCausalLM",
        inner={**_QWEN3.inner, "ffn_norm": "pre_feedforward_layernorm"}
        | {"post_attention_norm": "post_attention_layernorm", "post_ffw_norm": "post_feedforward_layernorm"},
        fixed={"hidden_activation": ("gelu_pytorch_tanh", "gelu_new"), "attention_bias": (False,)}
        | {"use_bidirectional_attention": (False, None), "is_causal": (True,)},
        assumed=_assumed_of_gemma,
        more=_more_of_gemma,
        norms_add_one=True,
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
        {
            "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
            "add_cross_attention": (False,),
            "is_causal": (True,),
        },
        spellings={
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
