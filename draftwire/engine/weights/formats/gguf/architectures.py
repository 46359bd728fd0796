"""llama.cpp's architectures: the family of each, and what its converter changed or left unsaid."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from draftwire.engine.weights.settings import Settings

Fields = dict[str, Any]


@dataclass(frozen=True)
class Architecture:
    model_type: str
    # The fields of its config that `gguf_config.py` does not find: from the file's own, and from those that were found.
    settings: Callable[[Settings, Fields], Fields] = lambda own, config: {}
    modules: Mapping[str, str] = field(default_factory=dict)  # where it differs from `tensors.py`
    paired_rope: bool = False  # queries and keys are reordered, to rotate neighbours and not halves
    norms_plus_one: bool = False
    overflows_float16: bool = False


def _llama(own: Settings, config: Fields) -> Fields:
    return {"model_type": "mixtral"} if config.get("num_local_experts") else {}


def _mistral3(own: Settings, config: Fields) -> Fields:
    growth = own.optional("attention.temperature_scale", float)
    if not growth:
        return {}
    return {"model_type": "ministral3", "rope_scaling": {**config["rope_scaling"], "llama_4_scaling_beta": growth}}


def _gemma2(own: Settings, config: Fields) -> Fields:
    # No file has the scale of the scores. It follows from the head size, except in the 27B models.
    is_27b = (config["model_type"], config["num_hidden_layers"]) in (("gemma2", 46), ("gemma3_text", 62))
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return {"query_pre_attn_scalar": scalar}


def _gemma3(own: Settings, config: Fields) -> Fields:
    return _gemma2(own, config) | ({} if config["sliding_window"] else {"sliding_window_pattern": 1})


def _granite(own: Settings, config: Fields) -> Fields:
    if not own.get("rope.scaling.finetuned", bool, True):
        raise own.error("rope.scaling.finetuned", "turns RoPE off, which Draftwire's Granite cannot do")
    return {}


def _olmo2(own: Settings, config: Fields) -> Fields:
    if config["sliding_window"]:
        raise own.error("attention.sliding_window", "makes this OLMo 3, which runs only from its safetensors")
    return {}


def _qwen3_moe(own: Settings, config: Fields) -> Fields:
    return {"norm_topk_prob": True}


def _qwen35(own: Settings, config: Fields) -> Fields:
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


def _gpt_oss(own: Settings, config: Fields) -> Fields:
    return {"rope_scaling": {"truncate": False, **config["rope_scaling"]}}


_GEMMA = {"ffn_norm": "pre_feedforward_layernorm"}
_PHI = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
_GLM = {f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down")}

ARCHITECTURES = {
    "gemma2": Architecture("gemma2", _gemma2, _GEMMA, norms_plus_one=True, overflows_float16=True),
    "gemma3": Architecture("gemma3_text", _gemma3, _GEMMA, norms_plus_one=True, overflows_float16=True),
    "glm4moe": Architecture("glm4_moe", modules=_GLM),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss, {"ffn_gate_inp": "mlp.router"}, overflows_float16=True),
    "granite": Architecture("granite", _granite, paired_rope=True),
    "llama": Architecture("llama", _llama, paired_rope=True),  # also Mistral's and Mixtral's
    "mistral3": Architecture("mistral", _mistral3, paired_rope=True),
    "olmo2": Architecture("olmo2", _olmo2),
    "phi3": Architecture("phi3", modules=_PHI),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen35": Architecture("qwen3_5_text", _qwen35, norms_plus_one=True),
    "qwen35moe": Architecture("qwen3_5_moe_text", _qwen35, norms_plus_one=True),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe),
    "smollm3": Architecture("smollm3", paired_rope=True),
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
