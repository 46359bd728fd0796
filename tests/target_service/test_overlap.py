"""When a sequence joins a pass: its limit, its caller's wait, a late tree, a slow grammar and the quarantine."""

import time
from threading import Semaphore
from types import SimpleNamespace

import numpy as np
import pytest

from draftwire.engine.sampling.constraints import Constraints
from draftwire.limits import MAX_LEAD, SUSPECT_PASSES
from draftwire.sampling import OpenedSequence, SamplingParams
from draftwire.tree import TokenTree
from draftwire.verification import VerifyOpen
from target_service import quarantine
from target_service.forward_pass import ForwardPass
from tests.support.cluster import eventually, target_load
from tests.support.models import VOCAB
from tests.support.service_calls import Verifying, opening, proposals
from tests.target_service.test_server import GREEDY, PLAIN, PROMPT, START

FOR_EVER = 600_000  # milliseconds


@pytest.fixture(autouse=True)
def long_waits(monkeypatch):
    monkeypatch.setattr("draftwire.wire.target.MAX_WAIT_MS", FOR_EVER)


def chain(tokens, after):
    return proposals({1: TokenTree.chain(tokens)}, {1: START + after})


def assert_all_are_held(call):
    """A new sequence then has its pass to itself."""
    call.tell({99: PLAIN}, limits={99: START})
    assert call.tokens() == {99: GREEDY[:1]}
    call.tell(closed=[99])


def test_a_sequence_runs_only_as_far_as_its_limit(call):
    call.tell({1: PLAIN})
    assert_all_are_held(call)
    call.tell(limits={1: START + 2})
    assert [call.tokens() for _ in range(3)] == [{1: [token]} for token in GREEDY[:3]]
    assert_all_are_held(call)


def test_no_limit_lets_it_run_further_than_the_longest_lead(call):
    call.tell({1: PLAIN}, limits={1: 2**32 - 1})
    assert [call.result().verified.bases for _ in range(MAX_LEAD + 1)][-1] == [START + MAX_LEAD]
    assert_all_are_held(call)


@pytest.mark.parametrize(
    ("late", "verified", "tokens"),
    [
        (GREEDY[1:5], GREEDY[3:5], GREEDY[3:6]),
        ([GREEDY[1] ^ 1, *GREEDY[2:5]], [], GREEDY[3:4]),
        (GREEDY[1:2], [], GREEDY[3:4]),
    ],
    ids=["still fits", "has been left", "is used up"],
)
def test_of_a_late_tree_only_what_follows_the_committed_tokens_is_verified(call, late, verified, tokens):
    call.tell({1: PLAIN}, limits={1: START + 2})
    for _ in range(3):
        call.result()
    call.tell(limits={1: START + 3}, proposals=chain(late, after=1))
    result = call.result()
    assert (result.verified.bases, result.verified.trees.tokens.tolist()) == ([START + 3], verified)
    assert result.tokens == [tokens]


def test_the_latest_tree_waits_for_its_sequences_pass(call):
    call.tell({1: PLAIN}, proposals=chain(GREEDY[:5], after=0))
    call.tell(proposals=chain(GREEDY[:2], after=0))
    assert_all_are_held(call)
    call.tell(limits={1: START})
    assert call.tokens() == {1: GREEDY[:3]}


def test_after_a_rounds_first_pass_it_waits_for_the_next_round(call):
    call.tell({1: PLAIN}, limits={1: START + 20}, round=1, wait_ms=FOR_EVER)
    assert call.result().round == 1
    call.tell(proposals=chain(GREEDY[1:3], after=1))  # which is no round
    call.tell(proposals=chain(GREEDY[1:4], after=1), round=2, wait_ms=FOR_EVER)
    result = call.result()
    assert (result.round, result.tokens) == (2, [GREEDY[1:5]])


