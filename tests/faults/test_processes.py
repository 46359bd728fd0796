"""Each program is killed, frozen and stopped as a real process.

Each fault strikes four streams at once: with a draft model and with a hidden-state drafter,
one in its prefill and one in mid-stream.
"""

import itertools

import pytest

from draftwire.client import Client
from draftwire.errors import UnavailableError
from tests.faults.programs import DRAFTERS, bring_up, draft_program, loads, orchestrator_program, target_program
from tests.faults.streams import Stream, seeded_request
from tests.support.brake import Brake
from tests.support.cluster import eventually, is_empty, target_load

SMALL_PASSES = ("--max-num-batched-tokens", 32)  # so that a prefill can be stopped part of the way
seeds = itertools.count()


class Fleet:
    """An orchestrator for each drafter. They share one target, and know the address of a spare that is not running."""

    def __init__(self, logs):
        self.logs = logs
        self.brake = brake = Brake(logs / "brake")
        self.target, self.spare = (target_program(logs / f"target-{n}.log", *SMALL_PASSES, wrapper=brake) for n in "01")
        self.drafters = [
            draft_program(logs / f"draft-{each}.log", each, *SMALL_PASSES, wrapper=brake) for each in DRAFTERS
        ]
        flags = "--num-speculative-tokens", 2, "--draft-timeout", 0.5, "--startup-timeout", 0, "--target-grace", 100
        flags += "--drain-seconds", 120
        self.orchestrators = [
            orchestrator_program(logs / f"orchestrator-{kind}.log", [self.target, self.spare], [drafter], *flags)
            for kind, drafter in zip(DRAFTERS, self.drafters, strict=True)
        ]
        self.clients = [Client(each.address) for each in self.orchestrators]

    def restore(self):
        self.brake.release()
        self.spare.kill()
        bring_up([*self.orchestrators, *self.drafters, self.target])
        for client in self.clients:
            eventually(lambda client=client: self._in_use(client) == {self.target.address, "drafter"})

    def replace_target(self):
        self.target, self.spare = self.spare, self.target
        self.target.start()

    def strike(self, fault, victims):
        """Returns the streams that the fault met."""
        self.brake.stop_at(64)
        decoding = [Stream(client, seeded_request(next(seeds), 8, 120)) for client in self.clients]
        eventually(lambda: all(len(stream.chunks) > 2 for stream in decoding))
        prefilling = [Stream(client, seeded_request(next(seeds), 200, 20)) for client in self.clients]
        eventually(lambda: [load.open_sequences for load in loads([self.target], self.drafters)] == [4, 2, 2])
        for victim in victims:
            getattr(victim, fault)()
        assert not any(stream.chunks for stream in prefilling), "the fault came after the prefill"
        assert not any(stream.chunks[-1].finish for stream in decoding), "the fault came after the last token"
        self.brake.release()
        return decoding + prefilling

    def assert_no_cache_is_held(self):
        eventually(lambda: all(map(is_empty, loads([self.target], self.drafters))), 120)

    def assert_speculating(self):
        def drafts(client):
            return client.complete("Hello", max_tokens=20, ignore_eos=True).finish.acceptance.drafts

        eventually(lambda: all(map(drafts, self.clients)))  # a request whose first proposal is late may have none

    def close(self):
        for program in (*self.orchestrators, *self.drafters, self.target, self.spare):
            program.kill()

    @staticmethod
    def _in_use(client):
        try:
            info = client.info()
        except UnavailableError:
            return set()
        return {each.address for each in info.targets if not each.problem} | {
            "drafter" for each in info.drafters if not each.problem
        }


@pytest.fixture(scope="module")
def shared_fleet(tmp_path_factory):
    fleet = Fleet(tmp_path_factory.mktemp("logs"))
    yield fleet
    fleet.close()


@pytest.fixture
def fleet(shared_fleet):
    shared_fleet.restore()
    yield shared_fleet
    for log in shared_fleet.logs.glob("*.log"):
        assert "Traceback" not in log.read_text()


@pytest.fixture
def undisturbed(cluster):
    """Checks streams against plain decoding on another target."""
    reference = cluster.client()

    def check(streams):
        for stream in streams:
            stream.wait()
        for stream in streams:
            stream.assert_undisturbed(reference)

    return check


def test_a_killed_target_is_replaced_by_itself_restarted(fleet, undisturbed):
    streams = fleet.strike("kill", [fleet.target])
    fleet.target.start()
    undisturbed(streams)
    fleet.assert_no_cache_is_held()
    fleet.assert_speculating()


def test_a_frozen_target_is_replaced_by_another(fleet, undisturbed):
    streams = fleet.strike("freeze", [frozen := fleet.target])
    fleet.replace_target()
    undisturbed(streams)
    fleet.assert_no_cache_is_held()
    bring_up([frozen])
    eventually(lambda: is_empty(target_load(frozen)))


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_lost_drafters_cost_only_speed(fleet, undisturbed, fault):
    undisturbed(fleet.strike(fault, fleet.drafters))
    fleet.restore()
    fleet.assert_no_cache_is_held()
    fleet.assert_speculating()


def test_a_frozen_orchestrator_loses_its_caches_but_no_token(fleet, undisturbed):
    streams = fleet.strike("freeze", fleet.orchestrators)
    fleet.assert_no_cache_is_held()
    bring_up(fleet.orchestrators)
    undisturbed(streams)
    fleet.assert_no_cache_is_held()


def test_a_killed_orchestrator_fails_its_streams_and_a_retry_gives_the_same_text(fleet, undisturbed):
    streams = fleet.strike("kill", fleet.orchestrators)
    assert all(isinstance(stream.wait().error, UnavailableError) for stream in streams)
    fleet.assert_no_cache_is_held()
    fleet.restore()
    retries = [Stream(client, stream.request) for client, stream in zip(fleet.clients * 2, streams, strict=True)]
    undisturbed(retries)
    for stream, retry in zip(streams, retries, strict=True):
        assert stream.tokens == retry.tokens[: len(stream.tokens)]


def test_sigterm_lets_open_streams_finish(fleet, undisturbed):
    programs = [*fleet.orchestrators, *fleet.drafters, fleet.target]
    undisturbed(fleet.strike("terminate", programs))
    assert [program.process.wait(120) for program in programs] == [0] * 5
