"""Tiny GGUF files, made from transformers' checkpoints the way that llama.cpp's converter makes them."""

import copy
import json
import re
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from draftwire.engine.models.layers.rope import Rope
from draftwire.engine.weights.settings import Settings
from tests.support.families import (
    DEEPSEEK,
    GEMMA4_EXPERTS,
    GEMMA4_KEYS_AS_VALUES,
    GEMMA4_SHARED,
    LINEAR,
    LLAMA3,
    LONGROPE,
    MAMBA,
    MAMBA_EXPERTS,
    MISTRAL4,
    MODELS,
    NGRAMS,
    TRAINED,
    YARN,
)
from tests.support.gguf_hybrids import HYBRIDS
from tests.support.models import VOCAB, make_model

Type = gguf.GGMLQuantizationType

# Widths that blocks of 32 fill, and only the options for which a GGUF has a field.
SIZES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
_EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
_GEMMA = {"query_pre_attn_scalar": 16, "attention_bias": False}
_GEMMA4_SIZES = {"intermediate_size": 32, "moe_intermediate_size": 32, "global_head_dim": 24}
_LAYER_EMBEDDINGS = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCAB}
_LINEAR = {
    **LINEAR,
    "attention_bias": False,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_value_heads": 6,
}
_FACTORS = {"type": "longrope", "short_factor": [1.0, 1.1, 1.3, 1.4], "long_factor": [1.5, 2.5, 4.0, 5.0]}
_LATENT = {
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_nope_head_dim"), 32),
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
}
_NEMOTRON = {"mamba_head_dim": 16, "moe_latent_size": 32, "moe_shared_expert_intermediate_size": 32}
_QWEN4 = {
    "family": "qwen4_exp_text",
    "shared_expert_intermediate_size": 32,
    "hc_lowrank": 32,
    "ple_layer_ids": [3],
    "ple_embed_dim": 128,
    "eos_token_id": 257,
}
_MINISTRAL = {**YARN, "rope_theta": 1e4, "llama_4_scaling_beta": 0.5, "mscale": 1.0, "mscale_all_dim": 1.0}

