"""Cores and NUMA nodes, on a made-up host: 2 nodes of 4 cores, where processors i and i + 8 share a core."""

import os
from contextlib import contextmanager

import psutil
import pytest
import torch

from draftwire.engine.backends import topology
from draftwire.engine.backends.cpu import cpu_backend, cpu_memory
from draftwire.engine.backends.cpu.cpu_memory import WeightArena
from draftwire.engine.runner import Segment
from tests.support.models import TARGET, load_runner, start_sequence

pytestmark = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux describes its topology so")

MIB = 1 << 20
FIRST, SECOND = frozenset({0, 1, 2, 3, 8, 9, 10, 11}), frozenset({4, 5, 6, 7, 12, 13, 14, 15})


@pytest.fixture
def allow(tmp_path, monkeypatch):
    for processor in range(16):
        folder, core = tmp_path / f"cpu{processor}", processor % 8
        (folder / "topology").mkdir(parents=True)
        (folder / "topology/thread_siblings_list").write_text(f"{core},{core + 8}\n")
        (folder / f"node{core // 4}").mkdir()
    monkeypatch.setattr(topology, "_PROCESSORS", tmp_path)
    return lambda processors: monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(processors))


@pytest.mark.parametrize(
    ("processors", "cores"), [(range(16), 8), ([0, 1, 8, 9], 2), ([0, 1, 2, 3], 4), ([20, 21, 22], 3)]
)
def test_two_threads_of_a_core_count_once(allow, processors, cores):
    allow(processors)
    assert topology.physical_cores() == cores


@pytest.mark.parametrize(
    ("processors", "threads", "nodes"),
    [
        (range(16), 8, [FIRST] * 4 + [SECOND] * 4),
        ([0, 1, 2, 3, 4, 5], 6, [{0, 1, 2, 3}] * 4 + [{4, 5}] * 2),
        (FIRST, 4, []),
        (range(16), 3, []),
    ],
)
def test_threads_are_spread_as_the_allowed_processors_are(allow, processors, threads, nodes):
    allow(processors)
    assert topology.nodes_of_threads(threads) == nodes


def test_a_large_matrix_is_divided_as_its_strips_are_and_small_ones_take_turns(monkeypatch):
    visited = []

    @contextmanager
    def note(node):
        visited.append(node)
        yield

    monkeypatch.setattr(cpu_memory, "running_on", note)
    arena = WeightArena([FIRST, FIRST, FIRST, SECOND])
    taken = [arena.take(size).fill_(1) for size in (16 * MIB, *[MIB] * 6)]
    assert visited == [FIRST] * 6 + [SECOND] * 2 + [FIRST, SECOND, FIRST]
    assert all(each.all() for each in taken)


def test_workers_are_bound_to_their_nodes_and_give_the_same_bits(monkeypatch):
    def logits(runner):
        return runner.run([Segment(start_sequence(runner), range(40), outputs=40)]).logits

    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    allowed = os.sched_getaffinity(0)
    if len(allowed) < 2:
        pytest.skip("this needs two processors")
    expected = logits(load_runner(TARGET, cpu_backend.CpuBackend(torch.float32)))
    low, high = frozenset({min(allowed)}), frozenset({max(allowed)})
    monkeypatch.setattr(cpu_backend, "nodes_of_threads", lambda threads: [low, low, high, high])
    before = threads()
    backend = cpu_backend.CpuBackend(torch.float32, threads=4)
    bound = [os.sched_getaffinity(thread) for thread in threads() - before]
    assert (bound.count(low), bound.count(high)) == (1, 2)
    assert torch.equal(logits(load_runner(TARGET, backend)), expected)
    assert os.sched_getaffinity(0) == allowed
