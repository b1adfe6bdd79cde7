"""Each architecture of transformers that zoo has a task for, from its default config with every size cut down."""

import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from strangers import Specimen

# An architecture takes the first head that it has.
_HEADS = (
    *("IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM", "CTC", "OBJECT_DETECTION", "MASKED_LM"),
    *("CAUSAL_LM", "IMAGE_CLASSIFICATION", "AUDIO_CLASSIFICATION", "SEQUENCE_CLASSIFICATION"),
)
_VOCABULARY, _WIDTH, _HEADS_PER_LAYER, _LAYERS, _MOST_WEIGHTS = 256, 64, 4, 2, 12_000_000
_LAYER_COUNT = re.compile(r"(num_|n_)?(hidden_|encoder_|decoder_|sparse_encoder_|sparse_decoder_)?layers?|depth")
_SIZES = {
    r"(encoder_|decoder_|out_|output_|text_|vision_|cross_attention_|pooler_)?hidden_(size|dim)": _WIDTH,
    r"d_model|n_embd|dim|emb_dim|embed_dim|embedding_(size|dim)|word_embed_proj_dim|projection_dim": _WIDTH,
    r"(num_|n_)?(encoder_|decoder_)?(attention_|key_value_|kv_|query_)?heads?|multi_query_group_num": _HEADS_PER_LAYER,
    r"head_dim|d_kv|d_head|v_head_dim|kv_lora_rank|q_lora_rank|attention_head_dim|kv_channels": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r".*(intermediate|ffn_hidden)_size.*|.*ffn_dim|d_ff|d_inner|n_inner|dff|.*feed_forward_size|mlp_dim": 96,
    r"(num_|n_|moe_num_)(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|top_k_experts|moe_k": 2,
    r"n_groups?|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r".*vocab_size.*": _VOCABULARY,
    r"max_position_embeddings|n_positions|max_target_positions|max_seq_len": 160,
    r"num_queries|max_source_positions": 20,
    r"num_blocks|attention_window": 4,
    r"state_size|mamba_d_state|linear_(key|value)_head_dim|mamba_chunk_size|chunk_size|index_head_dim": 16,
    r"linear_num_(key|value)_heads|index_n_heads": 4,
}
_UNSET = {"head_dim": 16, "num_key_value_heads": 4, "num_experts_per_tok": 2, "vocab_size": _VOCABULARY}
_UNSET |= {"n_routed_experts": 4, "n_shared_experts": 1}
_WIDTHS = ("hidden_sizes", "conv_dim", "embed_dims", "tdnn_dim", "neck_hidden_sizes", "encoder_in_channels")


def _classes():
    found = {}
    for head in _HEADS:
        for kind, name in getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES").items():
            found.setdefault(kind, name if isinstance(name, str) else name[0])
    return found


def names():
    transformers.BertModel, transformers.LlamaModel  # noqa: B018  What all share is imported once, before the forks.
    return sorted(_classes())


def build(name):
    kind = getattr(transformers, _classes()[name])
    default, failure = kind.config_class().to_dict(), None
    for settings in (shrunk(default, True), shrunk(default, True) | {"head_dim": 8}, shrunk(default, False)):
        try:
            config = kind.config_class.from_dict(settings)
            config.use_cache = False
            with torch.device("meta"):
                if sum(held.numel() for held in kind._from_config(config).parameters()) > _MOST_WEIGHTS:
                    raise ValueError("it does not get small")
            module = kind._from_config(config, dtype=torch.float32).eval()
            specimen = Specimen(module, (), inputs := _inputs(module))
            specimen.call()
            if (main := next(iter(inputs))) != "input_ids":
                specimen.options = {"input_shape": inputs[main].shape[1:], "batch_size": 2}
            return specimen
        except Exception as error:
            failure = failure or error
    raise failure


