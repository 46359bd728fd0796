"""The Draft service, over gRPC: batches, callers, drafting ahead, prompts' states and bad input."""

import math
import random
from dataclasses import replace

import grpc
import pytest

from draft_service.drafters.draft_model import ModelDrafter
from draft_service.tree.calibration import Calibration
from draftwire.hidden_states import HiddenStates
from draftwire.proposal import Budget
from draftwire.sampling import SamplingParams
from draftwire.tree import TokenTree
from draftwire.v1 import draft_pb2 as pb
from draftwire.wire import common
from tests.support.cluster import drafter_load, eventually, is_empty
from tests.support.models import FIXTURES, TARGET, VOCAB
from tests.support.service_calls import Proposing, opening
from tests.support.trees import paths_of

PROMPT = list(b"Hello there")
CHAIN = Budget.chain(4)
HEADS = ["speculators-eagle3-a", "speculators-peagle", "speculators-dflash", "dspark-rnn", "medusa-vllm"]
BUDGETS = [
    Budget.chain(1),
    Budget.chain(20),
    Budget.fixed([[0], [1], [2], [0, 0], [1, 0], [1, 1], [1, 1, 0]]),
    Budget(),
    Budget(24, 6, 3, min_chance=0.02),
    Budget(5, 4, 2, min_chance=0.01, suffix_matches=True),
]


def serve(cluster, name=TARGET):
    if name in HEADS:
        return cluster.drafter(str(FIXTURES / name), target_model=TARGET)
    return cluster.drafter(name)


@pytest.fixture
def call(cluster):
    with Proposing(drafter := serve(cluster)) as call:
        yield call
    eventually(lambda: is_empty(drafter_load(drafter)))


@pytest.mark.parametrize("name", [TARGET, "suffix", *HEADS], ids=lambda name: name.rpartition("/")[2])
def test_in_a_batch_of_mixed_budgets_each_sequence_gets_the_tree_that_it_gets_alone(cluster, monkeypatch, name):
    monkeypatch.setattr(Calibration, "observe", lambda *arguments: None)  # all sequences share what it learns

    def two_rounds(sequences):
        with Proposing(serve(cluster, name)) as call:
            budgets = {sequence: BUDGETS[sequence] for sequence in sequences}
            for sequence in sequences:
                sampling = SamplingParams(sequence % 2 / 2, seed=sequence, frequency_penalty=sequence % 3 / 2)
                call.open(sequence, opening(random.Random(sequence).choices(b"abc", k=9 + sequence), sampling=sampling))
                call.commit(sequence, list(b"a"))
            first = call.ask(budgets)
            for sequence, tree in first.items():
                call.commit(sequence, [*tree.tokens[:1], *b"b"])
            second = call.ask(budgets)
        return {sequence: (first[sequence], second[sequence]) for sequence in sequences}

    together = two_rounds(range(len(BUDGETS)))
    assert together == {sequence: two_rounds([sequence])[sequence] for sequence in together}
    assert [any(trees) for trees in together.values()] == list(map(bool, BUDGETS))


def test_two_callers_may_use_the_same_ids_and_leave_apart(cluster, call):
    call.open(1, opening(PROMPT))
    with Proposing(serve(cluster)) as other:
        other.open(1, opening(b"Goodbye"))
        other.open(2, opening(PROMPT))
        theirs = other.ask({1: CHAIN, 2: CHAIN})
        ours = call.ask({1: CHAIN})[1]
        assert ours == theirs[2] != theirs[1]
    eventually(lambda: drafter_load(serve(cluster)).open_sequences == 1)
    call.commit(1, ours.tokens[:2])
    assert call.ask({1: CHAIN})[1].tokens[:2] == ours.tokens[2:]


def test_a_tree_drafted_ahead_goes_on_from_each_outcome_as_the_next_round_would(call):
    call.open(0, opening(PROMPT))
    running = TokenTree.chain(call.ask({0: Budget.chain(2)})[0].tokens)
    call.open(1, opening(PROMPT))
    paths = paths_of(call.ask({1: Budget(30, 4, 2)}, verifying={1: running})[1])

    def beyond_the_pass(path):
        return len(path) - len(running.follow(path)) - 1

    leaves = set(paths) - {path[:-1] for path in paths}
    assert all(beyond_the_pass(leaf) > 0 for leaf in leaves)
    outcomes = [path for path in paths if beyond_the_pass(path) == 0]
    assert len(outcomes) > 2 and any(outcome[:-1] == running.tokens for outcome in outcomes)
    for sequence, outcome in enumerate(outcomes, 2):
        call.open(sequence, opening(PROMPT, outcome))
        assert (*outcome, *call.ask({sequence: Budget.chain(1)})[sequence].tokens) in paths


