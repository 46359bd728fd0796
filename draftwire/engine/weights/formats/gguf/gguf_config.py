"""A GGUF's metadata, as the config.json and generation_config.json that it was made from."""

import math
import re
from typing import Any

from gguf import GGMLQuantizationType

from draftwire.engine.weights.formats.gguf.architectures.architecture import Architecture, Fields
from draftwire.engine.weights.formats.gguf.architectures.table import architecture_of
from draftwire.engine.weights.formats.gguf.decoding import stored
from draftwire.engine.weights.formats.gguf.header import Header
from draftwire.engine.weights.formats.gguf.keys import Keys
from draftwire.engine.weights.quantized import dense
from draftwire.engine.weights.settings import Settings
from draftwire.errors import ConfigError

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")

_MOST_LAYERS = 4096

# The names that Ollama and llama.cpp's earlier releases have for a key.
_ALIASES = {
    "attention.head_dim": "attention.key_length",
    "attention.layer_norm_epsilon": "attention.layer_norm_rms_epsilon",
    "norm_top_k_prob": "expert_weights_norm",
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scale_linear": "rope.scaling.factor",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_HARMLESS = re.compile(
    # The tensors' shapes say the same.
    r"vocab_size|attention\.value_length|expert_(shared_)?feed_forward_length|expert_shared_count"
    # They describe the file's history, or how to make embeddings.
    r"|tensor_data_layout|rope\.scaling\.finetuned|pooling_type"
    # They are for images and sound. In text, all axes of a RoPE with several have the same position.
    r"|(vision|audio|mm)\..*|(image|vision_start|vision_end)_token_(id|index)|spatial_merge_size"
    r"|n_deepstack_layers|deepstack_mapping|(rope\.)?mrope_(sections?|interleaved)|rope\.dimension_sections"
)
# Converters write 0 for a setting that a model lacks.
_OFF_AT_0 = (
    *("attention.clamp_kqv", "attention.max_alibi_bias", "attention.scale", "attention.sliding_window"),
    *("attention.temperature_scale", "attn_logit_softcapping", "final_logit_softcapping", "use_parallel_residual"),
    *("expert_count", "expert_used_count", "leading_dense_block_count", "rope.scaling.alpha"),
    *("rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow", "rope.scaling.yarn_log_multiplier"),
)
_OFF_AT_0_OR_1 = (
    *("embedding_scale", "logit_scale", "residual_scale"),
    *("expert_group_count", "expert_group_used_count", "expert_weights_scale"),
    *("rope.scaling.attn_factor", "rope.scaling.factor", "rope.scaling.mscale"),
)
_ALWAYS_TRUE = ("attention.rope_pattern", "expert_weights_norm", "ssm.v_head_reordered")

