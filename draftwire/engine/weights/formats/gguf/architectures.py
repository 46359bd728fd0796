"""llama.cpp's architectures: the family of each, its own keys, and what its converters changed or left unsaid."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gguf import ExpertGatingFuncType

from draftwire.engine.weights.formats.gguf.keys import Keys
from draftwire.engine.weights.settings import Settings
from draftwire.errors import ConfigError

Fields = dict[str, Any]

# Fields for `tensors.py`: the names of tensors outside the layers, and the values of those that a file has as keys.
TENSOR_NAMES, INTEGER_TENSORS = "gguf_tensor_names", "gguf_integer_tensors"
# llama.cpp's defaults, where they are not those of a family.
_SILENT_EXPERTS = {
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
    "norm_topk_prob": False,
    "first_k_dense_replace": 0,
}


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
    uneven: tuple[str, ...] = ()  # the sizes that may differ between its layers
    is_head: bool = False  # it only drafts, for a model in another file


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


def _gemma4(own: Keys, config: Fields) -> Fields:
    """The keys that end in swa are for the layers with a window, and the usual ones for the others."""
    fields = _alternating_window(own, config) | own.renamed(_GEMMA4_KEYS)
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
        fields |= {"enable_moe_block": True, **_experts(own), **own.renamed(keys)}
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


def _qwen4(own: Keys, config: Fields) -> Fields:
    blocks = set(own.get("attention.compress_ratios", list)) - {0}
    if len(blocks) != 1:
        raise own.error("attention.compress_ratios", "must give the indexer's blocks one size, which is not 0")
    keys = {
        "hc_count": "hyper_connection.count",
        "hc_lowrank": "hyper_connection.low_rank",
        "indexer_n_heads": "attention.indexer.head_count",
        "indexer_head_dim": "attention.indexer.key_length",
        "indexer_budget": "attention.indexer.top_k",
    }
    # No converter writes the kind of linear attention's gate, and llama.cpp takes this one.
    fields = {"output_gate_type": "sigmoid", "indexer_compress_ratio": blocks.pop(), **own.renamed(keys)}
    fields |= _ngrams(own)
    mixer = {f"output_hc_{part}.weight": f"model.hyper_connection_mixer.{name}.weight" for part, name in _MIXER.items()}
    fields[TENSOR_NAMES] = fields.get(TENSOR_NAMES, {}) | mixer
    return _qwen35_moe(own, config) | fields


def _ngrams(own: Keys) -> Fields:
    """A file has them in one layer at most, and the constants of their hashes among its keys."""
    layers = own.get("ple.layers", list, [])
    if not layers:
        return {}
    if len(layers) > 1 or not isinstance(layers[0], int):
        raise own.error("ple.layers", "must be one layer")
    own.take("ple.image_token_id")
    name = f"model.layers.{layers[0]}.ple.ple_embedding"
    longest, hashes = own.size("ple.ngram_size"), own.size("ple.heads_per_ngram")
    return {
        "ple_layer_ids": [layers[0] + 1],
        "ngram_size": longest,
        "heads_per_ngram": hashes,
        "ple_embed_dim": (longest - 1) * hashes * own.size("embedding_length_per_layer_input"),
        "ple_conv_kernel_size": own.size("ple.conv_kernel"),
        "ple_eos_token_id": own.get("ple.eos_token_id", int),
        TENSOR_NAMES: {"per_layer_token_embd.weight": f"{name}.ngram_embedding.weight"},
        INTEGER_TENSORS: {
            f"{name}.layer_multipliers": own.get("ple.layer_multipliers", list),
            f"{name}.ngram_heads_offsets": own.get("ple.head_offsets", list),
            f"{name}.ngram_heads_vocab_sizes": own.get("ple.head_vocab_sizes", list),
        },
    }


def _grouped_experts(own: Keys) -> Fields:
    keys = {
        "moe_intermediate_size": "expert_feed_forward_length",
        "n_shared_experts": "expert_shared_count",
        "n_group": "expert_group_count",
        "topk_group": "expert_group_used_count",
        "routed_scaling_factor": "expert_weights_scale",
        "norm_topk_prob": "expert_weights_norm",
    }
    return _experts(own) | own.renamed(keys)


def _glm4_moe(own: Keys, config: Fields) -> Fields:
    return _grouped_experts(own) | own.renamed({"first_k_dense_replace": "leading_dense_block_count"})


def _latent(own: Keys, config: Fields) -> Fields:
    """Newer files give the latent's sizes as the heads', and the heads' under keys of their own."""
    rotated = own.size("rope.dimension_count")
    key_size = own.size("attention.key_length_mla", config["head_dim"])
    if config["head_dim"] not in (key_size, rotated + own.size("attention.kv_lora_rank")):
        raise own.error("attention.key_length", "is neither a head's size nor the latent's")
    if config["num_key_value_heads"] not in (1, config["num_attention_heads"]):
        raise own.error("attention.head_count_kv", "is neither 1 nor the number of heads")
    rope = config["rope_scaling"]
    if rope.get("mscale_all_dim"):  # the converter stores a tenth of it, and leaves out `mscale`, which equals it
        rope = rope | dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * rope["mscale_all_dim"], 6))
    return {
        "kv_lora_rank": own.size("attention.kv_lora_rank"),
        "q_lora_rank": own.optional("attention.q_lora_rank", int) or None,
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": key_size - rotated,
        "v_head_dim": own.size("attention.value_length_mla", own.size("attention.value_length")),
        "rope_scaling": rope or {"rope_type": "default"},
        **_SILENT_EXPERTS,
        **_glm4_moe(own, config),
    }


