"""Any model type of transformers, small, with random weights and with settings that are not the neutral ones."""

import re

import torch
import transformers
from zoo import VOCAB, randomise

MAX_PARAMETERS = 20_000_000
IMAGE_TOKEN = 3

# By value: the settings that take it, in any config that has them. Every token goes to all four experts, or rounding
# would change the routes.
_SIZES = {
    VOCAB: """vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab unpadded_vocab_size shape_vocab_size
        pronunciation_vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size""",
    128: "max_position_embeddings n_positions max_seq_len max_target_positions attention_hidden_size",
    96: """intermediate_size ffn_dim ffn_hidden_size n_inner d_inner dff d_ff dim_ff decoder_ffn_dim encoder_ffn_dim
        hidden_dim intermediate_size_mlp dense_intermediate_size mlp_only_intermediate_size feed_forward_size""",
    64: """hidden_size d_model n_embd emb_dim embed_dim dim word_embed_proj_dim embedding_size input_embedding_size
        output_embedding_size lru_width out_hidden_size embedding_dim projection_dim adapter_in_dim adapter_out_dim""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank""",
    16: """head_dim kv_channels d_head d_kv dim_head swa_head_dim qk_nope_head_dim v_head_dim attention_head_size
        linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim indexer_head_dim mamba_d_head
        mamba_head_dim hidden_size_per_layer_input indexer_budget image_size""",
    8: """qk_rope_head_dim rotary_dim mamba_n_heads mamba_num_heads mamba_d_state state_size ssm_state_size
        mamba_chunk_size chunk_size attention_chunk_size patch_size""",
    4: """num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads
        num_decoder_attention_heads num_encoder_attention_heads linear_num_value_heads linear_num_heads index_n_heads
        indexer_n_heads swa_num_attention_heads sliding_window sliding_window_size attention_window_size window_size
        num_experts num_local_experts n_routed_experts moe_num_experts num_experts_per_tok num_experts_per_token
        moe_topk moe_k moe_top_k top_k_experts mm_tokens_per_image""",
    IMAGE_TOKEN: "image_token_id image_token_index",
    2: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers depth
        num_encoder_layers num_blocks num_key_value_heads linear_num_key_heads swa_num_key_value_heads o_groups
        attn_layer_period index_num_heads indexer_compress_ratio""",
    1: """n_group topk_group num_expert_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers
        n_shared_experts max_window_layers attn_layer_offset indexer_kv_heads bos_token_id decoder_start_token_id""",
    0: "pad_token_id num_kv_shared_layers",
}
SETTINGS = {name: value for value, names in _SIZES.items() for name in names.split()}
SETTINGS |= dict.fromkeys(["attention_bias", "mlp_bias", "use_sliding_window", "use_qk_norm", "qk_layernorm"], True)
# For float32, where a router can be given a real choice: three of eight experts, from two of four groups.
ROUTED = SETTINGS | {"n_group": 4, "num_expert_group": 4, "topk_group": 2}
ROUTED |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 8)
ROUTED |= dict.fromkeys(["num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k", "moe_top_k"], 3)
# By a pattern in the name, for settings that are floats: values at which a dropped term would show.
_PATTERNS = {
    r"drop|jitter": 0.0,
    r"norm_eps|^epsilon$": 1e-2,
    r"softcap|soft_cap|swiglu_limit": 2.0,
    r"^(attention|embedding|residual|lm_head|key)_multiplier$|^logits?_scal(e|ing)$": 0.7,
}
_LATENT_ATTENTION = {"num_key_value_heads": 4, "head_dim": 8}
_HYBRID = ["linear_attention", "full_attention"]
_THREE_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}

# What a type's config needs besides, to be consistent at this size and to have a layer of each kind.
SPECIAL = {
    "phi": {"qk_layernorm": False},  # as published
    "stablelm": {"qk_layernorm": False},
    "bamba": {"attn_layer_indices": [1]},
    "cohere": {"use_qk_norm": False},  # as in Command R. The norms of Command R+ have a weight for each head.
    "cohere_compass_text": {"rope_parameters": {"full_attention": _THREE_AXES["rope_parameters"]}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 100.0, "clip_qkv": 2.0}},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": {"intermediate_size": [96, 96], "activation_sparsity_pattern": [0.0, 0.0]},
    "glm4v_text": _THREE_AXES,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": _HYBRID},
    # Its real tokens read the padding. Where that sees no key, stock's own eager and sdpa attention disagree.
    "kolibri1_1": {"sliding_window": 24},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {"swiglu_limit": 2.5},  # one of the sweep's values is an ulp from 2, where its gradient jumps
    "mistral4": {"head_dim": 24},
    "mobilebert": {"embedding_size": 32},
    "nemotron_h": {"layers_block_type": [*_HYBRID, "moe", "mlp"]},
    "qwen2_vl_text": _THREE_AXES,
    "qwen2_5_vl_text": _THREE_AXES,
    "qwen3_vl_text": _THREE_AXES,
    "qwen3_vl_vision": {"deepstack_visual_indexes": [0]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"], "local_attn_chunk_length": 67},
    "rwkv": {"attention_hidden_size": 64},
    "siglip_vision_model": {"vision_use_head": False},  # as in the checkpoints of Gemma 3 and PaliGemma
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrink(config, sizes):
    """The arguments that make a small config of this one's class."""
    small = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            small[name] = _shrink(value, sizes) | ({"model_type": value.model_type} if value.model_type else {})
        elif name in sizes and not isinstance(value, (list, tuple)):
            small[name] = sizes[name]
        elif name == "eos_token_id" and value is not None:
            small[name] = [2] if isinstance(value, list) else 2
        elif isinstance(value, float):
            for pattern, chosen in _PATTERNS.items():
                if re.search(pattern, name):
                    small[name] = chosen
        elif name in ("layer_types", "layers_block_type", "mlp_layer_types") and value:
            kinds = list(dict.fromkeys(value))
            small[name] = [kinds[0], kinds[-1]]
    if "kv_lora_rank" in small:
        small |= {name: value for name, value in _LATENT_ATTENTION.items() if name in small}
    return small | SPECIAL.get(config.model_type, {})


def tiny(model_type, auto=transformers.AutoModelForCausalLM, sizes=SETTINGS, **settings):
    config_class = transformers.CONFIG_MAPPING[model_type]
    config = config_class(**_shrink(config_class(), sizes) | settings)
    if auto is transformers.AutoModelForCausalLM and hasattr(config, "is_decoder"):
        config.is_decoder = True
    if config.is_encoder_decoder:
        config.decoder_start_token_id = 1
    with torch.device("meta"):
        size = auto.from_config(config).num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"{model_type} still has {size} parameters: its sizes go by names that SETTINGS lacks")
    model = randomise(auto.from_config(config))
    for name, parameter in model.named_parameters():
        if "lambda_" in name:  # DiffLlama takes exp of their products, which at e^10 would magnify every rounding
            parameter.data.mul_(0.2)
    return model


def nets_of(model):
    return [module for module in model.modules() if hasattr(module, "A_log")]


def hybrid(model_type="qwen3_5_text", **settings):
    """Its decays are weak, so that what leaks from one token shows in all the later ones."""
    model = tiny(model_type, **settings)
    for net in nets_of(model):
        net.A_log.data -= 4
    return model
