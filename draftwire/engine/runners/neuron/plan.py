"""Everything that is fixed when a model is compiled for Neuron."""

import json
import logging
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from draftwire.engine.backends.compiled_taps import parse_taps
from draftwire.engine.backends.neuron_platform import FIRST_GENERATION
from draftwire.engine.models.layers.config import DecoderConfig
from draftwire.engine.runners.load_spec import LoadSpec
from draftwire.errors import ConfigError

log = logging.getLogger(__name__)

_DEFAULT_NODES = 5
_DEFAULT_CONTEXT = 4096  # every slot's cache has the full length, and every bucket adds to the compile time
_LEAST_BUCKET = 128
_KERNEL_STEP = 512  # the flash attention kernel takes multiples of this, and of half of it in short prompts
_LAST_WITH_ALL_KERNELS = (0, 8)  # of NxD Inference: later ones have no kernel for the first generation of chips

# These change what a call takes or returns, or leave a layer's input incomplete on a core.
_UNSUPPORTED = {
    *("enable_fused_speculation", "enable_eagle_speculation", "is_eagle_draft", "is_eagle3", "is_medusa"),
    *("medusa_speculation_length", "token_tree_config", "on_device_sampling_config", "output_logits", "async_mode"),
    *("is_prefix_caching", "is_block_kv_layout", "chunked_prefill_config", "padding_side", "allow_input_truncation"),
    *("max_batch_size", "tkg_batch_size", "spec_batch_size", "kv_cache_batch_size", "token_generation_batches"),
    *("max_length", "n_positions", "n_active_tokens", "buckets", "windowed_context_encoding_size", "lora_config"),
    *("tensor_capture_config", "sequence_parallel_enabled", "qkv_kernel_fuse_residual_add"),
}
# At any other value, these take a token's position for its slot in the cache, or make a chain's mask of their own.
_NEEDED_FOR_TREES = {
    "attn_tkg_nki_kernel_enabled": False,
    "attn_tkg_builtin_kernel_enabled": False,
    "attn_block_tkg_nki_kernel_enabled": False,
    "flash_decoding_enabled": False,
    "attention_dp_degree": 1,
}
# These would need a head's weights in another form.
_NOT_WITH_A_FUSED_HEAD = (
    "quantized",
    "quantized_mlp_kernel_enabled",
    "activation_quantization_type",
    "padded_hidden_size",
)


