"""Loading one rank's shard, together with the other ranks."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace

import torch
from torch.distributed import Store  # type: ignore[attr-defined]

from draftwire.engine.backends.devices import choose_device, choose_dtype, open_device, usable_cores
from draftwire.engine.backends.neuron_platform import is_neuron
from draftwire.engine.backends.selection import choose_recorder, refuse_inexact
from draftwire.engine.backends.torch.torch_backend import TorchBackend
from draftwire.engine.backends.triton_choice import triton_obstacle, wants_triton
from draftwire.engine.models.family import EMBEDDING
from draftwire.engine.models.layers.ops import Backend
from draftwire.engine.runners.load_spec import LoadedRunner, LoadSpec, decoder_fingerprint, decoder_shape, kernel_shapes
from draftwire.engine.runners.parallel.group import Group, end_service, place, start_followers
from draftwire.engine.runners.parallel.leader import LeaderRunner
from draftwire.engine.runners.parallel.shards import Shard, ShardBackend, ShardDecoder, StaticShardBackend
from draftwire.engine.runners.sizing import (
    CacheSize,
    largest_pass,
    new_runner,
    require_room_for_weights,
    size_paged_cache,
)
from draftwire.engine.runners.tower_loading import load_tower
from draftwire.errors import ConfigError
from draftwire.process.options import DeviceOptions
from draftwire.process.progress import stage
from draftwire.process.ranks import under_torchrun


def load_parallel(spec: LoadSpec) -> LoadedRunner:
    """As rank 0."""

    def meet() -> Store | None:
        if under_torchrun():
            return None
        options = replace(spec.options, lora=str(spec.files.adapter.folder)) if spec.files.adapter else spec.options
        settings = json.dumps([asdict(options), asdict(spec.capacity), spec.drafter])
        return start_followers(spec.options.tensor_parallel_size, [spec.files.location, settings])

    loaded, group = load_shard(spec, meet, end_service)
    return replace(loaded, runner=LeaderRunner(loaded.runner, group))


def load_shard(
    spec: LoadSpec, meet: Callable[[], Store | None], on_loss: Callable[[str], None]
) -> tuple[LoadedRunner, Group]:
    """`meet` is called only once this rank's own checks have passed, and the weights are on its disk."""
    ranks = spec.options.tensor_parallel_size
    options = replace(spec.options, threads=spec.options.threads or max(usable_cores() // ranks, 1))
    rank, local_rank = place(ranks)
    config = spec.config()
    shard, longest = Shard(config, rank, ranks), spec.longest(config.max_positions)
    device = _own_device(choose_device(options, drafter=spec.drafter), local_rank)
    open_device(device, options, "--tensor-parallel-size runs on torch")
    if device != "cpu":
        torch.accelerator.set_device_index(device)
    checkpoint = spec.checkpoint(config)
    dtype = choose_dtype(options, checkpoint.float_type(EMBEDDING), device)
    require_room_for_weights(checkpoint, options, torch.device(device), dtype, tied=config.tied)

    group = Group(rank, ranks, device, meet(), on_loss)
    backend = _agree_on_backend(group, shard, options, device, dtype)
    decoder = ShardDecoder(shard, checkpoint, backend)
    tower = None
    if spec.images and not is_neuron(device):  # only rank 0 has those flags; it sends the others the embeddings
        tower = load_tower(spec.files, spec.images, options, config, _unsharded(backend))
    largest = largest_pass(decoder, backend, options, spec.capacity, drafter=spec.drafter)
    # Before the cache is sized, for which the ranks may run a pass together.
    is_measured = largest is not None and not options.kv_cache_memory_bytes
    flags = options.enforce_eager, options.max_num_batched_tokens
    settings = repr((config, backend.dtype, spec.capacity, largest, is_measured, *flags))
    hashes, theirs = zip(*group.gather((checkpoint.finish(), settings)), strict=True)
    if any(other != settings for other in theirs):
        raise ConfigError("the ranks were started with different models or flags")
    sizes = group.gather(size_paged_cache(decoder, backend, options, spec.capacity, longest, drafter=spec.drafter))
    size = CacheSize(*map(min, zip(*sizes, strict=True)))
    runner = new_runner(decoder, backend, options, spec.capacity, size, drafter=spec.drafter)
    with stage("Warming up", spec.files.progress):
        runner.warm_up()
    fingerprint = decoder_fingerprint(" ".join(hashes), config)
    shape = decoder_shape(config)
    loaded = LoadedRunner(runner, backend.name, backend.dtype, fingerprint, longest, shape, checkpoint.quantization)
    loaded = replace(loaded, tower=tower)
    if backend.exact:
        arithmetics = dict.fromkeys(group.gather(backend.arithmetic))
        loaded = replace(loaded, exact=True, arithmetic=f"{'; '.join(arithmetics)}, {ranks} ranks")
    return loaded, group


def _agree_on_backend(group: Group, shard: Shard, options: DeviceOptions, device: str, dtype: torch.dtype) -> Backend:
    wishes = group.gather(wants_triton(options, device))
    if any(wishes) != all(wishes):
        raise ConfigError("the ranks were started with different runners")
    if all(wishes):
        obstacles = group.gather(triton_obstacle(options, device, dtype, kernel_shapes(shard.config)))
        for rank, obstacle in enumerate(obstacles):
            if obstacle:
                refuse_inexact("Triton", f"on rank {rank}, {obstacle}")
        from draftwire.engine.runners.parallel.triton_shards import TritonShardBackend

        return TritonShardBackend(dtype, device, choose_recorder(options, device))
    if is_neuron(device):
        return StaticShardBackend(dtype, device, options)
    return ShardBackend(dtype, device, choose_recorder(options, device))


def _unsharded(backend: Backend) -> Backend:
    """One whose operations involve no other rank."""
    if backend.name != "triton":
        return TorchBackend(backend.dtype, str(backend.device))
    from draftwire.engine.backends.triton.triton_backend import TritonBackend

    return TritonBackend(backend.dtype, str(backend.device))


def _own_device(device: str, local_rank: int) -> str:
    """A host's ranks take consecutive devices, from the one that is named."""
    kind, _, first = device.partition(":")
    if first and not first.isdecimal():
        raise ConfigError(f"cannot use --device {device}: what follows the colon must be a number")
    return device if kind == "cpu" else f"{kind}:{int(first or 0) + local_rank}"
