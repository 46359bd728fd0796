"""Why a service did not start, as a client is told."""

import asyncio
import re
from functools import partial

import httpx
import pytest

from draftwire.errors import ConfigError
from draftwire.rpc.address import Address
from draftwire.rpc.channels import LOADING
from orchestrator.options import OrchestratorOptions
from orchestrator.replicas import pool
from orchestrator.server import serve_orchestrator
from target_service.options import TargetOptions
from target_service.server import serve_target
from tests.support.cluster import ANY_PORT, Server, eventually, with_flags
from tests.support.commands import invoke
from tests.support.ports import free_address

REASON = "it failed to start: model folder ./mistyped does not exist"


class Unready(Server):
    """Its address is known as soon as it listens."""

    def listening(self, address):
        super().listening(address)
        super().ready("")

    def ready(self, message):
        pass


@pytest.fixture
def start(cluster):
    started = []

    def start(serve, defaults, **flags):
        options = with_flags(defaults, **{"listen": free_address(), "drain_seconds": 0, **flags})
        started.append(Unready(cluster._loop, partial(serve, options)))
        return started[-1]

    yield start
    for server in started:
        server.stop()


def test_the_reason_outlasts_the_target_and_a_change_of_address_until_one_serves(start, cluster, monkeypatch):
    failing = start(serve_target, TargetOptions(), model="./mistyped", linger_seconds=600)
    record, http = failing.address, free_address()

    async def resolve(name):
        return {Address.parse(record)}

    monkeypatch.setattr(pool, "_resolve", resolve)
    server = start(serve_orchestrator, OrchestratorOptions(), target=["target:50051"], http=http)

    def status():
        return " ".join(invoke("status", "--server", server.address).stdout.split())

    def complete():
        body = {"prompt": "Hi", "max_tokens": 1}
        return httpx.post(f"http://{http}/v1/completions", json=body, trust_env=False, timeout=60)

    eventually(lambda: REASON in status())
    failing.stop()
    record = free_address()
    eventually(lambda: re.search(f"{record}: [^;]+; before that, {REASON}", complete().text))
    assert complete().status_code == 503
    cluster.target(private=True, listen=record)
    eventually(lambda: complete().status_code == 200)
    assert "failed" not in status()


def test_a_service_that_has_lingered_ends_with_its_error(start):
    failing = start(serve_target, TargetOptions(), model="./mistyped", linger_seconds=0.01)
    assert isinstance(eventually(failing.failure), ConfigError)


def test_a_service_that_is_killed_while_it_loads_is_remembered_for_that():
    async def problem_after(*causes):
        replica = pool.Replica(address := Address.parse(ANY_PORT), address, None, lambda channel: None)
        for cause in causes:
            replica.is_unavailable(cause)
        await replica.close()
        return replica.problem

    assert asyncio.run(problem_after("Connection refused", LOADING, LOADING)) == LOADING
    assert "out of memory?" in asyncio.run(problem_after(LOADING, "Connection refused", LOADING))
