"""The hidden states that a head reads, on their way from the target."""

import asyncio
from collections import defaultdict

import pytest

from draft_service.proposer import Proposer
from draft_service.server import DraftServicer
from orchestrator.rounds import drafters, prompt_states
from target_service.server import TargetServicer
from tests.faults.streams import Stream, seeded_request
from tests.support.cluster import drafter_load, eventually, is_empty, target_load
from tests.support.models import FIXTURES, TARGET


def start_head(cluster, **flags):
    return cluster.drafter(str(FIXTURES / "speculators-eagle3-a"), target_model=TARGET, **flags)


@pytest.fixture
def positions(monkeypatch):
    """By sequence, those whose states have reached a drafter."""
    seen, receive = defaultdict(list), Proposer._receive_states

    def noted(self, caller, id, states):
        seen[id] += range(states.start, states.end)
        receive(self, caller, id, states)

    monkeypatch.setattr(Proposer, "_receive_states", noted)
    return seen


def test_a_prompts_states_reach_the_head_in_order_on_connections_of_their_own(cluster, monkeypatch, positions):
    peers = {}

    def note_peer(servicer, name):
        method = getattr(servicer, name)

        async def noted(self, request, context):
            peers[name] = context.peer()
            return await method(self, request, context)

        monkeypatch.setattr(servicer, name, noted)

    for name in ("Verify", "GetPromptStates"):
        note_peer(TargetServicer, name)
    for name in ("Propose", "PutPromptStates"):
        note_peer(DraftServicer, name)
    monkeypatch.setattr(prompt_states, "_GRACE_SECONDS", 300)
    target = cluster.target(private=True, max_num_batched_tokens=32)
    client = cluster.client(target, start_head(cluster, private=True), num_speculative_tokens=2)
    Stream(client, seeded_request(1, 200, 10)).wait()
    (seen,) = positions.values()
    assert len(seen) > 200 and seen == list(range(len(seen)))
    assert len(set(peers.values())) == 4


@pytest.fixture
def unread(monkeypatch):
    """The calls in which a drafter is being sent a prompt's states, none of which it ever reads."""
    calls = []

    async def never_read(self, requests, context):
        calls.append(context)
        try:
            await asyncio.Future()
        finally:
            calls.remove(context)

    monkeypatch.setattr(DraftServicer, "PutPromptStates", never_read)
    return calls


@pytest.mark.parametrize("flags", [{}, {"num_speculative_tokens": 2, "draft_timeout": 0.05}], ids=str)
def test_no_token_waits_for_states_that_do_not_get_through(cluster, monkeypatch, brake, unread, flags):
    monkeypatch.setattr(prompt_states, "_GRACE_SECONDS", 300)
    head = start_head(cluster, private=True)
    stream = Stream(cluster.client(drafter=head, **flags), seeded_request(2, 12, 100))
    eventually(lambda: unread and len(stream.tokens) > 10)
    brake.release()
    stream.assert_undisturbed(cluster.client())
    eventually(lambda: not unread and is_empty(target_load(cluster.target())) and is_empty(drafter_load(head)))


def test_a_head_drafts_without_a_prompt_whose_states_are_too_slow(cluster, monkeypatch, unread):
    monkeypatch.setattr(prompt_states, "_GRACE_SECONDS", 0.05)
    client = cluster.client(drafter=start_head(cluster, private=True), num_speculative_tokens=2)
    stream = Stream(client, seeded_request(3, 200, 20))
    stream.assert_undisturbed(cluster.client())
    assert stream.chunks[-1].finish.acceptance.drafts > 10


def test_a_draft_model_that_takes_over_from_a_head_is_sent_no_states(cluster, brake, monkeypatch, caplog):
    monkeypatch.setattr(drafters, "_RETRY_SECONDS", 0)
    head, model = start_head(cluster, private=True), cluster.drafter(private=True)
    stream = Stream(cluster.client(drafter=[head, model], num_speculative_tokens=2), seeded_request(4, 8, 90))
    eventually(lambda: stream.chunks and drafter_load(head).open_sequences)
    head.stop()
    brake.release()
    assert stream.wait().chunks[-1].finish.acceptance.accepted_tokens > 30
    assert f"lost drafter {model.address}" not in caplog.text
