"""From flags to a running engine: the choice of backend, and the size of the cache."""

import logging
import os
import platform
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash

from draftwire.engine.checkpoint import Checkpoint
from draftwire.engine.config import DecoderConfig
from draftwire.engine.decoder import EMBEDDING, Decoder
from draftwire.engine.hub import ModelFiles
from draftwire.engine.network import Network
from draftwire.engine.ops import Backend
from draftwire.engine.pages import PAGE
from draftwire.engine.runner import Runner
from draftwire.engine.runners.paged import PagedRunner
from draftwire.engine.runners.torch import TorchBackend
from draftwire.engine.tokenizer import load_tokenizer, vocabulary_fingerprint
from draftwire.errors import ConfigError, first_line
from draftwire.info import ModelInfo, TokenizerBundle
from draftwire.options import CapacityOptions, DeviceOptions

log = logging.getLogger(__name__)

_WORTH_QUANTIZING = 32 << 20  # smaller weights stay in the processor's cache, where quantizing gains nothing


@dataclass(frozen=True)
class LoadedModel:
    runner: Runner
    info: ModelInfo
    tokenizer: TokenizerBundle


def load_decoder(
    files: ModelFiles,
    device: DeviceOptions,
    capacity: CapacityOptions,
    *,
    drafter: bool,
    checkpoint: Checkpoint | None = None,
) -> LoadedModel:
    config = DecoderConfig.parse(files.config)
    longest = capacity.max_model_len or config.max_positions
    if longest > config.max_positions and not drafter:
        raise ConfigError(
            f"--max-model-len {longest} is more than the {config.max_positions} positions of {files.name}"
        )
    tokenizer = load_tokenizer(files)
    checkpoint = checkpoint or Checkpoint(files)
    for name in [name for name in checkpoint.shapes if name.startswith("medusa_head.")]:
        checkpoint.skip(name)  # the draft service reads these from the same checkpoint
    backend = choose_backend(device, checkpoint, checkpoint.peek(EMBEDDING).dtype, drafter=drafter)
    decoder = Decoder(config, checkpoint, backend)
    fingerprint = xxhash.xxh3_128_hexdigest(
        f"{checkpoint.finish()} {config.rope} {config.windows} {config.eps}".encode()
    )
    longest = min(longest, config.max_positions)
    runner = build_runner(decoder, backend, device, capacity, longest)
    if runner.total_slots < longest:
        shortage = f"--kv-cache-memory-bytes {device.kv_cache_memory_bytes} holds {runner.total_slots} tokens"
        if capacity.max_model_len and not drafter:
            raise ConfigError(f"{shortage}, fewer than --max-model-len {longest}")
        log.info("%s, so that is the longest sequence", shortage)
    info = ModelInfo(
        name=files.name,
        weights_fingerprint=fingerprint,
        tokenizer_fingerprint=vocabulary_fingerprint(tokenizer, config.vocab_size),
        quantization=backend.quantization,
        runner=backend.name,
        dtype=dtype_name(backend.dtype),
        vocab_size=config.vocab_size,
        max_model_len=min(longest, runner.total_slots),
        hidden_size=config.hidden_size,
        layers=config.layers,
    )
    return LoadedModel(runner, info, tokenizer)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def choose_backend(options: DeviceOptions, checkpoint: Checkpoint, stored: torch.dtype, *, drafter: bool) -> Backend:
    dtype = (
        getattr(torch, options.dtype) if options.dtype != "auto" else stored if stored.itemsize == 2 else torch.float32
    )
    threads = options.threads or usable_cores()
    obstacle = "--runner torch was asked for" if options.runner == "torch" else _native_obstacle(options)
    if not obstacle:
        from draftwire.engine.runners.cpu import CpuBackend

        automatic = "int8" if drafter and checkpoint.bytes > _WORTH_QUANTIZING else "none"
        torch.set_num_threads(1)  # torch's idle threads would spin on the cores that the kernels need
        return CpuBackend(
            dtype, automatic if options.quantization == "auto" else options.quantization, threads, options.kernels
        )
    if options.runner == "cpu" or options.quantization in ("int8", "int4"):
        wish = "--runner cpu" if options.runner == "cpu" else f"--quantization {options.quantization}"
        raise ConfigError(f"{wish} needs the native CPU runner, but {obstacle}")
    try:
        torch.zeros(1, device=options.device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ConfigError(f"cannot use --device {options.device}: {first_line(error)}") from None
    if options.runner == "auto" and options.device == "cpu":
        log.warning(
            "running on torch, because %s. Drafting then gains little or nothing, and can change a token whose "
            "logit nearly ties with another",
            obstacle,
        )
    torch.set_num_threads(threads)
    return TorchBackend(dtype, options.device)


def build_runner(
    network: Network, backend: Backend, device: DeviceOptions, capacity: CapacityOptions, longest: int
) -> PagedRunner:
    """Its cache has what the memory budget allows, and no more than the most sequences could fill."""
    slot_bytes = max(backend.slot_bytes(network.cache_shape), 1)
    if not (affordable := device.kv_cache_memory_bytes // slot_bytes // PAGE * PAGE):
        raise ConfigError(f"--kv-cache-memory-bytes must be at least {PAGE * slot_bytes}, which holds {PAGE} tokens")
    slots = min(affordable, capacity.max_num_seqs * (longest + PAGE))
    return PagedRunner(network, backend, slots, prefix_reuse=capacity.enable_prefix_caching)


def usable_cores() -> int:
    """Physical cores, within this process's affinity and its container's CPU limit."""
    cores = torch.get_num_interop_threads()  # torch starts this at the number of physical cores
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):
        return cores
    return max(1, min(cores, quota // period))


def _native_obstacle(options: DeviceOptions) -> str | None:
    if options.device != "cpu":
        return f"the device is {options.device}"
    try:
        from draftwire.engine.kernels import _native
    except ImportError:
        return "the native kernels were not built (install gcc or clang, then install Draftwire again)"
    # Without FMA instructions, the portable kernels emulate them, far more slowly than torch runs.
    if options.kernels == "auto" and platform.machine() == "x86_64" and _native.instruction_sets() == ["portable"]:
        return "this processor lacks AVX2"
    return None
