"""Drafters with random weights: they cost what real ones do, and are never right."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from draftwire.process.options import DEFAULT_DRAFT, DEFAULT_TARGET

_DRAFT_VOCABULARY = 8192


def random_model(folder: Path) -> str:
    """In the shape of the default drafter."""
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(DEFAULT_DRAFT, tie_word_embeddings=False)  # a tied one would repeat its input
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(DEFAULT_DRAFT).save_pretrained(folder)
    return str(folder)


def random_head(folder: Path) -> str:
    """EAGLE-3, for the default target."""
    config = AutoConfig.from_pretrained(DEFAULT_TARGET, num_hidden_layers=1, tie_word_embeddings=False)
    width, inner, keys = config.hidden_size, config.intermediate_size, config.num_key_value_heads * config.head_dim
    shapes = {
        "fc": (width, 3 * width),
        "norm": (width,),
        "lm_head": (_DRAFT_VOCABULARY, width),
        **{f"midlayer.{name}": (width,) for name in ("hidden_norm", "input_layernorm", "post_attention_layernorm")},
        "midlayer.self_attn.q_proj": (width, 2 * width),
        **{f"midlayer.self_attn.{name}_proj": (keys, 2 * width) for name in "kv"},
        "midlayer.self_attn.o_proj": (width, width),
        **{f"midlayer.mlp.{name}_proj": (inner, width) for name in ("gate", "up")},
        "midlayer.mlp.down_proj": (width, inner),
    }
    torch.manual_seed(0)
    tensors = {f"{name}.weight": 0.02 * torch.randn(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    tensors["d2t"] = torch.zeros(_DRAFT_VOCABULARY, dtype=torch.long)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({**config.to_dict(), "draft_vocab_size": _DRAFT_VOCABULARY}))
    return str(folder)