@dataclass(frozen=True)
class Plan:
    graph_format: ClassVar[int] = 2  # raise it when what a traced model takes or returns changes

    longest: int
    width: int  # of the target's pass in every call after the prefill: the last committed token, and the most nodes
    slots: int  # sequences
    taps: tuple[int, ...]  # the hidden states that come back beside the logits
    cores: int
    overrides: dict[str, Any]
    trees: bool = False
    chip: str = FIRST_GENERATION[0]
    kernels: bool = True  # whether the installed SDK has any for the chip

    @classmethod
    def make(cls, spec: LoadSpec, config: DecoderConfig) -> "Plan":
        """From the flags alone, which can be refused before the SDK is imported."""
        options = spec.options
        if options.quantization in ("int8", "int4"):
            raise ConfigError(f"--quantization {options.quantization} needs the native CPU runner, not Neuron")
        if config.heads % options.tensor_parallel_size:
            size = options.tensor_parallel_size
            raise ConfigError(f"--tensor-parallel-size {size} must divide the {config.heads} attention heads")
        overrides = _parse_overrides(options.override_neuron_config)
        slots = overrides.pop("batch_size", 1)
        if type(slots) is not int or slots < 1:
            raise ConfigError(f"--override-neuron-config: batch_size must be a whole number from 1 up, not {slots}")
        longest = spec.longest(config.max_positions)
        nodes = 0 if spec.drafter else _DEFAULT_NODES if spec.max_nodes is None else spec.max_nodes
        if spec.fused_draft_model:
            _check_fused_flags(spec, nodes, overrides)
        verifies = not spec.drafter and not spec.fused_draft_model
        plan = cls(
            longest=longest if spec.capacity.max_model_len else min(longest, _DEFAULT_CONTEXT),
            width=1 + nodes,
            slots=slots,
            taps=parse_taps(options.neuron_aux_layers, config.layers) if verifies else (),
            cores=options.tensor_parallel_size,
            overrides=overrides,
            trees=verifies and nodes > 0 and _allows_trees(overrides),
        )
        taken = overrides.keys() & {*_UNSUPPORTED, *plan.fields(torch.float32)}
        if taken:
            raise ConfigError(f"--override-neuron-config cannot set {min(taken)}, on which the runner depends")
        return plan

    def for_platform(self, chip: str, release: tuple[int, ...]) -> "Plan":
        """`release` is NxD Inference's."""
        kernels = chip not in FIRST_GENERATION or (bool(release) and release <= _LAST_WITH_ALL_KERNELS)
        wanted = [name for name, value in self.overrides.items() if name.endswith("kernel_enabled") and value]
        if wanted and not kernels:
            remedy = "drop it, or install Neuron SDK 2.28, the last that has them"
            raise ConfigError(f"--override-neuron-config sets {wanted[0]}, but {chip} has no kernels: {remedy}")
        return replace(self, chip=chip, kernels=kernels)

    @property
    def buckets(self) -> list[int]:
        """The lengths that prompts and caches are padded to."""
        # A call is always padded to the full width, so a sequence at its limit needs that many positions more.
        needed = self.longest + self.width
        least = _LEAST_BUCKET if self.chip in FIRST_GENERATION else _KERNEL_STEP // 2
        step = _KERNEL_STEP if needed > _KERNEL_STEP else least
        doublings = (least << power for power in range(needed.bit_length()))
        # A prefill of exactly the width would be taken for a verify call.
        return [*(size for size in doublings if self.width < size < self.longest), -(-needed // step) * step]

    def fields(self, dtype: torch.dtype) -> dict[str, Any]:
        """The arguments of NeuronConfig, but for the overrides."""
        buckets = self.buckets
        return {
            "tp_degree": self.cores,
            "torch_dtype": dtype,
            "seq_len": buckets[-1],
            "max_context_length": buckets[-1],
            "speculation_length": self.width if self.width > 1 else 0,
            "batch_size": self.slots,
            "ctx_batch_size": 1,
            "is_continuous_batching": self.slots > 1,
            "apply_seq_ids_mask": self.slots > 1,  # or a partial batch is written over the idle slots
            "enable_bucketing": True,
            "context_encoding_buckets": buckets,
            "token_generation_buckets": buckets,
            # Left to itself, NxD Inference takes the kernel for every prompt of 4,096 tokens or more.
            **({} if self.kernels else {"attn_kernel_enabled": False}),
        }


def _allows_trees(overrides: dict[str, Any]) -> bool:
    obstacles = [name for name, value in _NEEDED_FOR_TREES.items() if overrides.get(name, value) != value]
    if obstacles:
        log.warning("with %s in --override-neuron-config, this target verifies only chains", obstacles[0])
    return not obstacles


def _check_fused_flags(spec: LoadSpec, nodes: int, overrides: dict[str, Any]) -> None:
    if not nodes:
        raise ConfigError("--fused-draft-model needs a --max-speculative-tokens of 1 or more")
    if spec.options.neuron_aux_layers:
        raise ConfigError("--neuron-aux-layers is for a head in a draft service, and not for --fused-draft-model")
    for name in _NOT_WITH_A_FUSED_HEAD:
        if overrides.get(name):
            raise ConfigError(f"--override-neuron-config cannot set {name} together with --fused-draft-model")


def _parse_overrides(text: str | None) -> dict[str, Any]:
    try:
        overrides = json.loads(text or "{}")
    except ValueError as error:
        raise ConfigError(f"--override-neuron-config is not JSON: {error}") from None
    if not isinstance(overrides, dict):
        raise ConfigError("--override-neuron-config must be a JSON object")
    return overrides
