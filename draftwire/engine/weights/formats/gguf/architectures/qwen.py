"""Qwen2 to Qwen4."""

from draftwire.engine.weights.formats.gguf.architectures.architecture import (
    INTEGER_TENSORS,
    TENSOR_NAMES,
    Architecture,
    Fields,
    read_experts,
)
from draftwire.engine.weights.formats.gguf.keys import Keys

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


def _qwen3_moe(own: Keys, config: Fields) -> Fields:
    keys = {"moe_intermediate_size": "expert_feed_forward_length", "norm_topk_prob": "expert_weights_norm"}
    return {"norm_topk_prob": True, **read_experts(own), **own.renamed(keys)}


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
    return _qwen35(own, config) | read_experts(own) | own.renamed(keys)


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


ARCHITECTURES = {
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen35": Architecture("qwen3_5_text", _qwen35, norms_plus_one=True),
    "qwen35moe": Architecture("qwen3_5_moe_text", _qwen35_moe, norms_plus_one=True),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe),
    "qwen4exp": Architecture("qwen4_moe_text", _qwen4, _QWEN4, norms_plus_one=True),
}
