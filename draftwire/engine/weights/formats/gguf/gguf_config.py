"""A GGUF's metadata, as the config.json and generation_config.json that it was made from."""

from typing import Any

from gguf import GGMLQuantizationType

from draftwire.engine.weights.formats.gguf.architectures import Fields, architecture_of
from draftwire.engine.weights.formats.gguf.decoding import stored
from draftwire.engine.weights.formats.gguf.header import Header
from draftwire.engine.weights.quantized import dense
from draftwire.engine.weights.settings import Settings
from draftwire.errors import ConfigError

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")

# A config's field, and the one that a file may have for it after its architecture's name.
_OPTIONAL = {
    "intermediate_size": "feed_forward_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_local_base_freq": "rope.freq_base_swa",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
    "first_k_dense_replace": "leading_dense_block_count",
}
_SCALING = {
    "factor": "rope.scaling.factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
}
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def read_config(header: Header) -> Settings:
    metadata, entries = header
    architecture = architecture_of(metadata)
    own = metadata.prefixed(f"{metadata.get('general.architecture', str)}.")
    own = own.updated({key: _for_all_layers(own, key) for key in ("feed_forward_length", "attention.head_count_kv")})
    if not own.get("attention.causal", bool, True):
        raise own.error("attention.causal", "makes this an embedding model, which writes no text")
    if "token_embd.weight" not in entries:
        raise ConfigError(f"{metadata.source} lacks the tensor token_embd.weight")
    layers = own.size("block_count") - own.get("nextn_predict_layers", int, 0)
    if layers > len(entries):
        raise own.error("block_count", f"is {layers}, but the file has only {len(entries)} tensors")
    hidden_size, heads = own.size("embedding_length"), own.size("attention.head_count")
    head_size, positions = own.size("attention.key_length", hidden_size // heads), own.size("context_length")
    modules = {name.split(".", 2)[-1] for name in entries}
    has_bfloat16 = any(entry.type == GGMLQuantizationType.BF16 for entry in entries.values())
    config = {
        **_found(own, _OPTIONAL),
        **_window_pattern(own),
        "model_type": architecture.model_type,
        "dtype": "bfloat16" if has_bfloat16 or architecture.overflows_float16 else "float16",
        "vocab_size": entries["token_embd.weight"].shape[0],
        "hidden_size": hidden_size,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": own.size("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": positions,
        "original_max_position_embeddings": own.size("rope.scaling.original_context_length", positions),
        "sliding_window": own.optional("attention.sliding_window", int) or None,
        "rope_theta": own.positive("rope.freq_base", 10000.0),
        "rope_scaling": _rope_scaling(header, own),
        "partial_rotary_factor": own.size("rope.dimension_count", head_size) / head_size,
        "no_rope_layers": [int(bool(each)) for each in own.get("attention.rope_pattern", list, [])],
        "tie_word_embeddings": "output.weight" not in entries,
        "attention_bias": bool(modules & {"attn_q.bias", "attn_qkv.bias"}),
        "mlp_bias": "ffn_down.bias" in modules,
        "use_qk_norm": "attn_q_norm.weight" in modules,
    }
    return Settings(config | architecture.settings(own, config), metadata.source)


def read_generation(metadata: Settings) -> Settings:
    sampling = _found(metadata.prefixed("general.sampling."), _SAMPLING)
    # They were decimals before they were stored as float32.
    return Settings(
        {key: round(value, 6) if isinstance(value, float) else value for key, value in sampling.items()},
        metadata.source,
    )


def _found(own: Settings, keys: dict[str, str]) -> Fields:
    return {field: own.values[key] for field, key in keys.items() if key in own}


def _for_all_layers(own: Settings, key: str) -> Any:
    value = own.values.get(key)
    return value[0] if isinstance(value, list) and len(set(value)) == 1 else value


def _window_pattern(own: Settings) -> Fields:
    pattern = own.values.get("attention.sliding_window_pattern")
    if isinstance(pattern, list):
        return {"layer_types": ["sliding_attention" if each else "full_attention" for each in pattern]}
    return {"sliding_window_pattern": pattern} if pattern else {}


def _rope_scaling(header: Header, own: Settings) -> Fields:
    always, short, long = (
        dense(stored(header.entries[name]).read()).tolist() if name in header.entries else None for name in ROPE_TENSORS
    )
    if always or long:  # Llama 3's scaling is stored as its result, a factor for each frequency, just as LongRoPE's is
        factors = {"short_factor": always or short, "long_factor": always or long}
        return {"rope_type": "longrope", "attention_factor": own.positive("rope.scaling.attn_factor", 1.0), **factors}
    kind = own.get("rope.scaling.type", str, "linear" if own.values.get("rope.scaling.factor") else "none")
    return {} if kind == "none" else {"rope_type": kind, "mscale": 1.0, **_found(own, _SCALING)}
