"""Drafting during verification, against the serial loop."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.link import link
from orchestrator.streams.draft_connection import DraftConnection
from target_service import verification
from tests.support.cluster import drafter_load, eventually, is_empty, read_trace
from tests.support.models import FIXTURES, TARGET

REQUEST = {"seed": 3, "max_tokens": 48, "ignore_eos": True}
SHAPES = [{"num_speculative_tokens": 3}, {"speculative_token_tree": "[[0], [1], [0, 0], [0, 1], [1, 0]]"}]


@pytest.fixture
def slow_target(monkeypatch):
    """It ends a pass only when the drafter has sent something ahead, or evidently has nothing to send."""
    walk, work_ahead, receive = verification.walk, DraftConnection.work_ahead, DraftConnection._receive
    answered = threading.Event()
    answered.set()

    def patient_walk(*arguments):
        answered.wait(1)
        answered.set()
        return walk(*arguments)

    monkeypatch.setattr(verification, "walk", patient_walk)
    monkeypatch.setattr(DraftConnection, "work_ahead", lambda *arguments: answered.clear() or work_ahead(*arguments))
    monkeypatch.setattr(DraftConnection, "_receive", lambda *arguments: receive(*arguments) or answered.set())


def rounds(cluster, path, drafter, prompt="Hello", options=REQUEST, **flags):
    tokens = cluster.client(drafter=drafter, trace=str(path), **flags).complete(prompt, **options).token_ids
    trace = read_trace(path)
    trees = [(line["committed"], line["tokens"], line["parents"]) for line in trace]
    return tokens, trees, sum(line["drafted_ahead"] for line in trace)


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.8, "frequency_penalty": 0.5}])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_round_verifies_the_tree_that_the_serial_loop_does(cluster, tmp_path, slow_target, shape, sampling):
    drafter, options = cluster.drafter(quantization="int4"), REQUEST | sampling
    *serial, none = rounds(cluster, tmp_path / "serial", drafter, options=options, **shape)
    *ahead, hits = rounds(cluster, tmp_path / "ahead", drafter, options=options, draft_ahead=True, **shape)
    assert ahead == serial
    assert none == 0 < hits < len(serial[1])
    eventually(lambda: is_empty(drafter_load(drafter)))


@pytest.mark.parametrize("model", [TARGET, "suffix"])
def test_a_drafter_that_knows_the_outcome_is_seldom_waited_for(cluster, tmp_path, slow_target, model):
    drafter, options = cluster.drafter(model), {**REQUEST, "logit_bias": {65: 100}}
    *serial, _ = rounds(cluster, tmp_path / "serial", drafter, "AAAAAAAA", options, **SHAPES[0])
    *ahead, hits = rounds(cluster, tmp_path / "ahead", drafter, "AAAAAAAA", options, draft_ahead=True, **SHAPES[0])
    assert ahead == serial and hits > len(serial[1]) / 2


def test_a_head_is_not_asked_to(cluster, tmp_path):
    head = cluster.drafter(str(FIXTURES / "speculators-eagle3-a"), target_model=TARGET)
    _, trees, hits = rounds(cluster, tmp_path / "trace", head, draft_ahead=True, **SHAPES[0])
    assert hits == 0 and len(trees[1][1]) == 3


@pytest.mark.parametrize("flags", [{}, {"draft_ahead": True}, {"draft_ahead": True, **SHAPES[0]}])
@pytest.mark.parametrize("round_trip_ms", [0, 10])
def test_replies_that_cross_on_the_link_change_no_token(cluster, round_trip_ms, flags):
    def ids(client):
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda n: client.complete(f"Prompt {n}", seed=n, max_tokens=30).token_ids, range(8)))

    with link(cluster.drafter(quantization="int4").address, round_trip_ms) as address:
        assert ids(cluster.client(drafter=address, **flags)) == ids(cluster.client())
        cluster.end_test()
