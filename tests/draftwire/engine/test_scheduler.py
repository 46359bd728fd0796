"""How many rows a prompt gets in a pass, and who keeps memory."""

from types import SimpleNamespace

import pytest
import torch

from draftwire.engine import scheduler as scheduling
from draftwire.engine.backends.cpu.cpu_backend import CpuBackend
from draftwire.engine.scheduler import CachedSequence, Scheduler
from tests.support.models import TARGET, load_runner


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=10.0, tick=0.0)

    def monotonic():
        clock.now += clock.tick
        return clock.now

    monkeypatch.setattr(scheduling, "time", SimpleNamespace(monotonic=monotonic))
    return clock


def with_two_sequences(max_rows=64, slots=16):
    """A scheduler with 256 slots, and an older and a younger sequence that each hold some."""
    scheduler = Scheduler(load_runner(TARGET, CpuBackend(torch.float32), slots=256), 8, max_rows)
    sequences = [CachedSequence(), CachedSequence()]
    assert scheduler.reserve(sequences, [slots, slots]) == sequences
    return scheduler, *sequences


def test_a_long_prompt_takes_small_bites_beside_a_stream_and_whole_passes_alone(clock):
    scheduler, stream, _ = with_two_sequences()
    assert scheduler.share_prefill([200], decode_rows=1) == [8]
    assert scheduler.share_prefill([200], decode_rows=0) == [8]  # the stream is only between two rounds
    scheduler.release(stream)
    assert scheduler.share_prefill([200], decode_rows=0) == [64]
    assert scheduler.share_prefill([20, 200, 30], decode_rows=0) == [20, 44, 0]


@pytest.mark.parametrize(
    ("pass_ms", "least", "most"),
    [(lambda rows: max(100, 18 * rows), 8, 16), (lambda rows: 8 + 0.04 * max(rows - 64, 0), 400, 512)],
    ids=["cpu", "gpu"],
)
def test_a_prompt_gets_the_rows_that_make_a_pass_three_times_as_long(clock, pass_ms, least, most):
    scheduler, *_ = with_two_sequences(max_rows=2048)
    scheduler.observe(pass_ms(2) / 1e3)
    for _ in range(20):
        (rows,) = scheduler.share_prefill([9999], decode_rows=2)
        scheduler.observe(pass_ms(2 + rows) / 1e3, rows)
    assert least <= rows <= most


def test_the_short_end_of_a_prompt_does_not_shrink_the_next_ones_share(clock):
    scheduler, *_ = with_two_sequences(max_rows=2048)
    scheduler.observe(0.008)
    scheduler.observe(0.008, prefill_rows=20)
    assert scheduler.share_prefill([9999], decode_rows=2) == [256]


def test_a_lone_prompt_gets_fewer_rows_where_its_depth_would_keep_a_newcomer_waiting(clock):
    scheduler, stream, _ = with_two_sequences(max_rows=256)
    scheduler.release(stream)
    scheduler.observe(0.01)
    scheduler.observe(2.0, prefill_rows=256)
    assert scheduler.share_prefill([9999], decode_rows=0) == [64]
    scheduler.observe(0.1, prefill_rows=64)
    assert scheduler.share_prefill([9999], decode_rows=0) == [256]


def test_an_older_sequence_takes_a_younger_ones_memory_and_a_younger_waits(clock):
    scheduler, older, younger = with_two_sequences(slots=128)
    assert scheduler.reserve([younger], [144]) == []
    assert scheduler.reserve([older, younger], [144, 144]) == [older]
    assert (scheduler.load().preemptions, scheduler.load().waiting_sequences) == (1, 1)
    clock.now += 3  # the older one's client has stalled
    assert scheduler.reserve([younger], [144]) == [younger]
    scheduler.release(younger)
    assert scheduler.load().free_cache_tokens == 256


def test_a_stall_while_a_pass_is_gathered_costs_none_of_its_sequences_their_cache(clock):
    scheduler, older, younger = with_two_sequences(slots=128)
    clock.tick = 3.0
    assert scheduler.reserve([older, younger], [128, 144]) == [older]
    assert older.reserved == younger.reserved == 128
