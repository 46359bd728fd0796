"""What llama.cpp's converter does for latent attention, Nemotron and Qwen4, beyond what it does for the others."""

import re

import gguf
import torch

_MIXER = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
_QWEN4_KEYS = {
    "hc_count": "hyper_connection.count",
    "hc_lowrank": "hyper_connection.low_rank",
    "indexer_n_heads": "attention.indexer.head_count",
    "indexer_head_dim": "attention.indexer.key_length",
    "indexer_budget": "attention.indexer.top_k",
    "ngram_size": "ple.ngram_size",
    "heads_per_ngram": "ple.heads_per_ngram",
    "ple_conv_kernel_size": "ple.conv_kernel",
    "eos_token_id": "ple.eos_token_id",
}
_CONSTANTS = {
    "layer_multipliers": "layer_multipliers",
    "ngram_heads_offsets": "head_offsets",
    "ngram_heads_vocab_sizes": "head_vocab_sizes",
}


def _add_list(writer, key, values):
    writer.add_key_value(f"{writer.arch}.{key}", values, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.INT64)


def convert_latent(writer, config, stored):
    rotated, unrotated, rank = config["qk_rope_head_dim"], config["qk_nope_head_dim"], config["kv_lora_rank"]
    writer.add_head_count_kv(1)
    writer.add_kv_lora_rank(rank)
    writer.add_q_lora_rank(config["q_lora_rank"] or 0)
    writer.add_key_length(rotated + rank)
    writer.add_value_length(rank)
    writer.add_key_length_mla(rotated + unrotated)
    writer.add_value_length_mla(config["v_head_dim"])
    writer.add_rope_dimension_count(rotated)
    writer.add_rope_scaling_yarn_log_mul(0.1 * config["rope_parameters"]["mscale_all_dim"])
    if writer.arch == "deepseek2":
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    own = {}
    for name in [name for name in stored if "kv_b_proj" in name]:
        layer, heads = f"blk.{name.split('.')[2]}", stored.pop(name).view(config["num_attention_heads"], -1, rank)
        own |= {f"{layer}.attn_k_b.weight": heads[:, :unrotated].mT, f"{layer}.attn_v_b.weight": heads[:, unrotated:]}
    for name in [name for name in stored if name.endswith((".experts.gate_up_proj", ".experts.down_proj"))]:
        part = name.split(".")[-1].removesuffix("_proj")
        own[f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight"] = stored.pop(name)
    return own


def convert_nemotron(writer, config, stored):
    """Changes `stored` in place."""
    kinds, has_experts = config["layers_block_type"], writer.arch.endswith("moe")
    writer.add_block_count(len(kinds))
    width = config["moe_intermediate_size" if has_experts else "intermediate_size"]
    writer.add_feed_forward_length([width * (kind in ("moe", "mlp")) for kind in kinds])
    writer.add_head_count_kv(
        [config["num_key_value_heads"] * (kind in ("attention", "full_attention")) for kind in kinds]
    )
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    writer.add_ssm_conv_kernel(config["conv_kernel"])
    writer.add_ssm_state_size(config["ssm_state_size"])
    writer.add_ssm_group_count(config["n_groups"])
    writer.add_ssm_time_step_rank(config["mamba_num_heads"])
    writer.add_ssm_inner_size(config["mamba_num_heads"] * config["mamba_head_dim"])
    if has_experts:
        writer.add_expert_shared_feed_forward_length(config["moe_shared_expert_intermediate_size"])
        writer.add_uint32(f"{writer.arch}.moe_latent_size", config["moe_latent_size"])
    else:
        for key in [key for key in writer.kv_data[0] if ".expert_" in key]:
            del writer.kv_data[0][key]
    own = {}
    for name in list(stored):
        tensor = stored.pop(name)
        if found := re.search(r"\.(\d+)\.mixer\.(A_log|D|norm\.weight)$", name):
            part, shaped = {
                "A_log": ("ssm_a", -tensor.exp()[:, None]),
                "D": ("ssm_d", tensor[:, None]),
                "norm.weight": ("ssm_norm.weight", tensor.view(config["n_groups"], -1)),
            }[found[2]]
            own[f"blk.{found[1]}.{part}"] = shaped
        elif ".experts." in name:
            stored[name.replace("backbone.", "model.")] = tensor
        else:
            stored[name.replace("dt_bias", "dt.bias")] = tensor
    return own


def convert_qwen4(writer, config, stored):
    """Takes its own tensors out of `stored`, which leaves Qwen3.5's."""
    for field, key in _QWEN4_KEYS.items():
        writer.add_uint32(f"{writer.arch}.{key}", config[field])
    ratios = [config["indexer_compress_ratio"] * (kind != "linear_attention") for kind in config["layer_types"]]
    _add_list(writer, "attention.compress_ratios", ratios)
    _add_list(writer, "ple.layers", [number - 1 for number in config["ple_layer_ids"]])
    shards = [stored.pop(name) for name in sorted(stored) if ".ngram_embedding." in name]
    own = {"per_layer_token_embd.weight": torch.cat(shards)}
    writer.add_embedding_length_per_layer_input(shards[0].shape[1])

    for name in [name for name in stored if re.search(r"hyper_connection|\.ple\.|\.indexer\.", name)]:
        tensor, (parent, module) = stored.pop(name), name.removesuffix(".weight").split(".")[-2:]
        layer = f"blk.{name.split('.')[2]}"
        if "norm" in module:
            tensor = tensor + 1
        if module in _CONSTANTS:
            _add_list(writer, f"ple.{_CONSTANTS[module]}", tensor.tolist())
        elif parent == "hyper_connection_mixer":
            own[f"output_hc_{_MIXER[module]}.weight"] = tensor
        elif parent.endswith("hyper_connection"):
            block = "attn" if parent.startswith("attn") else "ffn"
            own[f"{layer}.hc_{block}_{_MIXER.get(module, 'inject')}.weight"] = tensor
        elif module == "index_qk_proj":
            queries, keys = tensor.tensor_split([-config["indexer_head_dim"]])
            own |= {f"{layer}.indexer.q_proj.weight": queries, f"{layer}.indexer.k_proj.weight": keys}
        elif parent == "indexer":
            own[f"{layer}.indexer.{module[0]}_norm.weight"] = tensor
        else:
            own[f"{layer}.ple_{module.removesuffix('_proj')}.weight"] = tensor.squeeze()
    for name in [name for name in own if name.endswith("_inject.weight")]:
        both = own.pop(name.replace("_inject", "_down")), own.pop(name)
        own[name.replace("_inject", "_down_inject")] = torch.cat(both)
    return own


# By architecture: what makes its own keys and tensors, and the one whose names the other tensors have.
HYBRIDS = {
    "deepseek2": (convert_latent, "deepseek2"),
    "mistral4": (convert_latent, "deepseek2"),
    "nemotron_h": (convert_nemotron, "nemotron_h"),
    "nemotron_h_moe": (convert_nemotron, "nemotron_h_moe"),
    "qwen4exp": (convert_qwen4, "qwen35moe"),
}
