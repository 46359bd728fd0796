"""llama.cpp's architectures: the family of each, its own keys, and what its converters changed or left unsaid."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gguf import ExpertGatingFuncType

from draftwire.engine.weights.formats.gguf.keys import Keys
from draftwire.engine.weights.settings import Settings

Fields = dict[str, Any]


@dataclass(frozen=True)
class Architecture:
    model_type: str
    # The fields of its config that `gguf_config.py` does not find: from the file's own, and from those that were found.
    settings: Callable[[Keys, Fields], Fields] = lambda own, config: {}
    modules: Mapping[str, str] = field(default_factory=dict)  # where it differs from `tensors.py`
    paired_rope: bool = False  # queries and keys are reordered, to rotate neighbours and not halves
    norms_plus_one: bool = False
    overflows_float16: bool = False
    rope_base: float = 10000.0  # of a file that does not say
    gating: ExpertGatingFuncType = ExpertGatingFuncType.SOFTMAX


def _window(own: Keys) -> Fields:
    return {"sliding_window": own.optional("attention.sliding_window", int) or None}


def _window_pattern(own: Keys, config: Fields) -> Fields:
    """A file has a flag for each layer, or the period of those that see everything."""
    pattern = own.take("attention.sliding_window_pattern")
    if pattern is None:
        return {}
    if not isinstance(pattern, list):
        period = own.size("attention.sliding_window_pattern")
        pattern = [(layer + 1) % period for layer in range(config["num_hidden_layers"])]
    return {"layer_types": ["sliding_attention" if slides else "full_attention" for slides in pattern]}


def _alternating_window(own: Keys, config: Fields) -> Fields:
    """A file that is silent has its family's window."""
    return own.renamed({"sliding_window": "attention.sliding_window"}) | _window_pattern(own, config)


def _experts(own: Keys) -> Fields:
    return {"num_local_experts": own.size("expert_count"), "num_experts_per_tok": own.size("expert_used_count")}


def _llama(own: Keys, config: Fields) -> Fields:
    window = _window(own)
    if own.optional("expert_count", int):
        return {"model_type": "mixtral", **_experts(own), **window}
    return {"model_type": "mistral", **window} if window["sliding_window"] else {}


def _mistral3(own: Keys, config: Fields) -> Fields:
    growth = own.optional("attention.temperature_scale", float)
    if not growth:
        return _window(own)
    rope = {**config["rope_scaling"], "llama_4_scaling_beta": growth}
    return {"model_type": "ministral3", "rope_scaling": rope, **_window(own)}


def _gemma(own: Keys, config: Fields) -> Fields:
    # No converter writes the scale of the scores. It follows from the head size, except in the 27B models.
    is_27b = (config["model_type"], config["num_hidden_layers"]) in (("gemma2", 46), ("gemma3_text", 62))
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    keys = {"final_logit_softcapping": "final_logit_softcapping", "hidden_activation": "hidden_activation"}
    return {"query_pre_attn_scalar": scalar, **own.renamed(keys)}


def _gemma2(own: Keys, config: Fields) -> Fields:
    cap = own.renamed({"attn_logit_softcapping": "attn_logit_softcapping"})
    return _gemma(own, config) | _alternating_window(own, config) | cap


def _gemma3(own: Keys, config: Fields) -> Fields:
    fields = _gemma(own, config) | _window(own) | _window_pattern(own, config)
    fields |= own.renamed({"rope_local_base_freq": "rope.freq_base_swa"})
    if not fields["sliding_window"]:
        fields |= {"sliding_window_pattern": 1, "layer_types": None}
    # Ollama leaves out the scaling that every Gemma 3 with this context has.
    from_ollama = own.has_alias or "rope.freq_base" not in own or "vision.block_count" in own
    if from_ollama and config["max_position_embeddings"] >= 131072 and "rope.scaling.type" not in own:
        fields["rope_scaling"] = config["rope_scaling"] or {"rope_type": "linear", "factor": 8.0}
    return fields


def _granite(own: Keys, config: Fields) -> Fields:
    if not own.get("rope.scaling.finetuned", bool, True):
        raise own.error("rope.scaling.finetuned", "turns RoPE off, which Draftwire's Granite cannot do")
    keys = {
        "embedding_multiplier": "embedding_scale",
        "attention_multiplier": "attention.scale",
        "residual_multiplier": "residual_scale",
        "logits_scaling": "logit_scale",
    }
    return {"attention_multiplier": config["head_dim"] ** -0.5, **own.renamed(keys)}


