"""The shape of a decoder, read from a transformers config.json."""

from dataclasses import dataclass

from draftwire.engine.models.layers.rope import Rope
from draftwire.engine.weights.settings import Settings

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int, ...]  # for each layer, how many positions a row sees; 0 is all
    eps: float
    rope: Rope
    tied: bool
    max_positions: int

    @property
    def layers(self) -> int:
        return len(self.windows)

    @classmethod
    def parse(cls, config: Settings) -> "DecoderConfig":
        family = config.get("model_type", str)
        if family not in FAMILIES:
            raise config.error("model_type", f"'{family}' is not supported; the decoder runs {', '.join(FAMILIES)}")
        refuse_quantized(config)
        if (activation := config.get("hidden_act", str, "silu")) not in ("silu", "swish"):
            raise config.error("hidden_act", f"'{activation}' is not supported; only silu is")
        hidden_size, heads = config.size("hidden_size"), config.size("num_attention_heads")
        kv_heads = config.size("num_key_value_heads", heads)
        if heads % kv_heads:
            raise config.error("num_key_value_heads", f"{kv_heads} does not divide the {heads} attention heads")
        head_size = config.size("head_dim", 128 if family == "qwen3" else hidden_size // heads)
        if head_size % 2 or head_size > 1024:
            raise config.error("head_dim", f"must be even and at most 1024, not {head_size}")
        return cls(
            vocab_size=config.size("vocab_size"),
            hidden_size=hidden_size,
            intermediate_size=config.size("intermediate_size"),
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            windows=_windows(config, family),
            eps=config.positive("rms_norm_eps", 1e-6),
            rope=Rope.parse(config, head_size),
            tied=config.get("tie_word_embeddings", bool, False),
            max_positions=config.size("max_position_embeddings", 2048),
        )


def refuse_quantized(config: Settings) -> None:
    if "quantization_config" in config:
        method = config.section("quantization_config").get("quant_method", str, "an unknown method")
        raise config.error(
            "quantization_config",
            f"says the weights are quantized with {method}, which Draftwire does not read; "
            "use the unquantized checkpoint, with --quantization if it is too large",
        )


def _windows(config: Settings, family: str) -> tuple[int, ...]:
    layers = config.size("num_hidden_layers")
    window = config.size("sliding_window") if config.get("sliding_window", int, 0) else 0
    if kinds := config.get("layer_types", list, []):
        if len(kinds) < layers or any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
            raise config.error("layer_types", f"must say full_attention or sliding_attention for {layers} layers")
        return tuple(window if kind == "sliding_attention" else 0 for kind in kinds[:layers])
    if family == "mistral":
        return (window,) * layers
    if family != "llama" and config.get("use_sliding_window", bool, False):
        first = config.get("max_window_layers", int, 28)
        return tuple(window if layer >= first else 0 for layer in range(layers))
    return (0,) * layers
