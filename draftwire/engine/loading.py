"""From flags to a running model: the choice of runner."""

import hashlib
import logging
import os
import platform
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from draftwire.engine.backends.devices import choose_device, refuse_cache_dtype
from draftwire.engine.backends.neuron_platform import misplaced_flags
from draftwire.engine.backends.selection import choose_backend, wants_neuron
from draftwire.engine.models.decoder import Decoder
from draftwire.engine.models.family import EMBEDDING
from draftwire.engine.runner import Runner, most_slots
from draftwire.engine.runners.load_spec import LoadedRunner, LoadSpec, decoder_fingerprint, decoder_shape, kernel_shapes
from draftwire.engine.runners.parallel.launch import load_parallel
from draftwire.engine.runners.sizing import build_runner, require_room_for_weights
from draftwire.engine.runners.tower_loading import LoadedTower, load_tower
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.hub import ModelFiles
from draftwire.engine.weights.settings import UnsupportedError
from draftwire.engine.weights.tokenizer import load_tokenizer, vocabulary_fingerprint
from draftwire.errors import ConfigError, first_line
from draftwire.info import ModelInfo, TokenizerBundle
from draftwire.process.options import CapacityOptions, DeviceOptions, ImageOptions
from draftwire.process.progress import stage

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    runner: Runner
    info: ModelInfo
    tokenizer: TokenizerBundle
    tower: LoadedTower | None = None


def load_decoder(
    files: ModelFiles,
    device: DeviceOptions,
    capacity: CapacityOptions,
    *,
    drafter: bool,
    checkpoint: Checkpoint | None = None,
    max_nodes: int | None = None,
    fused_draft_model: str | None = None,
    images: ImageOptions | None = None,
) -> LoadedModel:
    spec = LoadSpec(files, device, capacity, drafter, max_nodes, checkpoint, fused_draft_model, images)
    native = _runs_natively(spec)  # it names a bad field, which the tokenizer's loader would only trip over
    chosen = choose_device(device, drafter=drafter)
    on_neuron = wants_neuron(device, chosen)
    if on_neuron:
        refuse_cache_dtype(device, "this model runs on NxD Inference")
        from draftwire.engine.runners.neuron.compilation import load_neuron

        load = load_neuron
    elif problem := misplaced_flags(device, chosen, fused_draft_model):
        raise ConfigError(problem)
    elif not native:
        # Importing transformers' models takes seconds, which the other runners do without.
        from draftwire.engine.runners.transformers.construction import load_transformers

        load = load_transformers
    else:
        load = load_parallel if device.tensor_parallel_size > 1 else _load_paged
    tokenizer = load_tokenizer(spec.files)
    try:
        loaded = load(spec)
    except torch.OutOfMemoryError as error:
        raise ConfigError(f"{files.name} needs a larger --tensor-parallel-size: {first_line(error)}") from None
    runner, (vocab_size, hidden_size, layers) = loaded.runner, loaded.shape
    if most_slots(runner) < loaded.longest:
        shortage = f"the KV cache holds {most_slots(runner)} tokens"
        if capacity.max_model_len and not drafter:
            remedy = "raise --kv-cache-memory-bytes or --gpu-memory-utilization"
            raise ConfigError(f"{shortage}, fewer than --max-model-len {loaded.longest}; {remedy}")
        log.info("%s, so that is the longest sequence", shortage)
    info = ModelInfo(
        name=files.name,
        weights_fingerprint=loaded.fingerprint,
        tokenizer_fingerprint=vocabulary_fingerprint(tokenizer, vocab_size),
        quantization=loaded.quantization,
        runner=loaded.runner_name,
        dtype=dtype_name(loaded.dtype),
        vocab_size=vocab_size,
        max_model_len=min(loaded.longest, most_slots(runner)),
        hidden_size=hidden_size,
        layers=layers,
        exact=loaded.exact,
        arithmetic=loaded.arithmetic,
        cpu_host=_host_mark() if chosen == "cpu" and not on_neuron else "",
    )
    if loaded.tower:
        tower = loaded.tower.tower
        tokenizer = replace(tokenizer, image_marker=tower.marker, image_token_id=tower.token_id)
    elif images and not images.language_model_only and "vision_config" in files.config and (on_neuron or not native):
        log.warning("images will be refused, since the %s runner takes none", loaded.runner_name)
    return LoadedModel(runner, info, tokenizer, loaded.tower)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _host_mark() -> str:
    """Containers have host names of their own, but share their kernel. One may be held to cores of its own."""
    name = platform.node()
    if sys.platform == "linux":
        name = Path("/proc/sys/kernel/random/boot_id").read_text() + str(sorted(os.sched_getaffinity(0)))
    return hashlib.sha256(name.encode()).hexdigest()[:16]


def _runs_natively(spec: LoadSpec) -> bool:
    if spec.options.runner == "transformers":
        return False
    try:
        spec.config()
    except UnsupportedError as error:
        if spec.options.runner != "auto":
            raise
        spec.files.require_plain("transformers", f"and the others cannot run it: {error}")
        log.info("%s; so it runs through transformers, which is slower and not exact", error)
        return False
    return True


def _load_paged(spec: LoadSpec) -> LoadedRunner:
    config = spec.config()
    longest, checkpoint = spec.longest(config.max_positions), spec.checkpoint(config)
    stored = checkpoint.float_type(EMBEDDING)
    with stage("Checking the kernels", spec.files.progress):
        backend = choose_backend(spec.options, checkpoint, stored, drafter=spec.drafter, shapes=kernel_shapes(config))
    native = backend.quantization if backend.name == "cpu" else None
    require_room_for_weights(
        checkpoint, spec.options, backend.device, backend.dtype, tied=config.tied, native_quantization=native
    )
    decoder = Decoder(config, checkpoint, backend)
    fingerprint = decoder_fingerprint(checkpoint.finish(), config)
    tower = load_tower(spec.files, spec.images, spec.options, config, backend)
    runner = build_runner(decoder, backend, spec.options, spec.capacity, longest, drafter=spec.drafter)
    with stage("Warming up", spec.files.progress):
        runner.warm_up()
    return LoadedRunner(
        runner=runner,
        runner_name=backend.name,
        dtype=backend.dtype,
        fingerprint=fingerprint,
        longest=longest,
        shape=decoder_shape(config),
        quantization=backend.quantization if checkpoint.quantization == "none" else checkpoint.quantization,
        exact=backend.exact,
        arithmetic=backend.arithmetic,
        tower=tower,
    )