# llama.cpp's architecture, and the model's settings.
GGUF_MODELS = {
    "llama": ("llama", {"family": "llama", "tie_word_embeddings": True}),
    "llama3": ("llama", {"family": "llama", "rope_scaling": LLAMA3, "attention_bias": True, "mlp_bias": True}),
    "mixtral": ("llama", {"family": "mixtral", "num_local_experts": 3}),
    "ministral3": ("mistral3", {"family": "ministral3", "rope_parameters": _MINISTRAL}),
    "qwen2": ("qwen2", {"family": "qwen2"}),
    "qwen3": ("qwen3", {"family": "qwen3", "head_dim": 24, "rope_scaling": YARN}),
    "gemma2": ("gemma2", MODELS["gemma2"] | _GEMMA),
    "gemma3": (
        "gemma3",
        {
            "family": "gemma3_text",
            **_GEMMA,
            "num_hidden_layers": 6,
            "sliding_window": 7,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "gemma4": ("gemma4", {"family": "gemma4_text", **GEMMA4_SHARED, **_LAYER_EMBEDDINGS, **_GEMMA4_SIZES}),
    "gemma4-experts": (
        "gemma4",
        {
            "family": "gemma4_text",
            **GEMMA4_KEYS_AS_VALUES,
            **GEMMA4_EXPERTS,
            **_GEMMA4_SIZES,
            "hidden_size_per_layer_input": 0,
        },
    ),
    "phi3": ("phi3", {"family": "phi3", **LONGROPE, **TRAINED, "rope_scaling": _FACTORS, "sliding_window": 9}),
    "granite": ("granite", MODELS["granite"]),
    "granitemoe": ("granitemoe", MODELS["granitemoe"]),
    "smollm3": ("smollm3", {"family": "smollm3", "num_hidden_layers": 4, "pad_token_id": None}),
    "deepseek_v3": ("deepseek2", DEEPSEEK | _EXPERTS | _LATENT),
    "mistral4": ("mistral4", MISTRAL4 | _EXPERTS | _LATENT | {"head_dim": 48, "q_lora_rank": None}),
    "nemotron_h": ("nemotron_h", {**MAMBA, "mamba_head_dim": 16, "hybrid_override_pattern": "M-*"}),
    "nemotron_h_moe": ("nemotron_h_moe", MAMBA_EXPERTS | _EXPERTS | _NEMOTRON),
    "qwen4": ("qwen4exp", NGRAMS | _LINEAR | _EXPERTS | _QWEN4),
    "olmo2": ("olmo2", {"family": "olmo2"}),
    "qwen3_moe": ("qwen3moe", MODELS["qwen3_moe-normalized"] | _EXPERTS),
    "glm4_moe": ("glm4moe", MODELS["glm4_moe"] | _EXPERTS),
    "gpt_oss": ("gpt-oss", MODELS["gpt_oss"] | {"swiglu_limit": 7.0}),
    "qwen3_5": ("qwen35", {"family": "qwen3_5_text", **_LINEAR}),
    "qwen3_5_moe": (
        "qwen35moe",
        MODELS["qwen3_5_moe_text"] | _LINEAR | _EXPERTS | {"shared_expert_intermediate_size": 32},
    ),
}

_FIELDS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "head_count",
    "num_key_value_heads": "head_count_kv",
    "head_dim": "key_length",
    "rms_norm_eps": "layer_norm_rms_eps",
    "sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
    "first_k_dense_replace": "leading_dense_block_count",
    "linear_conv_kernel_dim": "ssm_conv_kernel",
    "linear_key_head_dim": "ssm_state_size",
    "linear_num_key_heads": "ssm_group_count",
    "linear_num_value_heads": "ssm_time_step_rank",
    "rope_theta": "rope_freq_base",
    "original_max_position_embeddings": "rope_scaling_orig_ctx_len",
    "llama_4_scaling_beta": "attn_temperature_scale",
    "mscale_all_dim": "rope_scaling_yarn_log_mul",
}


def make_original(name, folder):
    """The checkpoint of one of GGUF_MODELS, and its architecture."""
    architecture, settings = GGUF_MODELS[name]
    if settings["family"] not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} lacks {settings['family']}")
    return make_model(folder, **copy.deepcopy(SIZES | settings)), architecture


def write_gguf(folder, path, architecture="llama", kind=Type.F32, edit=lambda writer, tensors: None, **options):
    """`edit` may change the fields and the tensors. `options` are GGUFWriter's."""
    config = json.loads(Path(folder, "config.json").read_text())
    config |= config.get("text_config", {})
    config.setdefault("num_hidden_layers", len(config.get("layers_block_type", ())))
    writer = gguf.GGUFWriter(path, architecture, **options)
    tensors = _add_settings(writer, config)
    stored = _with_mtp_as_a_layer(load_file(Path(folder, "model.safetensors")), writer, config)
    if architecture in HYBRIDS:
        convert, architecture = HYBRIDS[architecture]
        tensors |= convert(writer, config, stored)
    tensors |= _converted(stored, config, architecture)
    add_byte_level(writer, json.loads(Path(folder, "tokenizer.json").read_text()), config["vocab_size"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(Path(folder, "chat_template.jinja").read_text())
    edit(writer, tensors)
    for name, tensor in tensors.items():
        own = (
            kind
            if tensor.dim() > 1 and name.endswith("weight") and not re.search("conv1d|gate_inp|norm", name)
            else Type.F32
        )
        writer.add_tensor(name, gguf.quantize(tensor.float().contiguous().numpy(), own), raw_dtype=own)
    finish(writer)
    return str(path)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_byte_level(writer, tokenizer, size, pre="gpt-2"):
    """From the contents of a tokenizer.json."""
    entries = {index: (text, gguf.TokenType.NORMAL) for text, index in tokenizer["model"]["vocab"].items()}
    for token in tokenizer["added_tokens"]:
        entries[token["id"]] = token["content"], gguf.TokenType["CONTROL" if token["special"] else "USER_DEFINED"]
    tokens, types = zip(
        *(entries.get(index, (f"[PAD{index}]", gguf.TokenType.UNUSED)) for index in range(size)), strict=True
    )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])


