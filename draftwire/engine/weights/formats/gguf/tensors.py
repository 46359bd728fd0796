"""A GGUF's tensors under transformers' names, with what llama.cpp's converter did to them undone."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import prod
from operator import itemgetter

import torch

from draftwire.engine.weights.formats.gguf.architectures.architecture import INTEGER_TENSORS, TENSOR_NAMES
from draftwire.engine.weights.formats.gguf.architectures.table import architecture_of
from draftwire.engine.weights.formats.gguf.decoding import stored
from draftwire.engine.weights.formats.gguf.gguf_config import ROPE_TENSORS
from draftwire.engine.weights.formats.gguf.header import Entry, Header
from draftwire.engine.weights.names import EMBEDDING, HEAD
from draftwire.engine.weights.settings import Settings
from draftwire.engine.weights.stored import Stored, StoredMatrix, StoredTensor, Tensors
from draftwire.errors import ConfigError

_OUTSIDE_LAYERS = {
    "token_embd.weight": EMBEDDING,
    "output_norm.weight": "model.norm.weight",
    "output.weight": HEAD,
    "per_layer_token_embd.weight": "model.embed_tokens_per_layer.weight",
    "per_layer_model_proj.weight": "model.per_layer_model_projection.weight",
    "per_layer_proj_norm.weight": "model.per_layer_projection_norm.weight",
    "nextn.pre_projection.weight": "pre_projection.weight",
    "nextn.post_projection.weight": "post_projection.weight",
}
_IN_LAYER = re.compile(r"blk\.(\d{1,9})\.((?:nextn\.|indexer\.)?[^.]+)(.*)", re.DOTALL)
_OTHER_MEDIA = ("v.", "a.", "mm.")  # Ollama keeps the networks for images and sound in the model's file

# A layer's modules. With its ending, a name stands for a tensor that is called neither weight nor bias.
_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_sinks.weight": "self_attn.sinks",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": f"mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt": "linear_attn.dt_bias",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    **{f"nextn.{part}": part for part in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    **{f"nextn.shared_head_{part}": f"shared_head.{part}" for part in ("norm", "head")},
}


def gguf_tensors(header: Header, config: Settings) -> Tensors:
    """One that is not known keeps its name, and so is reported as unused."""
    return dict(_Reader(header, config).tensors())


class _Reader:
    def __init__(self, header: Header, config: Settings) -> None:
        self._entries = header.entries
        self._config = config
        self._architecture = architecture_of(header.metadata)
        self._modules = {**_MODULES, **self._architecture.modules}

    def tensors(self) -> Iterator[tuple[str, Stored]]:
        outside = _OUTSIDE_LAYERS | self._config.get(TENSOR_NAMES, dict, {})
        for name, values in self._config.get(INTEGER_TENSORS, dict, {}).items():
            yield name, StoredTensor((len(values),), partial(torch.tensor, values))
        for name, entry in self._entries.items():
            if found := _IN_LAYER.fullmatch(name):
                yield from self._of_layer(*found.groups(), entry=entry)
            elif name not in ROPE_TENSORS and not name.startswith(_OTHER_MEDIA):
                yield outside.get(name, name), self._restored(name.partition(".")[0], entry)

    def _of_layer(self, layer: str, module: str, ending: str, *, entry: Entry) -> Iterator[tuple[str, Stored]]:
        prefix = self._layer_name(int(layer))
        for index, expert in enumerate(self._unstacked(module, entry)):
            for part, rows in self._unfused(layer, module, expert).items():
                if part + ending in self._modules:
                    name = f"{prefix}.{self._modules[part + ending]}"
                elif part in self._modules:
                    name = f"{prefix}.{self._modules[part].format(index)}{ending}"
                else:
                    name = f"blk.{layer}.{part}{ending}"
                yield name, self._restored(part, rows)

    def _layer_name(self, layer: int) -> str:
        """Those for multi-token prediction follow the model's own."""
        further = layer - self._config.size("num_hidden_layers")
        if 0 <= further < self._config.get("num_nextn_predict_layers", int):
            return f"mtp.layers.{further}"
        return f"model.layers.{layer}"

    def _unstacked(self, module: str, entry: Entry) -> list[Entry]:
        if not module.endswith("_exps") or len(entry.shape) == 1:
            return [entry]
        if entry.shape[0] != (count := self._config.get("num_local_experts", int, 0)):
            raise ConfigError(f"{entry.path}: {module} has {entry.shape[0]} experts, but expert_count is {count}")
        return entry.unstacked()

    def _unfused(self, layer: str, module: str, entry: Entry) -> dict[str, Entry]:
        """The converter may stack matrices that read the same input."""
        own_sizes = self._config.section("per_layer_config").section(layer).values
        size, rows = self._config.updated(own_sizes).size, entry.shape[0]
        attends = f"blk.{layer}.ssm_a" not in self._entries
        if module == "attn_qkv" and attends and module not in self._architecture.modules:
            first, later = "attn_q", dict.fromkeys(("attn_k", "attn_v"), size("num_key_value_heads") * size("head_dim"))
        elif module == "attn_qkv_gate":
            first, later = "attn_qkv", {"attn_gate": size("linear_num_value_heads") * size("linear_value_head_dim")}
        elif module == "ssm_beta_alpha":
            first, later = "ssm_beta", {"ssm_alpha": rows // 2}
        elif module.endswith("_down_inject"):
            first, later = module.removesuffix("_inject"), {module.replace("_down", ""): size("hc_count")}
        elif module == "ffn_gate_up_exps":
            first, later = "ffn_gate_exps", {"ffn_up_exps": rows // 2}
        else:
            return {module: entry}
        self._require(rows > sum(later.values()) > 0, module, entry)
        parts, start = {}, 0
        for part, height in {first: rows - sum(later.values()), **later}.items():
            parts[part] = entry.rows(start, start + height)
            start += height
        return parts

    def _restored(self, module: str, entry: Entry) -> Stored:
        if module == "ffn_gate_inp_shexp":  # a file leaves out leading dimensions of 1
            entry = replace(entry, shape=(1, entry.shape[-1]))
        if module in ("attn_k_b", "attn_v_b"):  # a matrix for each head
            entry = replace(entry, shape=(prod(entry.shape[:-1]), entry.shape[-1]))
        tensor = stored(entry)
        if module in ("attn_q", "attn_k") and self._architecture.paired_rope:
            pairs = self._config.size("head_dim") // 2
            self._require(pairs > 0 and entry.shape[0] % (2 * pairs) == 0, module, entry)
            return tensor.viewed(itemgetter(torch.arange(entry.shape[0]).view(-1, pairs, 2).mT.flatten()))
        if module.startswith("ssm_") and "mamba_num_heads" in self._config:
            return _mamba(module, tensor)
        if module == "ssm_norm":
            return tensor
        if module == "ple_conv1d":
            return tensor.viewed(itemgetter((slice(None), None)))
        if "norm" in module and self._architecture.norms_plus_one:
            return tensor.viewed(lambda weight: weight.float() - 1)
        if module in ("attn_qkv", "attn_gate") or module.startswith("ssm_"):
            return self._linear_attention(module, entry) if "linear_num_key_heads" in self._config else tensor
        return tensor

    def _linear_attention(self, module: str, entry: Entry) -> Stored:
        """The value heads that share a key head are neighbours in transformers, and take turns in a file."""
        key_heads, value_heads = (self._config.size(f"linear_num_{kind}_heads") for kind in ("key", "value"))
        has_values = module in ("attn_qkv", "attn_gate", "ssm_conv1d", "ssm_out")
        width = self._config.size("linear_value_head_dim") if has_values else 1
        length = entry.shape[-1 if module == "ssm_out" else 0]
        first = length - value_heads * width  # after the queries and keys
        self._require(first >= 0 and value_heads % key_heads == 0, module, entry)
        places = torch.arange(length)
        places[first:] = places[first:].view(-1, key_heads, width).transpose(0, 1).flatten().clone()
        tensor = stored(entry)
        if module == "ssm_out":
            return tensor if key_heads == value_heads else _with_columns(tensor, places)
        tensor = tensor.viewed(itemgetter(places))
        if module == "ssm_a":
            return tensor.viewed(_logarithms)
        return tensor.viewed(itemgetter((slice(None), None))) if module == "ssm_conv1d" else tensor

    def _require(self, fits: bool, module: str, entry: Entry) -> None:
        if not fits:
            raise ConfigError(f"{entry.path}: {module} has shape {list(entry.shape)}, which does not fit its heads")


def _mamba(module: str, tensor: Stored) -> Stored:
    if module == "ssm_conv1d" and len(tensor.shape) > 1:
        return tensor.viewed(itemgetter((slice(None), None)))
    if module in ("ssm_a", "ssm_d", "ssm_norm"):
        tensor = tensor.viewed(torch.flatten)
    return tensor.viewed(_logarithms) if module == "ssm_a" else tensor


def _logarithms(rates: torch.Tensor) -> torch.Tensor:
    return rates.double().neg().log()


def _with_columns(tensor: Stored, places: torch.Tensor) -> Stored:
    """`places` has the stored column of each input."""
    if isinstance(tensor, StoredMatrix):
        return replace(tensor, read=lambda: replace(tensor.read(), order=places.argsort()))
    return tensor.viewed(itemgetter((..., places)))
