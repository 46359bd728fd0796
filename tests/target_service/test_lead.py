"""A target that does not wait for its rounds, through the generated stubs."""

from queue import SimpleQueue

import grpc
import pytest

from draftwire.limits import MAX_LEAD
from draftwire.v1.target_pb2_grpc import TargetStub
from tests.support.cluster import eventually, target_load
from tests.target_service.test_server import GREEDY, PROMPT, opening, round


@pytest.fixture
def steer(cluster):
    def send(results, lead, committed=0, chain=()):
        request = round(chain, range(-1, len(chain) - 1), len(PROMPT) + committed)
        request.round.lead = lead
        requests.put(request)
        return [next(call).result for _ in range(results)]

    requests, first = SimpleQueue(), opening()
    first.open.leads = True
    requests.put(first)
    with grpc.insecure_channel(cluster.target(enable_prefix_caching=False).address) as channel:
        call = TargetStub(channel).Verify(iter(requests.get, None), timeout=30)
        yield send
        requests.put(None)


def test_it_decodes_as_far_as_its_lead_and_takes_what_still_fits_of_a_late_proposal(steer):
    assert [result.tokens for result in steer(3, lead=2)] == [[token] for token in GREEDY[:3]]
    (late,) = steer(1, lead=2, committed=1, chain=GREEDY[1:5])
    assert (late.tree.tokens, late.tokens) == (GREEDY[3:5], GREEDY[3:6])


def test_a_late_proposal_that_the_target_has_left_is_dropped(steer):
    steer(3, lead=2)
    (late,) = steer(1, lead=2, committed=1, chain=[GREEDY[1] ^ 1, *GREEDY[2:5]])
    assert (late.tree.tokens, late.tokens) == ([], GREEDY[3:4])


def test_a_result_counts_the_sequences_of_every_caller(steer, cluster):
    target = cluster.target(enable_prefix_caching=False)
    steer(1, lead=0)
    other = SimpleQueue()
    other.put(opening())
    other.put(round((), (), len(PROMPT)))
    eventually(lambda: target_load(target).open_sequences == 1)
    with grpc.insecure_channel(target.address) as channel:
        call = TargetStub(channel).Verify(iter(other.get, None), timeout=30)
        assert next(call).result.open_sequences == 2
        other.put(None)


@pytest.mark.parametrize(
    ("wrong", "cause"), [({"lead": MAX_LEAD + 1}, "the lead is limited"), ({"lead": 1, "committed": 5}, "but only")]
)
def test_a_wrong_round_is_refused_with_its_cause(steer, wrong, cause):
    steer(1, lead=0)
    with pytest.raises(grpc.RpcError, match=cause):
        steer(1, **wrong)
