from itertools import count

import pytest

from draft_service.tree import matches
from draft_service.tree.matches import OutputStore
from draftwire.proposal import Budget
from tests.support.service_calls import Proposing, opening

IDS = count()


@pytest.fixture
def call(cluster):
    with Proposing(cluster.drafter("suffix")) as call:
        yield call


@pytest.fixture
def storing(cluster):
    with Proposing(cluster.drafter("suffix", private=True, suffix_store_tokens=30)) as call:
        yield call


def propose(call, prompt, budget, output=b"", **fields):
    call.open(sequence := next(IDS), opening(prompt, **fields))
    call.commit(sequence, list(output))
    return call.ask({sequence: budget})[sequence]


def chain(call, prompt, output=b"", **fields):
    return bytes(propose(call, prompt, Budget.chain(6), output, **fields).tokens)


def remember(call, output, scope=b""):
    call.open(sequence := next(IDS), opening(b"secret prompt", cache_salt=scope))
    call.commit(sequence, list(output))
    call.next.closed.append(sequence)
    call.flush()


def test_the_longest_match_beats_more_recent_and_more_frequent_ones(call):
    assert chain(call, b"the quick brown fox; crown a; crown b; crown c. the quick brown") == b" fox; "


def test_the_output_so_far_is_matched_and_a_repeat_runs_on(call):
    assert chain(call, b"Q:", b"abcab") == b"cabcab"


def test_no_match_is_an_empty_tree(call):
    assert chain(call, b"abcdef") == b""


def test_rival_continuations_make_a_tree(call):
    tree = propose(call, b"key=aa 1ey=bb 2y=cc key=", Budget(6, 2, 3))
    assert len(tree.follow(b"aa")) == len(tree.follow(b"bb")) == len(tree.follow(b"cc")) == 2


def test_the_prediction_is_followed_and_found_again(call):
    prediction = tuple(b"one two three four five")
    assert chain(call, b"Q:", b"one", prediction=prediction) == b" two t"
    assert chain(call, b"Q:", b"one 2 three", prediction=prediction) == b" four "


def test_earlier_outputs_are_matched_only_when_switched_on_and_within_the_bound(call, storing):
    for each in (call, storing):
        remember(each, b"HELLO WORLD!")
    assert (chain(call, b"HEL"), chain(storing, b"HEL"), chain(storing, b"sec")) == (b"", b"LO WOR", b"")
    assert chain(storing, b"WORL") == b"D!"
    for index in range(3):
        remember(storing, b"%012d" % index)
    assert chain(storing, b"HEL") == b""


def test_each_scope_finds_its_own_outputs_and_all_share_the_bound(storing):
    for scope in range(10):
        remember(storing, b"HELLO %06d" % scope, b"%d" % scope)
    found = [chain(storing, b"HELLO ", cache_salt=scope) for scope in (b"8", b"9", b"0", b"")]
    assert found == [b"000008", b"000009", b"", b""]


def test_the_store_keeps_nothing_of_a_scope_whose_outputs_have_gone():
    store = OutputStore(30)
    for scope in range(200):
        store.add(scope, range(12))
    assert store.texts.keys() == {198, 199}


def test_only_the_end_of_a_long_history_is_searched(call, monkeypatch):
    monkeypatch.setattr(matches, "_SEARCHED_TOKENS", 20)
    assert chain(call, b"HELLO WORLD" + b"-" * 5, b"HEL") == b"LO WOR"
    assert chain(call, b"HELLO WORLD" + b"-" * 17, b"HEL") == b""
