"""The table of model families, and finding one's text model in a config."""

from importlib import import_module

from draftwire.engine.models.family import Family
from draftwire.engine.weights.formats.table import format_of
from draftwire.engine.weights.settings import Settings

# A config's `model_type`, and the file and class that run it.
FAMILIES = {
    "deepseek_v3": "deepseek_v3.DeepseekV3",
    "gemma2": "gemma2.Gemma2",
    "gemma3_text": "gemma3.Gemma3",
    "gemma4_text": "gemma4.Gemma4",
    "gemma4_unified_text": "gemma4.Gemma4Unified",
    "glm4_moe": "glm4_moe.Glm4Moe",
    "gpt_oss": "gpt_oss.GptOss",
    "granite": "granite.Granite",
    "granitemoe": "granitemoe.GraniteMoe",
    "kimi_k2": "deepseek_v3.DeepseekV3",
    "llama": "llama.Llama",
    "ministral3": "ministral3.Ministral3",
    "mistral": "mistral.Mistral",
    "mistral4": "mistral4.Mistral4",
    "mixtral": "mixtral.Mixtral",
    "nemotron_h": "nemotron_h.NemotronH",
    "olmo2": "olmo2.Olmo2",
    "phi3": "phi3.Phi3",
    "qwen2": "qwen2.Qwen2",
    "qwen3": "qwen3.Qwen3",
    "qwen3_5_moe_text": "qwen3_5_moe.Qwen35Moe",
    "qwen3_5_text": "qwen3_5.Qwen35",
    "qwen3_moe": "qwen3_moe.Qwen3Moe",
    "qwen4_exp_text": "qwen4.Qwen4Moe",
    "qwen4_moe_text": "qwen4.Qwen4Moe",
    "qwen4_text": "qwen4.Qwen4",
    "smollm3": "smollm3.SmolLM3",
}

# Models that also take images, and what their `text_config` is unless it says otherwise.
_WRAPPERS: dict[str, dict[str, object]] = {
    "gemma3": {"model_type": "gemma3_text"},
    "gemma4": {"model_type": "gemma4_text"},
    "gemma4_unified": {"model_type": "gemma4_unified_text"},
    "idefics3": {"model_type": "llama"},
    "kimi_k25": {"model_type": "deepseek_v3"},
    "mistral3": {"model_type": "mistral", "tie_word_embeddings": True},
    "qwen3_5": {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": {"model_type": "qwen3_5_moe_text"},
    "qwen4": {"model_type": "qwen4_text"},
    "qwen4_exp": {"model_type": "qwen4_exp_text"},
    "qwen4_moe": {"model_type": "qwen4_moe_text"},
    "smolvlm": {"model_type": "llama"},
}


def parse_config(config: Settings, context: int | None = None) -> Family:
    """As the family that the config names reads it. `context` is the longest sequence that will be served."""
    format_of(config)  # refuses a quantized format that Draftwire does not read
    config.limit_repeats()
    text = text_settings(config)
    return family_of(text).read(text, context)


def text_settings(config: Settings) -> Settings:
    """The language model's part of a config, with its family's defaults if it has one here."""
    wrapper = _WRAPPERS.get(config.get("model_type", str, ""))
    if wrapper:
        outer = {key: config.values[key] for key in ("tie_word_embeddings",) if key in config}
        config = config.section("text_config").with_defaults(wrapper).updated(outer)
    if config.get("model_type", str, "") in FAMILIES:
        return config.with_defaults(family_of(config).defaults)
    return config


def family_of(config: Settings) -> type[Family]:
    name = config.get("model_type", str)
    if name not in FAMILIES:
        raise config.unsupported("model_type", f"'{name}' is not supported; the decoder runs {', '.join(FAMILIES)}")
    file, _, class_name = FAMILIES[name].partition(".")
    family: type[Family] = getattr(import_module(f"draftwire.engine.models.{file}"), class_name)
    return family
