"""Gemma 2 to 4, and Gemma 4's assistant."""

from dataclasses import replace

from draftwire.engine.weights.formats.gguf.architectures.architecture import (
    Architecture,
    Fields,
    read_alternating_window,
    read_experts,
    read_window,
    read_window_pattern,
)
from draftwire.engine.weights.formats.gguf.keys import Keys
from draftwire.errors import ConfigError

_GEMMA = {"ffn_norm": "pre_feedforward_layernorm"}
_GEMMA4_KEYS = {
    "final_logit_softcapping": "final_logit_softcapping",
    "hidden_activation": "hidden_activation",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "num_kv_shared_layers": "attention.shared_kv_layers",
}
_GEMMA4_MODULES = {
    **_GEMMA,
    **{f"ffn_{part}_exps": f"experts.{{}}.{part}_proj" for part in ("gate", "up", "down")},
    **{f"post_ffw_norm_{number}": f"post_feedforward_layernorm_{number}" for number in (1, 2)},
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
}


def _gemma(own: Keys, config: Fields) -> Fields:
    # No converter writes the scale of the scores. It follows from the head size, except in the 27B models.
    is_27b = (config["model_type"], config["num_hidden_layers"]) in (("gemma2", 46), ("gemma3_text", 62))
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    keys = {"final_logit_softcapping": "final_logit_softcapping", "hidden_activation": "hidden_activation"}
    return {"query_pre_attn_scalar": scalar, **own.renamed(keys)}


def _gemma2(own: Keys, config: Fields) -> Fields:
    cap = own.renamed({"attn_logit_softcapping": "attn_logit_softcapping"})
    return _gemma(own, config) | read_alternating_window(own, config) | cap


def _gemma3(own: Keys, config: Fields) -> Fields:
    fields = _gemma(own, config) | read_window(own) | read_window_pattern(own, config)
    fields |= own.renamed({"rope_local_base_freq": "rope.freq_base_swa"})
    if not fields["sliding_window"]:
        fields |= {"sliding_window_pattern": 1, "layer_types": None}
    # Ollama leaves out the scaling that every Gemma 3 with this context has.
    from_ollama = own.has_alias or "rope.freq_base" not in own or "vision.block_count" in own
    if from_ollama and config["max_position_embeddings"] >= 131072 and "rope.scaling.type" not in own:
        fields["rope_scaling"] = config["rope_scaling"] or {"rope_type": "linear", "factor": 8.0}
    return fields


def _gemma4(own: Keys, config: Fields) -> Fields:
    """The keys that end in swa are for the layers with a window, and the usual ones for the others."""
    fields = read_alternating_window(own, config) | own.renamed(_GEMMA4_KEYS)
    kinds, local_size = fields.get("layer_types", []), own.size("attention.key_length_swa")
    kv_heads = [config["num_key_value_heads"]] * len(kinds)
    if "attention.head_count_kv" in own.uneven:
        kv_heads = own.by_layer("attention.head_count_kv")
    if not len(kinds) == len(kv_heads) == config["num_hidden_layers"]:
        raise own.error("attention.sliding_window_pattern", "and head_count_kv must have an entry for each layer")
    sizes = {"sliding_attention": local_size, "full_attention": config["head_dim"]}
    ropes = {
        "sliding_attention": {"rope_theta": own.positive("rope.freq_base_swa", 1e4, above=1)},
        "full_attention": {"rope_theta": config["rope_theta"], **_proportional_rope(own, config)},
    }
    if own.optional("expert_count", int):
        keys = {"num_experts": "expert_count", "top_k_experts": "expert_used_count"}
        keys["moe_intermediate_size"] = "expert_feed_forward_length"
        fields |= {"enable_moe_block": True, **read_experts(own), **own.renamed(keys)}
    return {
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": config["vocab_size"],
        "head_dim": local_size,
        "per_layer_config": {
            str(layer): {"head_dim": sizes[kind], "num_key_value_heads": kv_heads[layer]}
            for layer, kind in enumerate(kinds)
        },
        "rope_parameters": ropes,
        "rope_scaling": None,
        "use_double_wide_mlp": "feed_forward_length" in own.uneven,
        **fields,
    }


def _proportional_rope(own: Keys, config: Fields) -> Fields:
    """A file divides each frequency by a factor, which is 1 for the pairs that turn and huge for the others."""
    factors = config["rope_scaling"].get("short_factor") or []
    turning = factors.count(1)
    if 2 * len(factors) != config["head_dim"] or min(factors[turning:], default=1e30) < 1e20:
        raise ConfigError(f"{own.source} lacks a rope_freqs.weight that describes Gemma 4's proportional RoPE")
    if config["rope_scaling"]["attention_factor"] != 1:
        raise own.error("rope.scaling.attn_factor", "does not apply to Gemma 4's proportional RoPE")
    # Half a pair more, so that rounding down gives this number again.
    return {"rope_type": "proportional", "partial_rotary_factor": min((turning + 0.5) / len(factors), 1.0)}


def _gemma4_assistant(own: Keys, config: Fields) -> Fields:
    return _gemma4(own, config) | {"backbone_hidden_size": own.size("embedding_length_out")}


_GEMMA4 = Architecture(
    "gemma4_text",
    _gemma4,
    _GEMMA4_MODULES,
    overflows_float16=True,
    rope_base=1e6,
    uneven=("feed_forward_length", "attention.head_count_kv"),
)


ARCHITECTURES = {
    "gemma2": Architecture("gemma2", _gemma2, _GEMMA, norms_plus_one=True, overflows_float16=True),
    "gemma3": Architecture("gemma3_text", _gemma3, _GEMMA, norms_plus_one=True, overflows_float16=True, rope_base=1e6),
    "gemma4": _GEMMA4,
    "gemma4-assistant": replace(_GEMMA4, model_type="gemma4_assistant", settings=_gemma4_assistant, is_head=True),
}
