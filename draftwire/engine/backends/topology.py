"""The cores and NUMA nodes that this process may run on, as Linux describes them."""

import os
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_PROCESSORS = Path("/sys/devices/system/cpu")
_LEAST_THREADS_A_NODE = 2  # with fewer, replicas that share a host would all crowd onto the same few nodes


def physical_cores() -> int:
    """Two hardware threads of one core share its arithmetic units, so they count once."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    return len({_core_of(processor) for processor in os.sched_getaffinity(0)})


def nodes_of_threads(threads: int) -> list[frozenset[int]]:
    """For each thread, the processors of its NUMA node. Empty where the system may as well choose.

    Neighbours share a node, and the nodes get threads in proportion to the processors that they have for this process.
    """
    if not hasattr(os, "sched_getaffinity"):
        return []
    nodes: dict[str, set[int]] = {}
    for processor in sorted(os.sched_getaffinity(0)):
        nodes.setdefault(_node_of(processor), set()).add(processor)
    if len(nodes) < 2 or threads < _LEAST_THREADS_A_NODE * len(nodes):
        return []
    places = [frozenset(node) for node in nodes.values() for _ in node]
    return [places[thread * len(places) // threads] for thread in range(threads)]


@contextmanager
def running_on(processors: Set[int]) -> Iterator[None]:
    """Move the calling thread there for a while. This is only for speed, so a system that refuses is no error."""
    before = os.sched_getaffinity(0)
    with suppress(OSError):
        os.sched_setaffinity(0, processors)
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setaffinity(0, before)


def _core_of(processor: int) -> str:
    try:
        return (_PROCESSORS / f"cpu{processor}/topology/thread_siblings_list").read_text()
    except OSError:  # some sandboxes show no topology
        return str(processor)


def _node_of(processor: int) -> str:
    return next((link.name for link in _PROCESSORS.glob(f"cpu{processor}/node[0-9]*")), "")