_YARN = {
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "mscale": "rope.scaling.mscale",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "truncate": "rope.scaling.yarn_truncate",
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
    own = Keys(metadata, f"{metadata.get('general.architecture', str)}.", _ALIASES)
    for key in ("feed_forward_length", "attention.head_count", "attention.head_count_kv"):
        _unify_layers(own, key, may_differ=key in architecture.uneven)
    if not own.get("attention.causal", bool, True):
        raise own.error("attention.causal", "makes this an embedding model, which writes no text")
    if "token_embd.weight" not in entries:
        raise ConfigError(f"{metadata.source} lacks the tensor token_embd.weight")
    blocks, mtp_layers = own.size("block_count"), own.get("nextn_predict_layers", int, 0)
    if architecture.is_head:  # all its layers are for multi-token prediction
        mtp_layers = 0
    # An MTP layer may be published without the model's others.
    if blocks > (_MOST_LAYERS if mtp_layers else len(entries)):
        raise own.error("block_count", f"is {blocks}, but the file has only {len(entries)} tensors")
    if not 0 <= mtp_layers < blocks:
        raise own.error("nextn_predict_layers", f"is {mtp_layers}, but the file has only {blocks} layers")
    hidden_size, heads = own.size("embedding_length"), own.size("attention.head_count")
    head_size, positions = own.size("attention.key_length", hidden_size // heads), own.size("context_length")
    modules = {name.split(".", 2)[-1] for name in entries}
    has_bfloat16 = any(entry.type == GGMLQuantizationType.BF16 for entry in entries.values())
    config = {
        **own.renamed({"intermediate_size": "feed_forward_length", "hidden_act": "hidden_activation"}),
        **own.renamed({"rms_norm_eps": "attention.layer_norm_rms_epsilon"}),
        "model_type": architecture.model_type,
        "dtype": "bfloat16" if has_bfloat16 or architecture.overflows_float16 else "float16",
        "vocab_size": entries["token_embd.weight"].shape[0],
        "hidden_size": hidden_size,
        "num_hidden_layers": blocks - mtp_layers,
        "num_nextn_predict_layers": mtp_layers,
        "num_attention_heads": heads,
        "num_key_value_heads": own.size("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": positions,
        "original_max_position_embeddings": own.size("rope.scaling.original_context_length", positions),
        "rope_theta": own.positive("rope.freq_base", architecture.rope_base, above=1),
        "rope_scaling": _rope_scaling(header, own),
        "mrope_section": own.values.get("rope.dimension_sections"),
        "partial_rotary_factor": own.size("rope.dimension_count", head_size) / head_size,
        "tie_word_embeddings": "output.weight" not in entries,
        "attention_bias": bool(modules & {"attn_q.bias", "attn_qkv.bias"}),
        "mlp_bias": "ffn_down.bias" in modules,
        "attention_k_eq_v": any(name.replace(".attn_k.", ".attn_v.") not in entries for name in entries),
        "use_qk_norm": "attn_q_norm.weight" in modules,
    }
    config |= architecture.settings(own, config)
    own.refuse_unread(_HARMLESS, _implied(architecture, config))
    return Settings(config, metadata.source)


def read_generation(metadata: Settings) -> Settings:
    sampling = Keys(metadata, "general.sampling.").renamed(_SAMPLING)
    sampling["suppress_tokens"] = metadata.ids("tokenizer.ggml.suppress_tokens")
    # They were decimals before they were stored as float32.
    return Settings(
        {key: round(value, 6) if isinstance(value, float) else value for key, value in sampling.items()},
        metadata.source,
    )


def _unify_layers(own: Keys, key: str, *, may_differ: bool) -> None:
    """A size may be listed for each layer, with 0 for those that lack the part."""
    value = own.values.get(key)
    if isinstance(value, list) and len(sizes := set(value) - {0}) == 1:
        own.values[key] = sizes.pop()
    elif isinstance(value, list) and value and may_differ:
        own.uneven.add(key)
        own.values[key] = value[0]


def _implied(architecture: Architecture, config: Fields) -> dict[str, tuple[Any, ...]]:
    return {
        **dict.fromkeys(_OFF_AT_0, (0,)),
        **dict.fromkeys(_OFF_AT_0_OR_1, (0, 1)),
        **dict.fromkeys(_ALWAYS_TRUE, (True,)),
        **dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa"), (config["head_dim"],)),
        "rope.dimension_count_swa": (round(config["head_dim"] * config["partial_rotary_factor"]),),
        "rope.freq_base_swa": (config["rope_theta"],),
        "expert_gating_func": (0, architecture.gating),
    }


def _rope_scaling(header: Header, own: Keys) -> Fields:
    always, short, long = (
        dense(stored(header.entries[name]).read()).tolist() if name in header.entries else None for name in ROPE_TENSORS
    )
    kind = own.get("rope.scaling.type", str, "") or "linear"
    if always or short or long:
        # Llama 3's scaling is stored as its result, a factor for each frequency, just as LongRoPE's is.
        factors = {"short_factor": always or short, "long_factor": always or long}
        return {"rope_type": "longrope", "attention_factor": own.positive("rope.scaling.attn_factor", 1.0), **factors}
    factor = own.optional("rope.scaling.factor", float) or None
    if kind in ("none", "default") or (kind == "linear" and not factor):
        return {}
    if kind != "yarn":
        return {"rope_type": kind, "factor": factor}
    yarn = {"rope_type": kind, "factor": factor, "mscale": 1.0, **own.renamed(_YARN)}
    yarn |= {beta: None for beta in ("beta_fast", "beta_slow") if not yarn.get(beta)}
    # The converter stores both `attn_factor`, which multiplies YaRN's magnitude, and `attention_factor`, which
    # replaces it, under this key. A config that has the latter spells out YaRN's own.
    scale = own.positive("rope.scaling.yarn_attn_factor", 1.0)
    if math.isclose(scale, 1 + 0.1 * math.log(max(factor or 1, 1)), rel_tol=1e-4):
        scale = 1.0
    return yarn | {"attn_factor": scale * own.positive("rope.scaling.attn_factor", 1.0)}