def _deepseek2(own: Keys, config: Fields) -> Fields:
    if own.values.get("expert_gating_func") != ExpertGatingFuncType.SIGMOID:
        raise own.error("expert_gating_func", "is not a sigmoid, as in DeepSeek V2, which runs only from safetensors")
    return _latent(own, config)


def _mistral4(own: Keys, config: Fields) -> Fields:
    """The converter leaves out how fast the queries grow, so a file that is silent has the published model's."""
    fields = _latent(own, config)
    fields["rope_scaling"] |= {"llama_4_scaling_beta": own.get("attention.temperature_scale", float, 0.1)}
    return fields


def _nemotron_h(own: Keys, config: Fields, mlp: str = "-") -> Fields:
    """A layer that has neither attention's heads nor an MLP's width is Mamba's."""
    attends, feeds = own.by_layer("attention.head_count_kv"), own.by_layer("feed_forward_length")
    kinds = {(False, False): "M", (False, True): mlp}
    letters = [kinds.get((bool(heads), bool(width)), "*") for heads, width in zip(attends, feeds, strict=False)]
    heads = own.size("ssm.time_step_rank")
    keys = {"n_groups": "ssm.group_count", "ssm_state_size": "ssm.state_size", "conv_kernel": "ssm.conv_kernel"}
    return {
        "hybrid_override_pattern": "".join(letters[: config["num_hidden_layers"]]),
        "layer_norm_epsilon": config.get("rms_norm_eps"),
        "mamba_num_heads": heads,
        "mamba_head_dim": own.size("ssm.inner_size") // heads,
        "partial_rotary_factor": 1.0,  # it has no RoPE, whatever the file says
        **own.renamed(keys),
    }


def _nemotron_h_moe(own: Keys, config: Fields) -> Fields:
    keys = {
        "moe_shared_expert_intermediate_size": "expert_shared_feed_forward_length",
        "moe_latent_size": "moe_latent_size",
    }
    return _nemotron_h(own, config, mlp="E") | _grouped_experts(own) | own.renamed(keys)


