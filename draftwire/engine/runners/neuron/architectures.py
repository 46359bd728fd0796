"""The architectures that NxD Inference runs correctly, and how each must be described to it."""

from typing import Any

from draftwire.engine.models.families import parse_config
from draftwire.engine.models.layers.config import DecoderConfig
from draftwire.engine.models.layers.rope import scaling
from draftwire.engine.runners.transformers.module import auto_config
from draftwire.engine.weights.hub import ModelFiles
from draftwire.engine.weights.settings import Settings
from draftwire.errors import ConfigError

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def require_family(files: ModelFiles) -> None:
    family = files.config.get("model_type", str)
    if family not in _FAMILIES:
        raise files.config.error("model_type", f"'{family}' is not supported; Neuron runs {', '.join(_FAMILIES)}")


def require_supported(files: ModelFiles, config: DecoderConfig) -> None:
    """NxD Inference would fail deep inside on these, or give wrong logits."""
    family = files.config.get("model_type", str)
    if any(config.windows):
        raise ConfigError(f"{files.name} has a sliding window, whose cache on Neuron cannot be rolled back")
    if family == "qwen3" and config.qkv_bias:
        raise files.config.error("attention_bias", "is not implemented by NxD Inference for Qwen3")
    if family == "qwen2" and _has_own_head_size(config):
        raise files.config.error("head_dim", "must be the hidden size over the heads for NxD Inference's Qwen2")
    rope_fields(files.config, family)


def implementation(files: ModelFiles, *, fused_qkv: bool) -> str:
    """The family whose classes run the model. Without a window, Mistral is a Llama, whose classes can do more."""
    family = files.config.get("model_type", str)
    if family == "mistral" and (fused_qkv or _has_own_head_size(parse_config(files.config))):
        return "llama"
    return family


def transformers_config(files: ModelFiles) -> Any:
    config = auto_config(files)
    vars(config).update(rope_fields(files.config, config.model_type))
    config.head_dim = parse_config(files.config).head_size
    # No layer has a window or chunks, but NxD Inference obeys these fields even where transformers does not.
    config.sliding_window = None
    vars(config).pop("attention_chunk_size", None)
    return config


def rope_fields(config: Settings, family: str) -> dict[str, Any]:
    """As transformers 4.57 spells them. It would not see those that version 5 saved, and would use its default base."""
    rope, kind = scaling(config)
    if kind != "default" and (kind, family) != ("llama3", "llama"):
        raise rope.error("rope_type", f"'{kind}' is not implemented by NxD Inference for this architecture")
    theta = config.section("rope_parameters").positive("rope_theta", config.positive("rope_theta", 10000.0))
    return {
        "rope_theta": rope.positive("rope_theta", theta),
        "rope_scaling": None if kind == "default" else rope.values,
    }


def _has_own_head_size(config: DecoderConfig) -> bool:
    return config.head_size != config.hidden_size // config.heads
