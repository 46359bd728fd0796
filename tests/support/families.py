"""A tiny checkpoint for each family, with every option that sets it apart turned on.

The widths fill no vector or block evenly, and every count of heads can be shared by two ranks.
"""

import copy

import pytest
import transformers

from tests.support.models import make_model

TRAINED = {"original_max_position_embeddings": 16}
YARN = {"rope_type": "yarn", "factor": 4.0, **TRAINED}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED}
FACTORS = {"short_factor": [1.0, 1.1, 1.3], "long_factor": [1.5, 2.5, 4.0]}
LONGROPE = {"rope_scaling": {"type": "longrope", **FACTORS}, "partial_rotary_factor": 0.5, "pad_token_id": None}
EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 38}
GEMMA = {"sliding_window": 7, "query_pre_attn_scalar": 3, "attention_bias": True, "num_hidden_layers": 3}
GEMMA3 = {**GEMMA, "sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 7,
    "global_head_dim": 20,
    "final_logit_softcapping": 6.0,
}
GEMMA4_SHARED = {
    **GEMMA4,
    "layer_types": GEMMA4["layer_types"] * 2,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "intermediate_size": 75,
}
GEMMA4_KEYS_AS_VALUES = {**GEMMA4, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
LAYER_EMBEDDINGS = {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": 262}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 3, "moe_intermediate_size": 38}
GRANITE = {
    "attention_bias": True,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.11,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.7,
}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "head_dim": 16,
    "attention_bias": True,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 70,
}
LINEAR_EXPERTS = {**LINEAR, **EXPERTS, "num_experts": 7, "shared_expert_intermediate_size": 21}
STREAMS = {
    **LINEAR,
    "hc_count": 3,
    "hc_lowrank": 11,
    "partial_rotary_factor": 0.5,
    "indexer_n_heads": 13,  # so many that no two blocks both score 0, which transformers would order by chance
    "indexer_kv_heads": 1,
    "indexer_head_dim": 10,
    "indexer_budget": 9,
    "indexer_compress_ratio": 3,
}
NGRAMS = {
    **LINEAR_EXPERTS,
    **STREAMS,
    "output_gate_type": "sigmoid",
    "ple_layer_ids": [1, 3],
    "ple_embed_dim": 20,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "split_ngram_parts": 4,
    "eos_token_id": [69, 257],  # the first is in the tests' prompts
}
MAMBA = {
    "family": "nemotron_h",
    "mamba_num_heads": 4,
    "mamba_head_dim": 70,
    "ssm_state_size": 10,
    "n_groups": 2,
    "chunk_size": 16,
    "pad_token_id": None,
}
MAMBA_EXPERTS = {
    **MAMBA,
    **EXPERTS,
    "hybrid_override_pattern": "ME*E",
    "num_hidden_layers": 4,
    "n_routed_experts": 6,
    "moe_shared_expert_intermediate_size": 21,
    "routed_scaling_factor": 2.5,
}
LATENT = {
    **EXPERTS,
    "n_routed_experts": 8,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
    "kv_lora_rank": 22,
    "q_lora_rank": 18,
    "qk_rope_head_dim": 12,
    "qk_nope_head_dim": 10,
    "v_head_dim": 14,
}
DEEPSEEK = {
    "family": "deepseek_v3",
    **LATENT,
    "n_group": 4,
    "topk_group": 2,
    "rope_scaling": {**YARN, "mscale": 0.7, "mscale_all_dim": 0.7},
}
MISTRAL4 = {
    "family": "mistral4",
    **LATENT,
    "head_dim": 22,
    "rope_parameters": {**YARN, "rope_theta": 1e4, "llama_4_scaling_beta": 0.5, "mscale": 1.0, "mscale_all_dim": 1.0},
}

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
SIGLIP = {"vision_config": {**_TOWER, "image_size": 8, "patch_size": 2}, "mm_tokens_per_image": 4}
PIXTRAL = {"vision_config": {**_TOWER, "model_type": "pixtral"}, "tie_word_embeddings": False, "image_token_index": 261}
QWEN_VISION = {
    "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
}

TRANSFORMERS_4 = transformers.__version__ < "5"
SWIGLU_LIMIT = 7.0 if TRANSFORMERS_4 else 1.5  # transformers 4 does not read it

MODELS = {
    "llama": {"family": "llama"},
    "llama-tied-sharded": {"family": "llama", "tie_word_embeddings": True, "shard_size": "60KB"},
    "llama-biases-mha": {"family": "llama", "attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    "llama3-rope": {"family": "llama", "rope_scaling": LLAMA3},
    "linear-rope": {"family": "llama", "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "dynamic-rope": {"family": "llama", "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
    "mistral-window": {"family": "mistral", "sliding_window": 7},
    "qwen2-window": {"family": "qwen2", "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen3-yarn": {"family": "qwen3", "head_dim": 80, "rope_scaling": YARN},
    "gemma2": {"family": "gemma2", **GEMMA, "attn_logit_softcapping": 4.0, "final_logit_softcapping": 6.0},
    "gemma3_text": {"family": "gemma3_text", **GEMMA3, "final_logit_softcapping": 6.0},
    "gemma3": {"family": "gemma3_text", **GEMMA3, "wrapper": ("gemma3", SIGLIP)},
    "gemma4": {
        "family": "gemma4_text",
        **GEMMA4_KEYS_AS_VALUES,
        **LAYER_EMBEDDINGS,
        **GEMMA4_EXPERTS,
        "wrapper": ("gemma4", {"vision_config": {**_TOWER, "num_key_value_heads": 2, "position_embedding_size": 8}}),
    },
    "gemma4_unified": {
        "family": "gemma4_unified_text",
        **GEMMA4_SHARED,
        "attention_bias": True,
        "wrapper": ("gemma4_unified", {"vision_config": {"patch_size": 1, "mm_embed_dim": 8, "output_proj_dims": 8}}),
    },
    "mistral3": {"family": "mistral", "sliding_window": None, "wrapper": ("mistral3", PIXTRAL)},
    "ministral3": {
        "family": "ministral3",
        "rope_parameters": {**YARN, "rope_theta": 1e4, "llama_4_scaling_beta": 0.5},
        "wrapper": ("mistral3", PIXTRAL),
    },
    "phi3": {"family": "phi3", **LONGROPE, **TRAINED, "sliding_window": 9},
    "phi3-short": {"family": "phi3", **LONGROPE, "original_max_position_embeddings": 256},
    "granite": {"family": "granite", **GRANITE, "mlp_bias": True},
    "granitemoe": {"family": "granitemoe", **GRANITE, "num_local_experts": 5, "num_experts_per_tok": 3},
    "smollm3": {
        "family": "smollm3",
        "num_hidden_layers": 3,
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 7,
        "pad_token_id": None,
    },
    "olmo2": {"family": "olmo2", "attention_bias": True},
    "mixtral": {"family": "mixtral", "num_local_experts": 5, "sliding_window": 7},
    "mixtral-stacked": {"family": "mixtral", "num_local_experts": 5, "stacked": True},
    "qwen3_moe": {
        "family": "qwen3_moe",
        **EXPERTS,
        "num_experts": 19,
        "num_hidden_layers": 4,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [1],
        "use_sliding_window": True,
        "sliding_window": 9,
        "attention_bias": True,
    },
    "qwen3_moe-normalized": {"family": "qwen3_moe", **EXPERTS, "num_experts": 6, "norm_topk_prob": True},
    "glm4_moe": {
        "family": "glm4_moe",
        **EXPERTS,
        "n_routed_experts": 12,
        "n_group": 4,
        "topk_group": 2,
        "n_shared_experts": 2,
        "routed_scaling_factor": 2.5,
        "use_qk_norm": True,
        "attention_bias": True,
    },
    "gpt_oss": {"family": "gpt_oss", "num_local_experts": 6, "sliding_window": 7, "swiglu_limit": SWIGLU_LIMIT},
    "qwen3_5_text": {"family": "qwen3_5_text", **LINEAR},
    "qwen3_5": {"family": "qwen3_5_text", **LINEAR, "wrapper": ("qwen3_5", QWEN_VISION)},
    "qwen3_5_moe_text": {"family": "qwen3_5_moe_text", **LINEAR_EXPERTS},
    "qwen3_5_moe": {
        "family": "qwen3_5_moe_text",
        **LINEAR_EXPERTS,
        "wrapper": ("qwen3_5_moe", QWEN_VISION),
        "stacked": True,
    },
    "deepseek_v3": {**DEEPSEEK, "attention_bias": True},
    "mistral4": {**MISTRAL4, "q_lora_rank": None, "rope_interleave": False, "wrapper": ("mistral3", PIXTRAL)},
    "nemotron_h": {**MAMBA_EXPERTS, "hybrid_override_pattern": "M-*E"},
    "nemotron_h-latent": {**MAMBA_EXPERTS, "moe_latent_size": 22, "n_group": 3, "topk_group": 2, "stacked": True},
    "qwen4_text": {"family": "qwen4_text", **STREAMS},
    "qwen4_moe": {"family": "qwen4_moe_text", **NGRAMS, "norm_topk_prob": False, "wrapper": ("qwen4_moe", QWEN_VISION)},
}


def make_family(name, tmp_path_factory):
    settings = MODELS[name]
    if settings["family"] not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} lacks {settings['family']}")
    return make_model(tmp_path_factory.mktemp(name), **copy.deepcopy(settings))
