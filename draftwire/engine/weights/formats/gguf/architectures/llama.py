"""Llama's architecture, and those that differ little from it."""

from draftwire.engine.weights.formats.gguf.architectures.architecture import (
    Architecture,
    Fields,
    read_alternating_window,
    read_experts,
    read_window,
)
from draftwire.engine.weights.formats.gguf.keys import Keys

_ROUTER = {"ffn_gate_inp": "mlp.router"}
_PHI = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}


def _llama(own: Keys, config: Fields) -> Fields:
    window = read_window(own)
    if own.optional("expert_count", int):
        return {"model_type": "mixtral", **read_experts(own), **window}
    return {"model_type": "mistral", **window} if window["sliding_window"] else {}


def _mistral3(own: Keys, config: Fields) -> Fields:
    growth = own.optional("attention.temperature_scale", float)
    if not growth:
        return read_window(own)
    rope = {**config["rope_scaling"], "llama_4_scaling_beta": growth}
    return {"model_type": "ministral3", "rope_scaling": rope, **read_window(own)}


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
    return _granite(own, config) | read_experts(own)


def _olmo2(own: Keys, config: Fields) -> Fields:
    if read_window(own)["sliding_window"]:
        raise own.error("attention.sliding_window", "makes this OLMo 3, which runs only from its safetensors")
    return {}


def _phi3(own: Keys, config: Fields) -> Fields:
    return read_window(own)


def _smollm3(own: Keys, config: Fields) -> Fields:
    return {"no_rope_layers": [int(bool(each)) for each in own.get("attention.rope_pattern", list, [])]}


def _gpt_oss(own: Keys, config: Fields) -> Fields:
    rope = {"truncate": False, **config["rope_scaling"]}
    return {"rope_scaling": rope, **read_experts(own), **read_alternating_window(own, config)}


ARCHITECTURES = {
    "gpt-oss": Architecture("gpt_oss", _gpt_oss, _ROUTER, overflows_float16=True),
    "granite": Architecture("granite", _granite, paired_rope=True),
    "granitemoe": Architecture("granitemoe", _granite_moe, _ROUTER, paired_rope=True),
    "llama": Architecture("llama", _llama, paired_rope=True),  # also Mistral's and Mixtral's
    "mistral3": Architecture("mistral", _mistral3, paired_rope=True),
    "olmo2": Architecture("olmo2", _olmo2),
    "phi3": Architecture("phi3", _phi3, _PHI),
    "smollm3": Architecture("smollm3", _smollm3, paired_rope=True),
}
