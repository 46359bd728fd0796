"""The paged runner for a network on any back end, with as much cache as the flags allow."""

from collections.abc import Callable

from draftwire.engine.backends.devices import cache_slots
from draftwire.engine.backends.torch.static_backend import StaticBackend
from draftwire.engine.backends.torch.torch_backend import TorchBackend
from draftwire.engine.models.layers.layout import PAGE
from draftwire.engine.models.layers.ops import Backend
from draftwire.engine.models.network import Network
from draftwire.engine.runners.paged import PagedRunner
from draftwire.engine.runners.recurrent_states import state_bytes
from draftwire.engine.runners.static_runner import StaticRunner
from draftwire.engine.runners.torch_runner import TorchRunner
from draftwire.process.options import CapacityOptions, DeviceOptions

_STATES_SHARE = 0.5  # of the cache's memory, at most
_STORED_STATES = 3  # for each sequence that may run


def paged_slots(
    network: Network, backend: Backend, device: DeviceOptions, capacity: CapacityOptions, longest: int, *, drafter: bool
) -> int:
    """What the memory budget allows, and no more than the most sequences could fill."""
    shape = network.cache_shape
    states = state_count(network, backend, device, capacity, drafter=drafter)
    taken = states * state_bytes(shape.recurrent) if shape.recurrent else 0
    affordable = cache_slots(device, backend.device, backend.slot_bytes(shape), PAGE, drafter=drafter, taken=taken)
    return min(affordable // PAGE * PAGE, capacity.max_num_seqs * (longest + PAGE))


def state_count(
    network: Network, backend: Backend, device: DeviceOptions, capacity: CapacityOptions, *, drafter: bool
) -> int:
    """How many recurrent states the budget gives room to, for sequences and for the prefix cache."""
    recurrent = network.cache_shape.recurrent
    if not recurrent:
        return 0
    affordable = cache_slots(device, backend.device, state_bytes(recurrent), 0, drafter=drafter)
    wanted = capacity.max_num_seqs * (1 + _STORED_STATES * capacity.enable_prefix_caching)
    return max(min(int(affordable * _STATES_SHARE), wanted), 1)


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
    states = state_count(network, backend, device, capacity, drafter=drafter)
    return runner_type(backend)(network, backend, slots, prefix_reuse=capacity.enable_prefix_caching, states=states)


def runner_type(backend: Backend) -> Callable[..., PagedRunner]:
    if backend.name == "triton":  # by name, since most installations cannot import it
        from draftwire.engine.runners.triton_runner import TritonRunner

        return TritonRunner
    if isinstance(backend, StaticBackend):
        return StaticRunner
    return TorchRunner if isinstance(backend, TorchBackend) else PagedRunner
