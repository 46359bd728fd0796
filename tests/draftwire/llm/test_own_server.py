"""The programs that an LLM starts for itself, and that none of them is left behind."""

import json
import subprocess
import sys

import psutil
import pytest

from draftwire import LLM
from draftwire.errors import ConfigError
from draftwire.llm import PromptError, server
from tests.support.cluster import eventually
from tests.support.models import TARGET
from tests.support.ports import free_address
from tests.support.processes import is_gone

# It forks a worker that outlives it, as one of multiprocessing's may.
SCRIPT = """
import os, sys
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # the worker makes no calls
from draftwire import LLM, SamplingParams
llm = LLM(sys.argv[1], draft_model="none", max_model_len=64, enforce_eager=False)
print(llm.generate("Hi", SamplingParams(seed=1))[0].outputs[0].token_ids, flush=True)
if not (worker := os.fork()):
    sys.stdin.read()
    os._exit(0)
print(worker, flush=True)
sys.stdin.read()
"""

# What `up` says to its parent, for a server that is running already.
STAND_IN = """
import json, sys
for kind in ("listening", "ready"):
    print(json.dumps([kind, sys.argv[1]]), flush=True)
sys.stdin.read()
"""


def test_a_script_that_is_killed_leaves_nothing_running(cluster):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SCRIPT, TARGET], **pipes) as script:
        tokens, worker = (json.loads(script.stdout.readline()) for _ in range(2))
        programs = [each for each in psutil.Process(script.pid).children(recursive=True) if each.pid != worker]
        script.kill()
        eventually(lambda: all(map(is_gone, programs)))
    assert len(programs) >= 3 and tokens == cluster.client().complete("Hi", seed=1, max_tokens=16).token_ids


@pytest.fixture
def stand_in(cluster, monkeypatch):
    """In place of `up`, since starting a model takes seconds."""
    orchestrator, start = cluster.orchestrator(listen=free_address()), server.Supervisor.start
    command, started = [sys.executable, "-c", STAND_IN, orchestrator.address], []
    monkeypatch.setattr(
        server.Supervisor, "start", lambda self, role, _, *rest: started.append(start(self, role, command, *rest))
    )
    return orchestrator, started


def test_the_server_ends_with_close_or_with_the_last_reference(stand_in):
    _, started = stand_in
    llm = LLM()
    with LLM():
        llm.generate("Hi")
    assert [child.poll() is None for child in started] == [True, False]
    del llm
    assert started[0].poll() is not None


def test_a_server_that_dies_is_given_as_the_cause(stand_in):
    orchestrator, started = stand_in
    with LLM() as llm:
        orchestrator.stop()
        started[0].kill()
        with pytest.raises(PromptError, match="killed by SIGKILL"):
            llm.generate("Hi")


@pytest.mark.parametrize("settings, cause", [({"max_num_seqs": -1}, "max-num-seqs"), ({"sloth": 1}, "--sloth")])
def test_a_keyword_that_is_refused_is_named(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        LLM(TARGET, **settings)
