import asyncio

from draft_service.drafters.suffix import SuffixDrafter
from draft_service.tree.suffix_index import SuffixIndex
from draftwire.proposal import Budget
from draftwire.sampling import Opening, SamplingParams


def start(drafter, prompt, scope=b""):
    return drafter.open(
        Opening(tuple(prompt), len(prompt), SamplingParams(), frozenset(), 10**6, cache_salt=scope), 256
    )


def propose(drafting, budget, new=b""):
    return asyncio.run(drafting.advance(list(new), (), budget)).tree


def chain(prompt, new=b"", drafter=None):
    return bytes(propose(start(drafter or SuffixDrafter(0), prompt), Budget.chain(6), new).tokens)


def test_the_longest_match_beats_more_recent_and_more_frequent_ones():
    assert chain(b"the quick brown fox; crown a; crown b; crown c. the quick brown") == b" fox; "


def test_the_output_so_far_is_matched_and_a_repeat_runs_on():
    assert chain(b"Q:", b"abcab") == b"cabcab"


def test_no_match_is_no_proposal():
    assert chain(b"abcdef") == b""


def test_rival_continuations_make_a_tree():
    tree = propose(start(SuffixDrafter(0), b"1key=aa 2key=bb 3key="), Budget(4, 2, 2))
    assert len(tree.follow(b"aa")) == len(tree.follow(b"bb")) == 2


def test_earlier_outputs_are_matched_only_when_switched_on_and_within_the_bound():
    def remember(drafter, output):
        drafting = start(drafter, b"secret prompt")
        propose(drafting, Budget(), output)
        drafting.close()

    off, on = SuffixDrafter(0), SuffixDrafter(30)
    for drafter in (off, on):
        remember(drafter, b"HELLO WORLD!")
    assert (chain(b"HEL", drafter=off), chain(b"HEL", drafter=on), chain(b"sec", drafter=on)) == (b"", b"LO WOR", b"")
    for index in range(200):
        remember(on, b"%012d" % (index * 7919))
    assert chain(b"HEL", drafter=on) == b""
    assert len(on.store.index) <= 4 * 30


def test_each_scope_finds_its_own_outputs_and_all_share_the_bound():
    drafter = SuffixDrafter(30)
    for scope in range(200):
        drafting = start(drafter, b"prompt", b"%d" % scope)
        propose(drafting, Budget(), b"HELLO %06d" % scope)
        drafting.close()
    found = [propose(start(drafter, b"HELLO ", scope), Budget.chain(6)) for scope in (b"198", b"199", b"0", b"")]
    assert [bytes(tree.tokens) for tree in found] == [b"000198", b"000199", b"", b""]
    assert len(drafter.store.index) <= 4 * 30


def test_a_lookup_reads_a_bounded_number_of_tokens_however_long_the_history():
    class Counting(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    def reads(length):
        index, text = SuffixIndex(), Counting([1, 2] * length)
        index.add(text)
        text.reads = 0
        assert index.matches(text)
        return text.reads

    assert reads(100) == reads(10_000)