def random_blocks(kind, rows, inputs, seed=0):
    """Every bit is random, but for one in each pair of bytes that keeps a float16 among them finite."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(seed).integers(0, 256, (rows * inputs // weights, size), np.uint8)
    with np.errstate(all="ignore"):
        broken = ~np.isfinite(gguf.dequantize(blocks, kind)).all(axis=1)
    blocks[broken] &= 0b10111111
    return blocks.reshape(rows, -1)


def _add_settings(writer, config):
    """Returns the tensors that hold settings."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope = rope.get("full_attention", rope)
    counts = (config.get(key) for key in ("n_routed_experts", "num_local_experts", "num_experts"))
    fields = {**config, **rope, "experts": next(filter(None, counts), None)}
    for key, field in _FIELDS.items():
        if fields.get(key) is not None:
            getattr(writer, f"add_{field}")(fields[key])
    writer.add_rope_dimension_count(int(config["head_dim"] * fields.get("partial_rotary_factor", 1)))
    if "linear_value_head_dim" in config:
        writer.add_ssm_inner_size(config["linear_value_head_dim"] * config["linear_num_value_heads"])
        writer.add_full_attention_interval(
            [kind == "linear_attention" for kind in config["layer_types"]].index(False) + 1
        )
    kind = rope.get("rope_type", rope.get("type"))
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
    if kind == "llama3":
        plain, scaled = (
            Rope.parse(Settings(each, ""), config["head_dim"])
            for each in ({"rope_theta": fields["rope_theta"]}, config)
        )
        return {"rope_freqs.weight": torch.tensor(plain.frequencies) / torch.tensor(scaled.frequencies)}
    if kind == "proportional":
        return _add_gemma4_settings(writer, config)
    if kind == "longrope":
        writer.add_rope_scaling_attn_factors(2**0.5)  # for 256 positions from 16
        return {f"rope_factors_{which}.weight": torch.tensor(rope[f"{which}_factor"]) for which in ("short", "long")}
    return {}