def test_suffix_matches_reach_beyond_the_running_pass(cluster):
    with Proposing(serve(cluster, "suffix")) as call:
        call.open(1, opening(b"abcdefghij abc"))
        call.open(2, opening(b"abcdefghij abc"))
        verifying = {1: TokenTree.chain(b"de"), 2: TokenTree.chain(b"defgh")}
        trees = call.ask(dict.fromkeys(verifying, Budget(6, 6, min_chance=0.01)), verifying)
    assert (bytes(trees[1].tokens), bytes(trees[2].tokens)) == (b"defghi", b"")


def test_a_prompts_states_may_come_on_a_call_of_their_own_even_before_the_opening(cluster):
    def tree(scope, put=(), sent=((39, 40),)):
        with Proposing(serve(cluster, HEADS[0])) as call:
            call.open(scope, opening(range(40), cache_salt=bytes([scope])))
            states = [common.encode_states(scope, call.states(scope, *span)) for span in put]
            parts = [pb.PutPromptStatesRequest(hidden_states=each) for each in states]
            putting = call.stub.PutPromptStates.future(iter(parts), timeout=60)
            call.flush()
            putting.result()
            call.commit(scope, [40], sent)
            return call.ask({scope: CHAIN})[scope].chances

    whole = tree(1, sent=[(0, 40)])
    assert tree(2, put=[(0, 20), (20, 39)]) == whole
    assert tree(3) != whole  # nor has it found the other scopes' cache


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"opening": opening(PROMPT, sampling=SamplingParams(top_p=math.nan))}, "top_p"),
        ({"opening": opening(PROMPT, stop=range(2000))}, "the limit is 1024"),
        ({"opening": opening(PROMPT, max_length=len(PROMPT) + 1), "tokens": [1, 2]}, "past max_length"),
        ({"tokens": [VOCAB]}, "outside the vocabulary"),
        ({"budget": Budget.chain(9999)}, "limited to 256"),
        ({"budget": replace(CHAIN, min_chance=math.nan)}, "from 0 to 1"),
        ({"budget": replace(CHAIN, free_ms=math.nan)}, "at least 0"),
        ({"budget": Budget.fixed([[0, 1]])}, "without [0]"),
        ({"states": HiddenStates(0, (1, 1, 32), "float32", bytes(128))}, "no hidden states"),
        ({"verifying": {1: TokenTree((1,), (0,)), 2: TokenTree.chain([1])}}, "not -1 or an earlier node"),
    ],
)
def test_what_is_wrong_with_one_sequence_ends_it_alone(call, wrong, cause):
    call.open(1, wrong.get("opening", opening(PROMPT)))
    call.open(2, opening(PROMPT))
    call.commit(1, wrong.get("tokens", []))
    if "states" in wrong:
        call.next.hidden_states.append((1, wrong["states"]))
    trees = call.ask({1: wrong.get("budget", CHAIN), 2: CHAIN}, wrong.get("verifying"))
    assert list(trees) == [2] and trees[2]
    assert call.errors[1].status == "INVALID_ARGUMENT" and cause in str(call.errors[1])


@pytest.mark.parametrize(
    ("states", "cause"),
    [
        (HiddenStates(0, (), "float32", b""), "have shape"),
        (HiddenStates(0, (1, 3, 32, 1, 1), "float32", bytes(384)), "have shape"),
        (HiddenStates(0, (1, 3, 32), "float32", bytes(3)), "3 bytes"),
        (HiddenStates(999, (1, 3, 32), "float32", bytes(384)), "past max_length"),
    ],
)
def test_malformed_states_end_their_sequence_alone(cluster, states, cause):
    with Proposing(serve(cluster, HEADS[0])) as call:
        call.open(1, opening(PROMPT))
        call.open(2, opening(PROMPT))
        call.next.hidden_states.append((1, states))
        call.commit(2, [1])
        assert list(call.ask({1: CHAIN, 2: CHAIN})) == [2]
        assert cause in str(call.errors[1])


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (pb.ProposeRequest(), "holds nothing"),
        (pb.ProposeRequest(advanced=[1], token_counts=[2], tokens=[1]), "the counts do not fit"),
        (pb.ProposeRequest(advanced=[1, 1], token_counts=[1, 1], tokens=[1, 2]), "twice"),
        (pb.ProposeRequest(opened=[{"sequence": {"sequence": 1}}]), "open already"),
    ],
)
def test_a_message_that_cannot_be_taken_apart_ends_its_stream_even_as_a_reply_leaves(call, message, cause):
    call.open(1, opening(PROMPT))
    call.flush()
    call.send(pb.ProposeRequest(asks=[{"sequences": [1]}]))
    call.send(message)
    with pytest.raises(grpc.RpcError, match=cause) as caught:
        call.error(1)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_failed_pass_ends_its_sequences_and_the_service_goes_on(call, monkeypatch):
    with monkeypatch.context() as patches:
        patches.setattr(ModelDrafter, "grow_from", lambda *arguments: 1 / 0)
        call.open(1, opening(PROMPT))
        assert not call.ask({1: CHAIN})
    call.open(2, opening(PROMPT))
    assert len(call.ask({2: CHAIN})[2]) == 4
