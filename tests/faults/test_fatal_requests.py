"""A request that kills each target that it meets gets two, and those that were beside it lose nothing."""

import httpx
import pytest

from draftwire.client import Client
from draftwire.errors import FatalRequestError
from target_service.quarantine import Quarantine
from tests.faults.programs import bring_up, is_serving, target_program
from tests.faults.streams import Stream, seeded_request
from tests.support import trap
from tests.support.brake import Brake
from tests.support.cluster import ANY_PORT, eventually, target_load, wait_for_drafter


@pytest.fixture
def brake(tmp_path):
    return Brake(tmp_path / "brake")


@pytest.fixture
def targets(tmp_path, brake):
    flags = "--pass-timeout", 2, "--max-num-batched-tokens", 16
    targets = [target_program(tmp_path / f"target-{n}.log", *flags, wrapper=trap.Trap(brake)) for n in range(3)]
    yield targets
    for target in targets:
        target.kill()


@pytest.mark.parametrize("mark", [trap.EXIT, trap.HANG], ids=["exit", "hang"])
def test_it_is_ended_after_two_targets_and_the_bystanders_finish(cluster, targets, brake, mark):
    first, *spares = targets
    bring_up([first])
    # Two orchestrators, which know nothing of each other's requests. Everything starts on the one target.
    drafter = cluster.scripted(lambda tokens, budget: [])
    flags = {"http": ANY_PORT, "startup_timeout": 0, "target_grace": 100, "num_speculative_tokens": 1}
    servers = [cluster.orchestrator(targets, drafter, **flags) for _ in range(2)]
    clients = [Client(server.address) for server in servers]
    for client in clients:
        wait_for_drafter(client)
    brake.stop_at(110)
    bystanders = [Stream(clients[seed % 2], seeded_request(seed, 100, 50)) for seed in range(4)]
    eventually(lambda: all(stream.chunks for stream in bystanders))
    fatal = Stream(clients[0], (mark, {"max_tokens": 5}))
    eventually(lambda: not is_serving(first.address))
    assert all(stream.running for stream in bystanders)

    brake.stop_at(130)
    spares[0].start()  # so they all meet again on the second, which may be gone before it has been seen to serve
    assert isinstance(fatal.wait().error, FatalRequestError) and "two targets failed" in str(fatal.error)
    assert all(stream.running for stream in bystanders)
    brake.release()
    bring_up(spares[1:])
    eventually(lambda: spares[1].address in {each.address for each in clients[0].info().targets if not each.problem})
    again = httpx.post(f"{servers[0].url}/v1/completions", json={"prompt": mark}, timeout=60)
    assert again.status_code == 422 and "it is refused" in again.text
    reference = cluster.client()
    for stream in bystanders:
        stream.assert_undisturbed(reference)
    assert [is_serving(target.address) for target in targets] == [False, False, True]


def test_a_target_that_was_shut_down_is_held_against_no_request(cluster, gate, monkeypatch):
    suspects, add = [], Quarantine.add
    monkeypatch.setattr(
        Quarantine, "add", lambda self, sequence: suspects.append(sequence.suspect) or add(self, sequence)
    )
    targets = [cluster.target(private=True), cluster.target(private=True)]
    stream = Stream(cluster.client(targets, **gate.flags), seeded_request(1, 40, 30))
    gate.wait()
    next(target for target in targets if target_load(target).open_sequences).stop()
    gate.opened.set()
    stream.assert_undisturbed(cluster.client())
    assert suspects == [False] * 3  # on the two targets, and for the reference