def _add_gemma4_settings(writer, config):
    """The usual keys are for the layers with full attention."""
    sections = {int(layer): own for layer, own in config["per_layer_config"].items()}
    layers = [config | sections.get(layer, {}) for layer in range(config["num_hidden_layers"])]
    size, shared, inner = layers[-1]["head_dim"], config["num_kv_shared_layers"], config["intermediate_size"]
    keys = {
        **dict.fromkeys((".attention.key_length", ".rope.dimension_count"), size),
        **dict.fromkeys((".attention.key_length_swa", ".rope.dimension_count_swa"), config["head_dim"]),
        ".attention.head_count_kv": [layer["num_key_value_heads"] for layer in layers],
        ".attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config["layer_types"]],
        ".attention.shared_kv_layers": shared,
        ".embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
        ".expert_used_count": config["top_k_experts"],
        ".embedding_length_out": config.get("backbone_hidden_size"),
        ".rope.freq_base_swa": config["rope_parameters"]["sliding_attention"]["rope_theta"],
    }
    if config["use_double_wide_mlp"]:
        keys[".feed_forward_length"] = [inner] * (len(layers) - shared) + [2 * inner] * shared
    with_keys(keys)(writer, {})
    return {"rope_freqs.weight": torch.tensor([1.0 if pair < size // 8 else 1e30 for pair in range(size // 2)])}


def _with_mtp_as_a_layer(tensors, writer, config):
    layers = config["num_hidden_layers"]
    names = {
        "mtp.layers.0.": "",
        "mtp.fc.": "eh_proj.",
        "mtp.pre_fc_norm_embedding.": "enorm.",
        "mtp.pre_fc_norm_hidden.": "hnorm.",
        "mtp.norm.": "shared_head.norm.",
    }
    for old, new in names.items():
        tensors = {name.replace(old, f"model.layers.{layers}.{new}"): tensor for name, tensor in tensors.items()}
    if f"model.layers.{layers}.eh_proj.weight" in tensors:
        writer.add_block_count(layers + 1)
        writer.add_nextn_predict_layers(1)
    return tensors


def with_keys(keys):
    """An `edit` that sets keys, and removes those that are None. A name with a leading dot is the architecture's."""

    def edit(writer, tensors):
        for key, value in keys.items():
            key = writer.arch + key if key.startswith(".") else key
            writer.kv_data[0].pop(key, None)
            if type(value) is int and value >= 0:
                writer.add_uint32(key, value)
            elif value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    return edit


def _converted(tensors, config, architecture):
    architecture = architecture.removesuffix("-assistant")  # which the gguf package does not know yet
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, converted = gguf.get_tensor_name_map(number, config["num_hidden_layers"] + 1), {}
    for name, tensor in _with_stacked_experts(tensors).items():
        if architecture in ("llama", "mistral3", "granite", "granitemoe", "smollm3") and re.search(
            r"\.[qk]_proj", name
        ):
            tensor = tensor.unflatten(0, (-1, 2, config["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)
        if re.match("gemma[23]|qwen35", architecture) and re.search(r"(?<!linear_attn\.)norm\.weight", name):
            tensor = tensor + 1
        if "linear_attn" in name and "norm" not in name:
            tensor = _with_tiled_values(name, tensor, config)
        for old, new in (
            (".dt_bias", ".dt_proj.bias"),
            (".sinks", ".sinks.weight"),
            ("correction_bias", "correction.bias"),
            (".layer_scalar", ".layer_scalar.weight"),
            (".router.scale", ".router.proj.scale"),
            (".router.per_expert_scale", ".experts.down_proj.scale"),
        ):
            name = name.replace(old, new)
        if found := re.fullmatch(
            r"model\.layers\.(\d+)\.(eh_proj|[eh]norm|embed_tokens|shared_head\.\w+)\.weight", name
        ):
            converted[f"blk.{found[1]}.nextn.{found[2].replace('.', '_')}.weight"] = tensor
        elif name in ("pre_projection.weight", "post_projection.weight"):
            converted[f"nextn.{name}"] = tensor
        else:
            converted[names.get_name(name, (".weight", ".bias", ".scale"))] = torch.atleast_1d(tensor.squeeze())
    return converted


def _with_stacked_experts(tensors):
    result, stacks = {}, {}
    for name, tensor in tensors.items():
        if found := re.fullmatch(r"(model\.layers\.\d+)\.\w+\.experts\.(\d+)\.(\w+)\.weight", name):
            part = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}.get(found[3], found[3])
            stacks.setdefault(f"{found[1]}.mlp.experts.{part}.weight", {})[int(found[2])] = tensor
        elif re.fullmatch(r"model\.layers\.\d+\.experts\.\w+", name):  # Gemma 4's
            result[f"{name}.weight"] = tensor
        elif found := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj(_bias)?", name):  # gpt-oss's
            tensor, parts = tensor if found[3] else tensor.mT, found[2].split("_")
            for index, part in enumerate(parts):
                result[f"{found[1]}.{part}_proj.{'bias' if found[3] else 'weight'}"] = tensor[:, index :: len(parts)]
        elif found := re.fullmatch(r"(.*)\.block_sparse_moe\.input_linear\.weight", name):  # Granite's
            for part, half in zip(("gate", "up"), tensor.chunk(2, dim=1), strict=True):
                result[f"{found[1]}.mlp.experts.{part}_proj.weight"] = half
        else:
            result[name] = tensor
    return result | {name: torch.stack([stack[index] for index in sorted(stack)]) for name, stack in stacks.items()}


def _with_tiled_values(name, tensor, config):
    heads = config["linear_num_value_heads"]
    width = config["linear_value_head_dim"] if re.search("qkv|_z|conv1d|out_proj", name) else 1
    rows = tensor.T if "out_proj" in name else tensor
    keys, values = rows.split([len(rows) - heads * width, heads * width])
    tiled = values.unflatten(0, (config["linear_num_key_heads"], -1, width)).transpose(0, 1).flatten(0, 2)
    rows = torch.cat([keys, tiled])
    return rows.T if "out_proj" in name else -rows.exp() if "A_log" in name else rows