def _granite_moe(own: Keys, config: Fields) -> Fields:
    return _granite(own, config) | _experts(own)


def _olmo2(own: Keys, config: Fields) -> Fields:
    if _window(own)["sliding_window"]:
        raise own.error("attention.sliding_window", "makes this OLMo 3, which runs only from its safetensors")
    return {}


def _phi3(own: Keys, config: Fields) -> Fields:
    return _window(own)


def _smollm3(own: Keys, config: Fields) -> Fields:
    return {"no_rope_layers": [int(bool(each)) for each in own.get("attention.rope_pattern", list, [])]}


def _qwen3_moe(own: Keys, config: Fields) -> Fields:
    keys = {"moe_intermediate_size": "expert_feed_forward_length", "norm_topk_prob": "expert_weights_norm"}
    return {"norm_topk_prob": True, **_experts(own), **own.renamed(keys)}


def _qwen35(own: Keys, config: Fields) -> Fields:
    linear, value_heads = own.get("attention.recurrent_layers", list, []), own.size("ssm.time_step_rank")
    return {
        "layer_types": ["linear_attention" if each else "full_attention" for each in linear],
        "full_attention_interval": own.size("full_attention_interval", 4),
        "linear_num_key_heads": own.size("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": own.size("ssm.state_size"),
        "linear_value_head_dim": own.size("ssm.inner_size") // value_heads,
        "linear_conv_kernel_dim": own.size("ssm.conv_kernel"),
    }


def _qwen35_moe(own: Keys, config: Fields) -> Fields:
    keys = {
        "moe_intermediate_size": "expert_feed_forward_length",
        "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    }
    return _qwen35(own, config) | _experts(own) | own.renamed(keys)


def _glm4_moe(own: Keys, config: Fields) -> Fields:
    keys = {
        "moe_intermediate_size": "expert_feed_forward_length",
        "n_shared_experts": "expert_shared_count",
        "n_group": "expert_group_count",
        "topk_group": "expert_group_used_count",
        "routed_scaling_factor": "expert_weights_scale",
        "norm_topk_prob": "expert_weights_norm",
        "first_k_dense_replace": "leading_dense_block_count",
    }
    return _experts(own) | own.renamed(keys)


def _gpt_oss(own: Keys, config: Fields) -> Fields:
    rope = {"truncate": False, **config["rope_scaling"]}
    return {"rope_scaling": rope, **_experts(own), **_alternating_window(own, config)}


_GEMMA = {"ffn_norm": "pre_feedforward_layernorm"}
_ROUTER = {"ffn_gate_inp": "mlp.router"}
_PHI = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
_GLM = {f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down")}

ARCHITECTURES = {
    "gemma2": Architecture("gemma2", _gemma2, _GEMMA, norms_plus_one=True, overflows_float16=True),
    "gemma3": Architecture("gemma3_text", _gemma3, _GEMMA, norms_plus_one=True, overflows_float16=True, rope_base=1e6),
    "glm4moe": Architecture("glm4_moe", _glm4_moe, _GLM, gating=ExpertGatingFuncType.SIGMOID),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss, _ROUTER, overflows_float16=True),
    "granite": Architecture("granite", _granite, paired_rope=True),
    "granitemoe": Architecture("granitemoe", _granite_moe, _ROUTER, paired_rope=True),
    "llama": Architecture("llama", _llama, paired_rope=True),  # also Mistral's and Mixtral's
    "mistral3": Architecture("mistral", _mistral3, paired_rope=True),
    "olmo2": Architecture("olmo2", _olmo2),
    "phi3": Architecture("phi3", _phi3, _PHI),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen35": Architecture("qwen3_5_text", _qwen35, norms_plus_one=True),
    "qwen35moe": Architecture("qwen3_5_moe_text", _qwen35_moe, norms_plus_one=True),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe),
    "smollm3": Architecture("smollm3", _smollm3, paired_rope=True),
}


def architecture_of(metadata: Settings) -> Architecture:
    kind, name = metadata.get("general.type", str, "model"), metadata.get("general.architecture", str, "")
    if kind != "model":
        raise metadata.error("general.type", f"is '{kind}', so this file is not a language model")
    if "prism.hadamard.version" in metadata:
        raise metadata.error("prism.hadamard.version", "rotates the activations, which Draftwire does not do")
    if name not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise metadata.error("general.architecture", f"'{name}' is not one that Draftwire reads from GGUF: {known}")
    return ARCHITECTURES[name]
