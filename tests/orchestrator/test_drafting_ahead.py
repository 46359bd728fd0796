"""Drafting during verification, against the serial loop."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest

from benchmarks.link import link
from orchestrator.planning.pass_costs import RowCosts
from orchestrator.rounds.loop import RoundLoop
from orchestrator.rounds.propose_stream import ProposeStream
from target_service import target as target_module
from target_service.forward_pass import ForwardPass
from tests.support.cluster import drafter_load, eventually, is_empty, read_trace
from tests.support.models import FIXTURES, TARGET

REQUEST = {"seed": 3, "max_tokens": 32, "ignore_eos": True}
SHAPES = [{"num_speculative_tokens": 3}, {"speculative_token_tree": "[[0], [1], [0, 0], [0, 1], [1, 0]]"}]


@pytest.fixture
def slow_target(cluster, monkeypatch):
    """It ends a pass only when the orchestrator has the last one's tokens, and whatever it then asked for is here."""
    run, propose, receive = ForwardPass.run, RoundLoop._propose, target_module.Target.receive
    settled, rounds_received = {}, {}  # by sequence, and by caller

    def propose_and_note(self):
        propose(self)
        for each in self._table.all():
            if not each.draft.owed_since and not each.draft.relay:
                settled[each.id] = len(each.tokens), self._target.round

    def receive_and_note(self, caller, request):
        receive(self, caller, request)
        if request.round:
            rounds_received[caller] = request.round

    def is_settled(sequence):
        return settled.get(sequence.id) == (len(sequence.tokens), rounds_received.get(sequence.caller, 0))

    def patient_run(self):
        eventually(lambda: all(is_settled(sequence) for sequence in self.sequences if sequence.passes))
        run(self)

    monkeypatch.setattr(ForwardPass, "run", patient_run)
    monkeypatch.setattr(RoundLoop, "_propose", propose_and_note)
    monkeypatch.setattr(target_module.Target, "receive", receive_and_note)
    monkeypatch.setattr(target_module, "_measure_passes", lambda *arguments: ((1, 200.0), (256, 210.0)))
    monkeypatch.setattr(RowCosts, "observe", lambda *arguments: None)  # or the plans would follow this machine's speed
    return cluster.target(private=True)


def rounds(cluster, target, path, drafter, prompt="Hello", options=REQUEST, **flags):
    """The tokens, the size of each tree that was verified, and how many of those were drafted ahead."""
    tokens = cluster.client(target, drafter, trace=str(path), **flags).complete(prompt, **options).token_ids
    trace = read_trace(path)
    return tokens, [len(line["tokens"]) for line in trace], sum(line["drafted_ahead"] for line in trace)


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.8, "frequency_penalty": 0.5}])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_tokens_are_the_serial_loops_and_a_shape_is_a_bound(cluster, tmp_path, slow_target, shape, sampling):
    drafter, options = cluster.drafter(quantization="int4"), REQUEST | sampling
    expected, serial_sizes, none = rounds(cluster, slow_target, tmp_path / "serial", drafter, options=options, **shape)
    tokens, sizes, hits = rounds(
        cluster, slow_target, tmp_path / "ahead", drafter, options=options, draft_ahead=True, **shape
    )
    assert tokens == expected
    # A tree that reaches the target before the pass that it was meant to follow is verified whole.
    assert none == 0 < hits and sum(size > max(serial_sizes) for size in sizes) < len(sizes) / 3
    eventually(lambda: is_empty(drafter_load(drafter)))


@pytest.mark.parametrize("model", [TARGET, "suffix"])
def test_a_drafter_that_knows_the_outcome_has_a_tree_ready_for_most_passes(cluster, tmp_path, slow_target, model):
    drafter, options = cluster.drafter(model), {**REQUEST, "logit_bias": {65: 100}}
    tokens, sizes, hits = rounds(
        cluster, slow_target, tmp_path / "ahead", drafter, "A" * 8, options, draft_ahead=True, **SHAPES[0]
    )
    assert tokens == [65] * 32 and hits > len(sizes) / 2


def test_a_head_is_not_asked_during_a_pass_that_verifies_its_tree(cluster, tmp_path, slow_target):
    head, options = cluster.drafter(str(FIXTURES / "speculators-eagle3-a"), target_model=TARGET), {"max_tokens": 8}
    asked, ask = [], ProposeStream.ask

    def noted(self, sequences, budget, verifying):
        asked.append(verifying.ahead_of([sequences[0].id], [sequences[0].tokens]).nodes)
        ask(self, sequences, budget, verifying)

    with patch.object(ProposeStream, "ask", noted):
        tokens, *_ = rounds(cluster, slow_target, tmp_path / "trace", head, options=REQUEST | options, draft_ahead=True)
    assert tokens == cluster.client().complete("Hello", **REQUEST | options).token_ids
    assert asked and not any(asked)


@pytest.mark.parametrize("flags", [{}, {"draft_ahead": True}, {"draft_ahead": True, **SHAPES[0]}])
@pytest.mark.parametrize("round_trip_ms", [0, 10])
def test_replies_that_cross_on_the_link_change_no_token(cluster, round_trip_ms, flags):
    def ids(client):
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda n: client.complete(f"Prompt {n}", seed=n, max_tokens=30).token_ids, range(8)))

    with link(cluster.drafter(quantization="int4").address, round_trip_ms) as address:
        assert ids(cluster.client(drafter=address, **flags)) == ids(cluster.client())
        cluster.end_test()
