"""llama.cpp's GGUFs of EAGLE-3, DFlash, DFlash 2 and DSpark heads, as the flat checkpoints that they were made from.

Their layers are stored as an ordinary model's, so they are read as one, and only the rest is done here.
"""

import re
from dataclasses import replace

import torch

from draftwire.engine.weights.formats.gguf.decoding import stored
from draftwire.engine.weights.formats.gguf.gguf_config import read_config
from draftwire.engine.weights.formats.gguf.header import Header
from draftwire.engine.weights.formats.gguf.tensors import gguf_tensors
from draftwire.engine.weights.settings import Settings
from draftwire.engine.weights.stored import Tensors
from draftwire.errors import ConfigError

_DECODERS = {"eagle3": "llama", "dflash": "qwen3"}  # a head's architecture, and that of its layers

# A head's own keys, and the field of each in a flat config.
_FIELDS = {
    "attention.causal": "is_causal",
    "attention.sliding_window": "sliding_window",
    "embedding_scale": "input_embedding_scale",
    "logit_scale": "output_multiplier",
    **{key: key for key in ("block_size", "conv_group_size", "conv_kernel_size", "final_logit_softcapping")},
    **{key: key for key in ("has_confidence_head", "norm_before_fc", "norm_before_residual", "sample_from_anchor")},
    **{key: key for key in ("selector_rank", "selector_top_k", "target_hidden_size")},
}
_LAYER_KEYS = ("target_layers", "attention.sliding_window_pattern")

# Patterns for its own tensors, and their names in a flat checkpoint.
_TENSORS = {
    r"^blk\.(\d+)\.attn_norm_2\.": r"layers.\1.hidden_norm.",
    r"^blk\.(\d+)\.attn_conv_base.*": r"layers.\1.attention_conv.base_kernel",
    r"^blk\.(\d+)\.attn_conv_proj\.": r"layers.\1.attention_conv.kernel_projection.",
    r"^blk\.(\d+)\.ffn_conv_base.*": r"layers.\1.mlp_conv.base_kernel",
    r"^blk\.(\d+)\.ffn_conv_proj\.": r"layers.\1.mlp_conv.kernel_projection.",
    r"^(markov_w[12])\.": r"markov_head.\1.",
    r"^conf_proj\.": "confidence_head.proj.",
    r"^selector_(predecessor|successor)\.weight": r"candidate_selector.\1_codebook",
    r"^selector_hidden\.": "candidate_selector.hidden_projection.",
}
_NORM_OF_STATES = {"eagle3": "input_norm.", "dflash": "hidden_norm."}  # which a file calls enc.output_norm


def is_head(header: Header) -> bool:
    return _kind(header) in _DECODERS


def head_config(header: Header) -> Settings:
    metadata, kind = header.metadata, _kind(header)
    own, decoder = metadata.prefixed(f"{kind}."), _as_decoder(header)
    if "fc.weight" not in header.entries:
        raise ConfigError(f"{metadata.source} lacks the tensor fc.weight")
    # Most heads have no embedding, whose rows would give the vocabulary's size.
    embedding = replace(header.entries["fc.weight"], shape=(len(metadata.get("tokenizer.ggml.tokens", list)),))
    config = read_config(decoder._replace(entries={"token_embd.weight": embedding, **decoder.entries}))

    fields = {field: own.values[key] for key, field in _FIELDS.items() if key in own}
    fields |= {"model_type": kind, "mask_token_id": metadata.optional("tokenizer.ggml.mask_token_id", int)}
    slides = own.get("attention.sliding_window_pattern", list, [])
    fields["layer_types"] = ["sliding_attention" if each else "full_attention" for each in slides]
    inputs = own.ids("target_layers")  # the layers whose inputs it reads
    if kind == "eagle3":
        return config.updated(fields | {"eagle_aux_hidden_state_layer_ids": inputs, "aux_ids_are_inputs": True})
    return config.updated(fields | {"dflash_config": {"target_layer_ids": [layer - 1 for layer in inputs]}})


def head_tensors(header: Header, config: Settings) -> Tensors:
    tensors: Tensors = {}
    patterns = _TENSORS | {r"^enc\.output_norm\.": _NORM_OF_STATES[_kind(header)]}
    decoder = _as_decoder(header)
    for name, entry in header.entries.items():
        if name == "conf_proj.weight":  # a file may leave out leading dimensions of 1
            decoder.entries[name] = replace(entry, shape=(1, entry.shape[-1]))
        if pattern := next((each for each in patterns if re.match(each, name)), None):
            tensors[re.sub(pattern, patterns[pattern], name)] = stored(decoder.entries.pop(name))
        elif name == "d2t":  # the target's ids, where a flat checkpoint has offsets
            ids = stored(decoder.entries.pop(name))
            tensors[name] = ids.viewed(lambda ids: ids - torch.arange(len(ids), device=ids.device))
    return tensors | gguf_tensors(decoder, config)


def _kind(header: Header) -> str:
    return header.metadata.get("general.architecture", str, "")


def _as_decoder(header: Header) -> Header:
    """Without the head's own keys. Any other that the decoder does not know is refused there."""
    kind, metadata = _kind(header), header.metadata
    own = metadata.prefixed(f"{kind}.").values
    keys = {f"{_DECODERS[kind]}.{key}": value for key, value in own.items() if key not in (*_FIELDS, *_LAYER_KEYS)}
    return Header(metadata.updated({"general.architecture": _DECODERS[kind], **keys}), dict(header.entries))
