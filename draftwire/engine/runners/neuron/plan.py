"""Everything that is fixed when a model is compiled for Neuron."""

import json
from dataclasses import dataclass
from typing import Any

import torch

from draftwire.engine.models.config import DecoderConfig
from draftwire.engine.running import Order
from draftwire.errors import ConfigError
from draftwire.hidden_states import FINAL_NORM

_DEFAULT_NODES = 5
_DEFAULT_CONTEXT = 4096  # every slot's cache has the full length, and every bucket adds to the compile time
_LEAST_BUCKET = 128

# These change what a call takes or returns, or leave a layer's input incomplete on a core.
_UNSUPPORTED = {
    *("enable_fused_speculation", "enable_eagle_speculation", "is_eagle_draft", "is_eagle3", "is_medusa"),
    *("medusa_speculation_length", "token_tree_config", "on_device_sampling_config", "output_logits", "async_mode"),
    *("is_prefix_caching", "is_block_kv_layout", "chunked_prefill_config", "padding_side", "allow_input_truncation"),
    *("max_batch_size", "tkg_batch_size", "spec_batch_size", "kv_cache_batch_size", "token_generation_batches"),
    *("max_length", "n_positions", "n_active_tokens", "buckets", "windowed_context_encoding_size", "lora_config"),
    *("tensor_capture_config", "sequence_parallel_enabled", "qkv_kernel_fuse_residual_add"),
}


@dataclass(frozen=True)
class Plan:
    longest: int
    width: int  # of every call after the prefill: the last committed token, and the longest chain
    slots: int  # sequences
    taps: tuple[int, ...]  # the hidden states that come back beside the logits
    cores: int
    overrides: dict[str, Any]

    @classmethod
    def make(cls, order: Order, config: DecoderConfig) -> "Plan":
        options = order.options
        if options.quantization in ("int8", "int4"):
            raise ConfigError(f"--quantization {options.quantization} needs the native CPU runner, not Neuron")
        if any(config.windows):
            raise ConfigError(f"{order.files.name} has a sliding window, whose cache on Neuron cannot be rolled back")
        if config.heads % options.tensor_parallel_size:
            size = options.tensor_parallel_size
            raise ConfigError(f"--tensor-parallel-size {size} must divide the {config.heads} attention heads")
        overrides = _parse_overrides(options.override_neuron_config)
        slots = overrides.pop("batch_size", 1)
        if type(slots) is not int or slots < 1:
            raise ConfigError(f"--override-neuron-config: batch_size must be a whole number from 1 up, not {slots}")
        longest = order.longest(config.max_positions)
        nodes = 0 if order.drafter else _DEFAULT_NODES if order.max_nodes is None else order.max_nodes
        plan = cls(
            longest=longest if order.capacity.max_model_len else min(longest, _DEFAULT_CONTEXT),
            width=1 + nodes,
            slots=slots,
            taps=() if order.drafter else (*_parse_layers(options.neuron_aux_layers, config.layers), FINAL_NORM),
            cores=options.tensor_parallel_size,
            overrides=overrides,
        )
        if taken := sorted(overrides.keys() & {*_UNSUPPORTED, *plan.fields(torch.float32)}):
            raise ConfigError(f"--override-neuron-config cannot set {taken[0]}, on which the runner depends")
        return plan

    def fields(self, dtype: torch.dtype) -> dict[str, Any]:
        """The arguments of NeuronConfig, but for the overrides."""
        # A call is always padded to the full width, so a sequence at its limit needs that many positions more.
        length = -(-(self.longest + self.width) // _LEAST_BUCKET) * _LEAST_BUCKET
        doublings = (_LEAST_BUCKET << power for power in range(length.bit_length()))
        # A prefill of exactly the width would be taken for a verify call.
        buckets = [*(size for size in doublings if self.width < size < length), length]
        return {
            "tp_degree": self.cores,
            "torch_dtype": dtype,
            "seq_len": length,
            "max_context_length": length,
            "speculation_length": self.width if self.width > 1 else 0,
            "batch_size": self.slots,
            "ctx_batch_size": 1,
            "is_continuous_batching": self.slots > 1,
            "apply_seq_ids_mask": self.slots > 1,  # or a partial batch is written over the idle slots
            "enable_bucketing": True,
            "context_encoding_buckets": buckets,
            "token_generation_buckets": buckets,
        }


def _parse_overrides(text: str | None) -> dict[str, Any]:
    try:
        overrides = json.loads(text or "{}")
    except ValueError as error:
        raise ConfigError(f"--override-neuron-config is not JSON: {error}") from None
    if not isinstance(overrides, dict):
        raise ConfigError("--override-neuron-config must be a JSON object")
    return overrides


def _parse_layers(text: str | None, layers: int) -> list[int]:
    parts = [part.strip() for part in text.split(",")] if text else []
    if not all(part.isdecimal() and int(part) <= layers for part in parts):
        raise ConfigError(f"--neuron-aux-layers must be numbers from 0 to {layers} with commas between, not {text}")
    return sorted({int(part) for part in parts})
