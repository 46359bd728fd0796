"""Medusa heads: FasterDecoding's files, whole models with the heads inside, and vLLM's form."""

import re
from collections.abc import Collection
from typing import Any

from draft_service.checkpoints.spec import HeadSpec
from draftwire.engine.weights.settings import Settings

_TO_VLLM_NAMES = {
    r"^medusa_heads?\.": "",
    r"^(\d+)\.(\d+)\.linear\.": r"blocks.\1.layers.\2.",
    r"^(\d+)\.\d+\.weight$": r"lm_heads.\1.weight",
}


def read(config: Settings, tensors: Collection[str] | None, name: str) -> HeadSpec | None:
    is_vllm = config.get("model_type", str, "") == "medusa"
    by_tensors = any(re.match(r"medusa_heads?\.|0\.0\.linear\.", tensor) for tensor in tensors or ())
    if not (is_vllm or by_tensors or "medusa_num_heads" in config):
        return None
    is_whole = "model.embed_tokens.weight" in (tensors or ())
    spec = HeadSpec("medusa", "vLLM" if is_vllm else "whole model" if is_whole else "FasterDecoding", config)
    spec.renames = dict(_TO_VLLM_NAMES)
    spec.heads = config.size("medusa_num_heads", config.size("num_heads", 5))
    spec.layers = config.size("medusa_num_layers", config.size("num_hidden_layers", 1) if is_vllm else 1)
    spec.width, spec.vocab_size = config.get("hidden_size", int, 0), config.get("vocab_size", int, 0)
    spec.draft_vocab_size = config.get("truncated_vocab_size", int, spec.vocab_size)
    spec.logit_scale = config.positive("logit_scale", 1.0)
    spec.trained_for = name if is_whole else config.get("base_model_name_or_path", str, "")
    if tensors is None:
        spec.notes.append("the weights may hold more heads than the config says")
    return spec


def vllm_config(spec: HeadSpec) -> dict[str, Any]:
    """The config.json for heads that have biases and share one output matrix."""
    return {
        "architectures": ["MedusaModel"],
        "model_type": "medusa",
        "base_model_name_or_path": spec.trained_for,
        "hidden_size": spec.width,
        "vocab_size": spec.vocab_size,
        "truncated_vocab_size": spec.draft_vocab_size,
        "num_heads": spec.heads,
        "num_hidden_layers": spec.layers,
        "medusa_fc_bias": True,
        "original_lm_head": True,
    }
