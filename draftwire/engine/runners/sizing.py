"""Whether a model fits in memory, how large its cache is, and the paged runner for it on any back end."""

import logging
from collections.abc import Callable
from math import ceil, prod
from typing import NamedTuple

import torch

from draftwire.engine.backends.devices import gpu_cache_bytes, peak_gpu_bytes, uses_host_memory
from draftwire.engine.backends.host_memory import HostMemory, in_words
from draftwire.engine.backends.torch.static_backend import StaticBackend
from draftwire.engine.models.layers.cache.plan import PAGE
from draftwire.engine.models.layers.ops import Backend
from draftwire.engine.models.network import Network
from draftwire.engine.runners.page_tables import most_frames
from draftwire.engine.runners.paged import Features, LargestPass, PagedRunner, lookahead, no_features
from draftwire.engine.runners.recurrent_states import state_bytes
from draftwire.engine.runners.static_runner import StaticRunner
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.names import HEAD, LEFT_IN_FILES
from draftwire.errors import ConfigError
from draftwire.limits import MAX_TREE_NODES
from draftwire.process.options import GPU_PREFILL_ROWS, PREFILL_ROWS, CapacityOptions, DeviceOptions

log = logging.getLogger(__name__)

_CACHE_BYTES = 4 << 30  # the most by default, except on CUDA
_LEAST_CONTEXT = 2048  # a model that has no room for this many tokens does not fit, unless a flag asks for fewer
_STATES_SHARE = 0.5  # of the cache's memory, at most
_STORED_STATES = 3  # for each sequence that may run
_TARGET_OUTPUTS, _DRAFT_OUTPUTS = 8, 4  # rows of logits in a pass on a GPU, for each sequence that may run
_ROUNDED_BYTES = {"int8": 1.0, "int4": 0.5}  # of a weight


class CacheSize(NamedTuple):
    slots: int
    states: int  # recurrent ones, for sequences and for the prefix cache


def require_room_for_weights(
    checkpoint: Checkpoint,
    options: DeviceOptions,
    device: torch.device,
    dtype: torch.dtype,
    *,
    tied: bool,
    native_quantization: str | None = None,
) -> None:
    """Before they load, since a process that outgrows the host's memory is killed without a word.

    `native_quantization` is given for the native back end, which is the one that keeps weights quantized.
    """
    if not uses_host_memory(device):
        return
    counts = {name: prod(shape) for name, shape in checkpoint.shapes.items() if not (tied and name == HEAD)}
    weights = sum(count for name, count in counts.items() if LEFT_IN_FILES not in name)
    size = weights * dtype.itemsize // options.tensor_parallel_size
    if native_quantization and checkpoint.quantization != "none":
        size = checkpoint.bytes * weights // sum(counts.values())
    elif native_quantization and native_quantization != "none":
        size = int(weights * _ROUNDED_BYTES[native_quantization.removesuffix("-a8")])
    remedy = "give it more memory, or take a smaller or quantized model"
    HostMemory(options, drafter=False).require(size, checkpoint.name, remedy)


