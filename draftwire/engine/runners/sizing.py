"""The paged runner for a network on either back end, with as much cache as the flags allow."""

import torch

from draftwire.engine.backends.devices import cache_slots
from draftwire.engine.backends.torch.torch_backend import TorchBackend
from draftwire.engine.models.layers.ops import PAGE, Backend
from draftwire.engine.models.network import Network
from draftwire.engine.runners.paged import PagedRunner
from draftwire.engine.runners.torch_runner import TorchRunner
from draftwire.process.options import CapacityOptions, DeviceOptions


def paged_slots(
    network: Network, backend: Backend, device: DeviceOptions, capacity: CapacityOptions, longest: int, *, drafter: bool
) -> int:
    """What the memory budget allows, and no more than the most sequences could fill."""
    place = backend.device if isinstance(backend, TorchBackend) else torch.device("cpu")
    affordable = cache_slots(device, place, backend.slot_bytes(network.cache_shape), PAGE, drafter=drafter)
    return min(affordable // PAGE * PAGE, capacity.max_num_seqs * (longest + PAGE))


def build_runner(
    network: Network,
    backend: Backend,
    device: DeviceOptions,
    capacity: CapacityOptions,
    longest: int,
    *,
    drafter: bool = False,
) -> PagedRunner:
    slots = paged_slots(network, backend, device, capacity, longest, drafter=drafter)
    if isinstance(backend, TorchBackend):
        return TorchRunner(network, backend, slots, prefix_reuse=capacity.enable_prefix_caching)
    return PagedRunner(network, backend, slots, prefix_reuse=capacity.enable_prefix_caching)
