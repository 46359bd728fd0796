"""The commands, environment and health checks of the compose files, run on separate network hosts."""

import json
import ssl

import httpx
import pytest

from tests.deploy.compose import compose_config
from tests.deploy.hosts import Network
from tests.faults.streams import seeded_request
from tests.support.brake import Brake
from tests.support.cluster import eventually
from tests.support.models import TARGET

MODELS = {
    "DRAFTWIRE_TARGET_MODEL": TARGET,
    "DRAFTWIRE_DRAFT_MODEL": TARGET,
    "DRAFTWIRE_TARGET_THREADS": "1",
    "DRAFTWIRE_DRAFT_THREADS": "1",
}


@pytest.fixture
def network(tmp_path):
    network = Network(tmp_path)
    yield network
    network.close()


def stream_into(tokens, url, request, **http):
    prompt, options = request
    body = {"prompt": prompt, "stream": True, "return_token_ids": True, **options}
    with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=60, trust_env=False, **http) as response:
        response.raise_for_status()
        for line in response.iter_lines():
            if line.startswith("data: {"):
                tokens.extend(json.loads(line.removeprefix("data: "))["choices"][0]["token_ids"])
    return tokens


def wait_until_in_use(orchestrator, services, times=1):
    def in_use(host):
        lines = orchestrator.log.read_text().splitlines()
        return sum(f"{host.name} {host.ip}:" in line and line.endswith("is in use") for line in lines) >= times

    eventually(lambda: any(host.process.poll() is not None for host in services) or all(map(in_use, services)), 120)
    for host in (*services, orchestrator):
        eventually(host.is_healthy)


def test_the_compose_services_ride_out_a_partition(network, cluster, tmp_path):
    config, brake = compose_config(**MODELS), Brake(tmp_path / "brake")
    config["services"]["target"]["command"] = brake.around(config["services"]["target"]["command"])
    orchestrator, target, draft = network.up(config, ["orchestrator", "target", "draft"])
    wait_until_in_use(orchestrator, [target, draft])
    assert "0.0.0.0:8000 can be reached from other hosts" in orchestrator.log.read_text()

    prompt, options = seeded_request(1, 20, 400)
    request = prompt, options | {"num_speculative_tokens": 2}  # the planner might do without the drafter
    brake.stop_at(60)
    with orchestrator.threads() as threads:
        streaming = threads.submit(stream_into, tokens := [], "http://127.0.0.1:8000", request)
        eventually(lambda: tokens)
        draft.cut_off()
        brake.stop_at(250)
        eventually(lambda: "lost drafter" in orchestrator.log.read_text())
        eventually(lambda: len(tokens) > 200)
        target.cut_off()
        brake.release()
        eventually(lambda: "lost target" in orchestrator.log.read_text())
        eventually(lambda: not orchestrator.is_healthy())
        assert not streaming.done()
        target.reconnect()
        draft.reconnect()
        assert streaming.result() == cluster.client().complete(prompt, **options).token_ids
    wait_until_in_use(orchestrator, [target, draft], times=2)


def test_the_tls_override_serves_with_two_targets_behind_one_name(network, cluster, certificates):
    config = compose_config("tls", CERTS=str(certificates / "ours"), DRAFTWIRE_API_KEY="key", **MODELS)
    config["services"]["draft"]["environment"]["DRAFTWIRE_DRAFT_MODEL"] = "suffix"  # the quickest to start
    orchestrator, *services = network.up(config, ["orchestrator", "target", "target", "draft"])
    wait_until_in_use(orchestrator, services)
    assert not any("can be reached" in host.log.read_text() for host in network.hosts)

    prompt, options = request = seeded_request(2, 20, 20)
    trust, url = ssl.create_default_context(cafile=certificates / "ours/ca.crt"), "https://127.0.0.1:8000"
    with orchestrator.threads() as threads:
        allowed = threads.submit(stream_into, [], url, request, verify=trust, headers={"authorization": "Bearer key"})
        assert allowed.result() == cluster.client().complete(prompt, **options).token_ids
        with pytest.raises(httpx.HTTPStatusError, match="401"):
            threads.submit(stream_into, [], url, request, verify=trust).result()
