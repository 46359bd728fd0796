"""DeepSeek V3, and the others that have its experts: GLM-4.5, Mistral Small 4 and Nemotron."""

from gguf import ExpertGatingFuncType

from draftwire.engine.weights.formats.gguf.architectures.architecture import Architecture, Fields, read_experts
from draftwire.engine.weights.formats.gguf.keys import Keys

# llama.cpp's defaults, where they are not those of a family.
_SILENT_EXPERTS = {
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
    "norm_topk_prob": False,
    "first_k_dense_replace": 0,
}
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


def _grouped_experts(own: Keys) -> Fields:
    keys = {
        "moe_intermediate_size": "expert_feed_forward_length",
        "n_shared_experts": "expert_shared_count",
        "n_group": "expert_group_count",
        "topk_group": "expert_group_used_count",
        "routed_scaling_factor": "expert_weights_scale",
        "norm_topk_prob": "expert_weights_norm",
    }
    return read_experts(own) | own.renamed(keys)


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


ARCHITECTURES = {
    "deepseek2": Architecture(
        "deepseek_v3", _deepseek2, _LATENT, overflows_float16=True, gating=ExpertGatingFuncType.SIGMOID
    ),
    "glm4moe": Architecture("glm4_moe", _glm4_moe, _GLM, gating=ExpertGatingFuncType.SIGMOID),
    "mistral4": Architecture("mistral4", _mistral4, _LATENT),
    "nemotron_h": Architecture("nemotron_h", _nemotron_h, _NEMOTRON),
    "nemotron_h_moe": Architecture("nemotron_h", _nemotron_h_moe, _NEMOTRON, gating=ExpertGatingFuncType.SIGMOID),
}
