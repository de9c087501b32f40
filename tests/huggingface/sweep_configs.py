"""A tiny random model of each text architecture of transformers."""

import re

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY = 64
_MOST_PARAMETERS = 10_000_000

# An architecture takes the last of these heads that it has.
_CLASSES = {
    **modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
ARCHITECTURES = sorted(_CLASSES)
# Their loss needs more than text, or labels of a fixed length.
WITHOUT_LOSS = {"fsmt", "git", "granite_speech", "granite_speech_plus", "perceiver"}

# By the names of settings; the last match counts. Windows and chunks are shorter than the longest row.
_SMALL = {
    r"\w*vocab(_size\w*)?": VOCABULARY,
    r"\w*hidden_size\w*|d_model|n_embd|dim|(\w+_)?emb(ed|edding)?_(size|dim)|d_embed|word_embed_proj_dim": 32,
    r"\w*intermediate_size\w*|\w*ffn_dim|d_ff|d_inner|dff|n_inner|hidden_dim|dim_ff|feed_forward_size": 32,
    r"lru_width|d_latents|(?!audio_)\w+_channels?|output_dim|true_hidden_size|intra_bottleneck_size": 32,
    r"(num|n)_(\w+_)?layers?|(en|de)coder_layers|num_blocks|num_self_attends_per_block": 2,
    r"(\w+_)?(num|n)_(\w+_)?heads?|(en|de)coder_attention_heads": 2,
    r"(\w+_)?head_(dim|size)|(\w+_)?d_head|d_kv|dim_head|kv_channels|\w+_(lora_|dt_)rank|\w+_per_layer_input": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim|num_latents": 8,
    r"(moe_)?(num|n)_(local_|routed_|zero_)?experts|zero_expert_num|mamba_(n|num)_heads": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|num_selected_experts|(attn|expert)_layer_period": 2,
    r"n_groups?|(topk|num_expert)_group|\w+_n_groups|first_k_dense_replace|num_dense_layers|\w+_layer_offset": 1,
    r"index(er)?_(n|num)_heads": 32,  # with few, their rectified scores tie at 0, and topk may break a tie either way
    r"(\w+_)?(state_size|d_state)": 4,
    r"(sliding_|attention_)?window(_size)?|local_attention|\w*chunk_size|index_topk|block_size": 4,
    r"max_(\w+_)?position_embeddings|n_positions|max_seq_len": 160,
    r"mamba_d_ssm|vocab_size_per_layer_input": 64,
}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2}
_WITHOUT_DEFAULT = r"vocab_size|head_dim|num_key_value_heads|num_experts_per_tok|n_routed_experts"
_DERIVED = r"qk_head_dim|per_layer_config|attention_hidden_size|attention_head_dim"
_HYBRID = ["linear_attention", "full_attention"]
_BY_ARCHITECTURE = {
    "bailing_hybrid": {"layer_group_size": 2},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"use_cache": False},
    "canine": {"downsampling_rate": 1, "local_transformer_stride": 4},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 32}},
    "dory": {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "mlp"] * 3},
    "dots1": {"n_shared_experts": 1},
    "funnel": {"block_sizes": [1]},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "layoutlmv3": {"coordinate_size": 4, "shape_size": 8, "visual_embed": False},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "lilt": {"hidden_size": 48},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 4},
    "minimax": {"num_hidden_layers": 3, "layer_types": ["full_attention", *_HYBRID]},  # its last layer has no decay
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"], "local_attn_chunk_length": 4},
    "rwkv": {"use_cache": False, "attention_hidden_size": 32},  # its cache forbids gradients
    "xlstm": {"use_cache": False, "qk_dim_factor": 1.0, "hidden_size": 64, "embedding_dim": 64},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "linear_attention", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
    **{
        name: {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 4}
        | {"indexer_compress_ratio": 2}
        for name in ["qwen4_exp", "qwen4_exp_text"]
    },
}


def _small_settings(config):
    defaults = config.to_dict()
    settings = {"decoder_start_token_id": 2} if defaults.get("is_encoder_decoder") else {}
    for key, default in defaults.items():
        size = next((size for pattern, size in reversed(_SMALL.items()) if re.fullmatch(pattern, key)), None)
        if re.fullmatch(_DERIVED, key) or (key == "head_dim" and "qk_rope_head_dim" in defaults):
            continue
        if key in config.sub_configs and default is not None:
            settings[key] = {"model_type": default.get("model_type")} | _small_settings(getattr(config, key))
        elif key in _TOKENS:
            settings[key] = _TOKENS[key]
        elif re.fullmatch(r"\w+_(token_id|index)", key) and type(default) is int and default >= VOCABULARY:
            settings[key] = 3
        elif size and ((type(default) is int and default > 0) or re.fullmatch(_WITHOUT_DEFAULT, key)):
            settings[key] = size
        elif isinstance(default, list) and len(default) == getattr(config, "num_hidden_layers", None):
            kinds = [size] if size else [kind for place, kind in enumerate(default) if kind not in default[:place]]
            settings[key] = [kinds[0], "full_attention" if "full_attention" in kinds[1:] else kinds[-1]]
    return settings


def tiny(name, classes=_CLASSES, **settings):
    """In eval mode, with weights that are large enough to show a wrong position or mask."""
    cls = classes[name]
    cls = getattr(transformers, cls if isinstance(cls, str) else cls[0])
    settings = _small_settings(cls.config_class()) | _BY_ARCHITECTURE.get(name, {}) | settings
    with torch.device("meta"):
        count = cls(cls.config_class(**settings)).num_parameters()
    if count > _MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = cls(cls.config_class(**settings)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.15 * torch.randn_like(parameter))
    return model
