"""Each example prints the answer that our own client gets."""

import json
import re
import shutil
import subprocess
import sys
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


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl(server):
    messages = re.findall(r"^\{$.*?^\}$", output(EXAMPLES / "grpcurl.sh", server.address), re.MULTILINE | re.DOTALL)
    assert "".join(json.loads(message).get("text", "") for message in messages) == answer(server)


@pytest.mark.skipif(not shutil.which("npm"), reason="Node.js is not installed")
def test_node_with_the_protos_alone(server, tmp_path):
    shutil.copytree(ROOT / "protos", tmp_path / "protos")
    folder = shutil.copytree(EXAMPLES / "node", tmp_path / "examples/node")
    output("npm", "install", "--no-audit", "--no-fund", "--ignore-scripts", cwd=folder)
    assert output("node", "client.mjs", server.address, cwd=folder) == answer(server) + "\n"
