"""Which rows share a pass, and who keeps memory."""

from types import SimpleNamespace

import pytest
import torch

from draftwire.engine import scheduler as scheduling
from draftwire.engine.backends.cpu.cpu_backend import CpuBackend
from draftwire.engine.runner import Segment
from draftwire.engine.scheduler import Scheduler, Work, run_whole
from tests.support.models import TARGET, load_runner


@pytest.fixture
def world(monkeypatch):
    """A scheduler with 256 slots, on a clock by which each pass takes 0.1 seconds."""
    runner = load_runner(TARGET, CpuBackend(torch.float32), slots=256)
    world = SimpleNamespace(now=1.0, passes=[], scheduler=Scheduler(runner, max_sequences=8, max_rows=64))
    real_run = runner.run

    def run(segments):
        world.now += 0.1
        world.passes.append({segment.sequence: segment.rows for segment in segments})
        return real_run(segments)

    def add(sequence, rows, slots=16):
        work = Work(sequence, run_whole(Segment(sequence, [1] * rows, outputs=1)), slots, tuple)
        world.scheduler.add(work)
        return work.result

    def step():
        world.scheduler.admit()
        world.scheduler.step()
        return world.passes[-1]

    runner.run, world.add, world.step = run, add, step
    monkeypatch.setattr(scheduling, "time", SimpleNamespace(monotonic=lambda: world.now))
    return world


def test_a_long_prompt_takes_whole_passes_alone_and_small_bites_beside_a_stream(world):
    world.add(1, 200, slots=200)
    assert world.step() == {1: 64}
    for _ in range(3):
        answer = world.add(0, 1)
        assert world.step() == {0: 1, 1: 8}
        assert answer.done()
    assert world.step() == {1: 8}  # the stream is only between two rounds
    world.scheduler.remove(0)
    assert world.step() == {1: 64}


def test_a_pass_waits_for_a_stream_that_comes_back_quickly_and_not_for_a_slow_one(world):
    for turnaround, waits in ((0.01, True), (0.3, False)):
        world.add(0, 1)
        world.step()
        world.now += turnaround
        world.add(0, 1)
        world.step()
        world.add(1, 1)  # out of step with it
        assert (0 < world.scheduler.patience() <= 0.0501) == waits
        world.add(0, 1)
        assert world.scheduler.patience() == 0
        assert world.step() == {0: 1, 1: 1}
        world.scheduler.remove(1)


def test_an_older_sequence_takes_a_younger_ones_memory_and_a_younger_waits(world):
    world.add(0, 1, slots=128), world.add(1, 1, slots=128)
    world.step()
    younger = world.add(1, 1, slots=144)
    world.scheduler.admit()
    assert not world.scheduler.has_running
    world.add(0, 1, slots=144)
    assert world.step() == {0: 1}
    assert world.scheduler.load(2).preemptions == 1 and not younger.done()
    world.now += 3  # the older one's client has stalled
    assert world.step() == {1: 1}