def size_cache(
    options: DeviceOptions,
    capacity: CapacityOptions,
    device: torch.device,
    *,
    longest: int,
    slot_bytes: int,
    state_bytes: int = 0,
    drafter: bool,
    sequence_bytes: Callable[[int], int] | None = None,
    measure_pass: Callable[[], int] = lambda: 0,
) -> CacheSize:
    """What the memory allows now that the weights are loaded, and no more than the most sequences could fill.

    `sequence_bytes` is for a cache in which a sequence of some length takes less than `slot_bytes` for each token.
    """
    slot_bytes = max(slot_bytes, 1)  # a head may have no cache at all
    budget, source = _CACHE_BYTES, "the default"
    promised = 0  # to one sequence's tokens
    if options.kv_cache_memory_bytes:
        budget, source = options.kv_cache_memory_bytes, "as --kv-cache-memory-bytes allows"
    elif device.type == "cuda":
        budget = gpu_cache_bytes(options, device, measure_pass, drafter=drafter)
        source = f"of what is left on {device}"
    elif uses_host_memory(device):
        context = longest if capacity.max_model_len and not drafter else min(longest, _LEAST_CONTEXT)
        promised = sequence_bytes(context + PAGE) if sequence_bytes else (context + PAGE) * slot_bytes
        least = max(promised, PAGE * slot_bytes) + state_bytes
        memory = HostMemory(options, drafter=drafter)
        purpose = f"beside the weights, a cache of {context} tokens"
        free = memory.require(least, purpose, "give it more memory, or lower --max-model-len")
        budget = max(min(memory.for_cache(free), _CACHE_BYTES), least)
        source = f"of the {in_words(free.bytes)} that the weights leave free within {free.within}"

    states = 0
    if state_bytes:
        wanted = capacity.max_num_seqs * (1 + _STORED_STATES * capacity.enable_prefix_caching)
        room = min(int(budget * _STATES_SHARE), budget - promised)
        states = max(min(room // state_bytes, wanted), 1)
    taken = states * state_bytes
    if budget < (needed := taken + PAGE * slot_bytes):
        if options.kv_cache_memory_bytes:
            raise ConfigError(f"--kv-cache-memory-bytes must be at least {needed}, which holds {PAGE} tokens")
        remedy = "raise --gpu-memory-utilization, or lower --max-num-seqs or --max-num-batched-tokens"
        raise ConfigError(f"the weights and a pass leave no room for a cache on {device}: {remedy}")
    affordable = (budget - taken) // slot_bytes // PAGE * PAGE
    slots = min(affordable, capacity.max_num_seqs * (longest + PAGE))
    log.info("the cache holds up to %d tokens in %s, %s", slots, in_words(taken + slots * slot_bytes), source)
    return CacheSize(slots, states)


def largest_pass(
    network: Network, backend: Backend, device: DeviceOptions, capacity: CapacityOptions, *, drafter: bool
) -> LargestPass | None:
    """On a GPU, where a cache takes all the memory that is not set aside."""
    if backend.device.type != "cuda" or not network.cache.paged:
        return None
    outputs = capacity.max_num_seqs * (_DRAFT_OUTPUTS if drafter else _TARGET_OUTPUTS)
    return LargestPass(_prefill_rows(backend, device), max(outputs, 1 + MAX_TREE_NODES))


def _prefill_rows(backend: Backend, device: DeviceOptions) -> int:
    # The torch runner's masks grow with the rows times the whole cache.
    is_fast = backend.name == "triton" and backend.device.type == "cuda"
    return device.max_num_batched_tokens or (GPU_PREFILL_ROWS if is_fast else PREFILL_ROWS)


def size_paged_cache(
    network: Network,
    backend: Backend,
    device: DeviceOptions,
    capacity: CapacityOptions,
    longest: int,
    *,
    drafter: bool,
    features: Features = no_features,
) -> CacheSize:
    def measure_pass() -> int:
        """By running the largest, in a cache that holds no more than that."""
        largest = largest_pass(network, backend, device, capacity, drafter=drafter)
        if not largest:
            return 0
        trial = PagedRunner(network, backend, largest.rows, states=1, largest=largest)
        size = peak_gpu_bytes(backend.device, lambda: trial.try_pass(largest.rows, largest.rows, features))
        log.info("a pass of %d rows, %d of them sampled, takes %s", largest.rows, largest.outputs, in_words(size))
        return size

    def sequence_bytes(slots: int) -> int:
        """In whole pages of every layer, as the cache is made of."""
        frames = most_frames(plan.pages, slots, lookahead(_prefill_rows(backend, device)))
        return ceil(frames / plan.pages.groups) * PAGE * plan.pages.slot_bytes

    plan = backend.plan(network.cache)
    return size_cache(
        device,
        capacity,
        backend.device,
        longest=longest,
        slot_bytes=plan.pages.slot_bytes,
        state_bytes=state_bytes(plan.states),
        drafter=drafter,
        sequence_bytes=sequence_bytes,
        measure_pass=measure_pass,
    )


def build_runner(
    network: Network,
    backend: Backend,
    device: DeviceOptions,
    capacity: CapacityOptions,
    longest: int,
    *,
    drafter: bool = False,
    features: Features = no_features,
) -> PagedRunner:
    size = size_paged_cache(network, backend, device, capacity, longest, drafter=drafter, features=features)
    runner = new_runner(network, backend, device, capacity, size, drafter=drafter)
    # On the CPU a cache takes memory only as it fills, by which time another program may have taken it.
    if backend.device.type == "cpu" and network.cache.paged:
        runner.limit_growth(HostMemory(device, drafter=drafter).cache_ceiling)
    return runner


def new_runner(
    network: Network,
    backend: Backend,
    device: DeviceOptions,
    capacity: CapacityOptions,
    size: CacheSize,
    *,
    drafter: bool,
) -> PagedRunner:
    runner_type: Callable[..., PagedRunner] = StaticRunner if isinstance(backend, StaticBackend) else PagedRunner
    return runner_type(
        network,
        backend,
        size.slots,
        prefix_reuse=capacity.enable_prefix_caching,
        states=size.states,
        prefill_rows=_prefill_rows(backend, device),
        largest=largest_pass(network, backend, device, capacity, drafter=drafter),
    )
