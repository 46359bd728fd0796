"""Each example prints the answer that our own client gets."""

import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from draftwire.client import Chat, Client

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"


@pytest.fixture
def server(cluster):
    return cluster.orchestrator(drafter=cluster.drafter(), http="127.0.0.1:0")


def answer(server, seed=1):
    return (
        Client(server.address)
        .complete(Chat([{"role": "user", "content": "Name a colour."}]), max_tokens=24, seed=seed)
        .text
    )


def output(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=120, **options).stdout.decode()


def test_the_typed_clients(server):
    assert output(sys.executable, EXAMPLES / "client.py", server.address) == "".join(
        f"{answer(server, seed)}\n" for seed in (1, 2, 3)
    )


def test_the_stubs(server):
    assert output(sys.executable, EXAMPLES / "stubs.py", server.address) == answer(server) + "\n"


def test_the_openai_package(server):
    assert output(sys.executable, EXAMPLES / "openai_client.py", f"{server.url}/v1") == answer(server) + "\n"


@pytest.fixture(scope="module")
def example_drafter():
    with subprocess.Popen([sys.executable, EXAMPLES / "drafter.py", "127.0.0.1:0"], stdout=subprocess.PIPE) as process:
        try:
            yield f"127.0.0.1:{int(process.stdout.readline().split()[-1])}"
        finally:
            process.kill()


@pytest.mark.parametrize("flags", [{"num_speculative_tokens": 3}, {}], ids=["a fixed chain", "the planner"])
def test_the_drafter_has_tokens_accepted_and_changes_none(cluster, example_drafter, caplog, flags):
    def outputs(client):
        options = {"max_tokens": 60, "logit_bias": dict.fromkeys(b"ab", 100)}  # two letters, so that it repeats itself
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda seed: client.complete("abab", seed=seed, **options).token_ids, range(6)))

    client = cluster.client(drafter=example_drafter, **flags)
    assert outputs(client) == outputs(cluster.client())
    assert "lost drafter" not in caplog.text
    if flags:  # the planner may find that nothing pays on so small a model
        assert 0 < client.info().acceptance.accepted_tokens < client.info().acceptance.draft_tokens


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl(server):
    messages = re.findall(r"^\{$.*?^\}$", output(EXAMPLES / "grpcurl.sh", server.address), re.MULTILINE | re.DOTALL)
    assert "".join(json.loads(message).get("text", "") for message in messages) == answer(server)


@pytest.mark.skipif(not shutil.which("npm"), reason="Node.js is not installed")
def test_node_with_the_protos_alone(server, tmp_path):
    shutil.copytree(ROOT / "protos", tmp_path / "protos")
    folder = shutil.copytree(EXAMPLES / "node", tmp_path / "examples/node")
    output("npm", "install", "--prefer-offline", "--no-audit", "--no-fund", "--ignore-scripts", cwd=folder)
    assert output("node", "client.mjs", server.address, cwd=folder) == answer(server) + "\n"