def shrunk(settings, with_widths):
    """Without `with_widths`, only what no other size depends on."""
    counts = {value for key, value in settings.items() if _LAYER_COUNT.fullmatch(key) and type(value) is int}
    by_layer = [value for value in settings.values() if isinstance(value, list) and len(value) in counts - {0, 1, 2}]
    kinds = list(zip(*(map(str, one) for one in by_layer), strict=False))
    kept = sorted({kinds.index(one) for one in kinds} | {0, 1})[:4]  # a layer of each kind

    def small(key, value):
        if key == "backbone_config" and value and value.get("model_type") in ("resnet", "timm_backbone"):
            stages = {"out_indices": [2, 3, 4][-len(value.get("out_indices") or [4]) :], "depths": [1] * 4}
            return transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 16, 32, 32], **stages).to_dict()
        if key == "per_layer_config" and value:
            return {
                at: shrunk(one, with_widths)
                for at, old in enumerate(kept)
                if (one := value.get(old) or value.get(str(old)))
            }
        if key == "image_size" and isinstance(value, list | tuple) and "patch_size" not in settings:
            return [min(side, 64) for side in value]
        if key == "mrope_section" and with_widths:
            return [4, 2, 2]
        if value is None and key in _UNSET and with_widths:
            return _UNSET[key]
        if isinstance(value, dict) and all(isinstance(inner, str) for inner in value):
            return shrunk(value, with_widths)
        if key in ("out_features", "out_indices", "stage_names") and "num_hidden_layers" in settings:
            return {"out_indices": [2], "out_features": ["stage2"]}.get(key)
        if isinstance(value, list) and key in ("depths", "num_encoder_blocks_per_stage"):
            return [1] * len(value)
        if isinstance(value, list) and key in _WIDTHS and with_widths:
            return [max(size // 8, 8) for size in value]
        if any(value is one for one in by_layer):
            return [value[at] for at in kept]
        if re.search(r"token_(id|index)$|_index$|_id$", key) and isinstance(value, int | list):
            return _token(value) if isinstance(value, int) else list(map(_token, value))
        if type(value) is not int or value <= 0:
            return value
        if _LAYER_COUNT.fullmatch(key):
            return min(value, max(_LAYERS, len(kept)))
        if key == "image_size" and with_widths:
            patch = settings.get("patch_size")
            return 4 * patch if isinstance(patch, int) and patch > 4 else min(value, 64)
        most = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), value)
        return min(value, most) if with_widths or "vocab" in key or "position" in key else value

    found = {key: small(key, value) for key, value in settings.items()}
    if with_widths and "mrope_section" not in (rotary := found.get("rope_parameters") or {"mrope_section": None}):
        rotary |= {"mrope_section": [4, 2, 2]} if re.search("vl|4v|ocr|omni", found.get("model_type", "")) else {}
    if with_widths and "mamba_n_heads" in found:
        found |= {"mamba_n_heads": 4, "mamba_d_head": found.get("mamba_expand", 2) * _WIDTH // 4, "mamba_d_ssm": None}
    return found


def _token(number):
    return number if number < _VOCABULARY else _VOCABULARY - 1 - number % 61


def _inputs(module):
    config, main = module.config, module.main_input_name
    main = main if isinstance(main, str) else main[0]
    tokens = torch.randint(5, 25, (2, 12))
    if main == "input_ids":
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    elif main == "pixel_values":
        seeing = getattr(config, "vision_config", None) or config
        size = getattr(seeing, "image_size", None) or 64
        sides = (size, size) if isinstance(size, int) else size
        inputs = {main: torch.randn(2, getattr(seeing, "num_channels", 3), *sides)}
    elif main == "input_values" and not hasattr(config, "num_mel_bins"):
        inputs = {main: torch.randn(2, 4000)}
    elif hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        inputs = {main: torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions)}
    else:  # a row of features for each frame
        parts = (config, getattr(config, "encoder_config", None))
        names = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim")
        width = next(getattr(part, name) for part in parts for name in names if hasattr(part, name))
        inputs = {main: torch.randn(2, getattr(config, "max_length", None) or 64, width)}
    takes = inspect.signature(module.forward).parameters
    if getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = tokens[:, :5]
    return inputs