def _gpt_oss(own: Keys, config: Fields) -> Fields:
    rope = {"truncate": False, **config["rope_scaling"]}
    return {"rope_scaling": rope, **_experts(own), **_alternating_window(own, config)}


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
_GEMMA4 = Architecture(
    "gemma4_text",
    _gemma4,
    _GEMMA4_MODULES,
    overflows_float16=True,
    rope_base=1e6,
    uneven=("feed_forward_length", "attention.head_count_kv"),
)
_ROUTER = {"ffn_gate_inp": "mlp.router"}
_PHI = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
_GLM = {f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down")}
_LATENT = {
    **_GLM,
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q_a", "q_b", "k_b", "v_b", "kv_b")},
    **{f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in ("q_a", "kv_a")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
}
_NEMOTRON = {
    **_GLM,
    **{f"ssm_{part}": f"mixer.{part}_proj" for part in ("in", "out")},
    **{f"ssm_{part}": f"mixer.{part}" for part in ("conv1d", "norm")},
    "ssm_a": "mixer.A_log",
    "ssm_d": "mixer.D",
    "ssm_dt.bias": "mixer.dt_bias",
    "ffn_latent_down": "mlp.fc1_latent_proj",
    "ffn_latent_up": "mlp.fc2_latent_proj",
}
_MIXER = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
_CONNECTION = {**_MIXER, "inject": "block_inject_weight"}
_QWEN4 = {
    **{f"hc_attn_{part}": f"attn_hyper_connection.{name}" for part, name in _CONNECTION.items()},
    **{f"hc_ffn_{part}": f"mlp_hyper_connection.{name}" for part, name in _CONNECTION.items()},
    **{f"indexer.{part}_proj": f"self_attn.indexer.index_{part}_proj" for part in "qk"},
    **{f"indexer.{part}_norm": f"self_attn.indexer.{part}_layernorm" for part in "qk"},
    **{f"ple_{part}": f"ple.{part}_proj" for part in ("key", "value")},
    **{f"ple_{part}": f"ple.{part}" for part in ("norm_key", "norm_query", "norm_conv", "conv1d")},
}

ARCHITECTURES = {
    "deepseek2": Architecture(
        "deepseek_v3", _deepseek2, _LATENT, overflows_float16=True, gating=ExpertGatingFuncType.SIGMOID
    ),
    "gemma2": Architecture("gemma2", _gemma2, _GEMMA, norms_plus_one=True, overflows_float16=True),
    "gemma3": Architecture("gemma3_text", _gemma3, _GEMMA, norms_plus_one=True, overflows_float16=True, rope_base=1e6),
    "gemma4": _GEMMA4,
    "gemma4-assistant": replace(_GEMMA4, model_type="gemma4_assistant", settings=_gemma4_assistant, is_head=True),
    "glm4moe": Architecture("glm4_moe", _glm4_moe, _GLM, gating=ExpertGatingFuncType.SIGMOID),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss, _ROUTER, overflows_float16=True),
    "granite": Architecture("granite", _granite, paired_rope=True),
    "granitemoe": Architecture("granitemoe", _granite_moe, _ROUTER, paired_rope=True),
    "llama": Architecture("llama", _llama, paired_rope=True),  # also Mistral's and Mixtral's
    "mistral3": Architecture("mistral", _mistral3, paired_rope=True),
    "mistral4": Architecture("mistral4", _mistral4, _LATENT),
    "nemotron_h": Architecture("nemotron_h", _nemotron_h, _NEMOTRON),
    "nemotron_h_moe": Architecture("nemotron_h", _nemotron_h_moe, _NEMOTRON, gating=ExpertGatingFuncType.SIGMOID),
    "olmo2": Architecture("olmo2", _olmo2),
    "phi3": Architecture("phi3", _phi3, _PHI),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen35": Architecture("qwen3_5_text", _qwen35, norms_plus_one=True),
    "qwen35moe": Architecture("qwen3_5_moe_text", _qwen35_moe, norms_plus_one=True),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe),
    "qwen4exp": Architecture("qwen4_moe_text", _qwen4, _QWEN4, norms_plus_one=True),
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