def test_when_the_wait_is_over_it_goes_on_without_a_round(call):
    call.tell({1: PLAIN}, limits={1: START + 2}, round=1, wait_ms=50)
    results = [call.result() for _ in range(3)]
    assert [(result.round, *result.tokens[0]) for result in results] == [(1, token) for token in GREEDY[:3]]
    assert results[1].timing.idle_ms >= 50


def test_two_callers_share_a_pass_and_ids_and_one_that_leaves_takes_its_wait_along(call, target):
    with Verifying(target) as waiting:
        waiting.tell({1: PLAIN}, limits={1: START + 1}, round=1, wait_ms=FOR_EVER)
        waiting.result()
        call.tell({1: opening(PROMPT, GREEDY[:4])}, limits={1: START + 5})
        eventually(lambda: target_load(target).open_sequences == 2)
        waiting.tell(round=2, wait_ms=FOR_EVER)
        theirs, ours = waiting.result(), call.result()
        assert (theirs.tokens, ours.tokens) == ([GREEDY[1:2]], [GREEDY[4:5]])
        assert (theirs.round, ours.round, ours.timing.sequences) == (2, 0, 2)
    assert call.tokens() == {1: GREEDY[5:6]}


class SlowGrammar:
    """It allows everything, but each step after its building needs a permit."""

    def __init__(self):
        self.permits = Semaphore(1)

    def allowed(self):
        assert self.permits.acquire(timeout=60)
        return np.ones(VOCAB, bool)

    def commit(self, token):
        pass


def test_a_slow_grammar_holds_up_nobody_and_its_late_result_names_its_own_round(call, monkeypatch):
    grammar, passes, run = SlowGrammar(), [], ForwardPass.run
    monkeypatch.setattr(Constraints, "build", lambda self, opening: grammar)
    monkeypatch.setattr(ForwardPass, "run", lambda self: passes.append(self) or run(self))
    slow = opening(PROMPT, sampling=SamplingParams(temperature=0, regex=".*"))
    call.tell({1: slow}, limits={1: START}, proposals=chain(GREEDY[:2], after=0), round=1)
    eventually(lambda: passes)
    call.tell({2: PLAIN}, limits={2: START}, round=2)
    assert call.tokens() == {2: GREEDY[:1]}
    grammar.permits.release(4)
    late = call.result()
    assert (late.tokens, late.round, late.timing) == ([GREEDY[:3]], 1, None)
    call.tell(limits={1: START + 3})
    assert call.tokens() == {1: GREEDY[3:4]}


SUSPECT = VerifyOpen(OpenedSequence(1, PLAIN), suspect=True)


def test_nothing_else_starts_until_a_suspect_has_had_its_passes(call):
    call.tell({1: SUSPECT, 2: PLAIN}, limits={2: START})
    assert call.receive().admitted == [1]
    call.tell(limits={1: START + SUSPECT_PASSES - 1})
    assert [list(call.tokens()) for _ in range(SUSPECT_PASSES + 1)] == [[1]] * SUSPECT_PASSES + [[2]]


def test_a_suspect_that_is_given_no_limit_makes_way(call, monkeypatch):
    monkeypatch.setattr(quarantine, "_PATIENCE_SECONDS", 0.0)
    call.tell({1: SUSPECT, 2: PLAIN}, limits={2: START})
    assert call.tokens() == {2: GREEDY[:1]}
    assert "not given its limit" in str(call.errors[1])


def test_a_suspects_long_pass_does_not_count_against_it(call, monkeypatch):
    skipped, run = [], ForwardPass.run
    monkeypatch.setattr(quarantine, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + sum(skipped)))
    monkeypatch.setattr(ForwardPass, "run", lambda self: skipped.append(60) or run(self))
    call.tell({1: SUSPECT, 2: PLAIN}, limits={1: START})
    for index in range(SUSPECT_PASSES):
        assert call.tokens() == {1: [GREEDY[index]]}
        call.tell(limits={1: START + index + 1})
