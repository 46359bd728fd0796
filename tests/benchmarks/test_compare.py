"""The comparison with other engines, against a mock of their server."""

import sys
from pathlib import Path

import httpx
import pytest

from benchmarks.compare import OURS, PLAIN, Result, entrants, race
from benchmarks.compare_tables import against_the_best, by_setup
from benchmarks.peers.llama_server import Peer, Setup, identify
from draftwire.process.prompt_file import FilePrompt
from orchestrator.bench.timing import Sample

MOCK = Path(__file__).with_name("mock_llama_server.py")
PROMPT = FilePrompt("qa", "three words here")


@pytest.fixture
def peer(tmp_path):
    program = tmp_path / "llama-server"
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{MOCK}" "$@"\n')
    program.chmod(0o755)
    return identify([program])[0]


def timed(decode, prefill=100):
    """A turn of one request, which ran at these speeds."""
    first_at = 100 / prefill
    return [Sample("qa", started=0, first_at=first_at, last_at=first_at + 20 / decode, prompt_tokens=100, tokens=21)]


def test_a_server_takes_batches_uncached_and_is_stopped_afterwards(peer):
    with peer.serve(MOCK, [], context=256, streams=2) as server:
        turns = race({"mock": server.time}, [[PROMPT, PROMPT], [PROMPT]], max_tokens=5)
        url = server.url
    counts = [[(each.prompt_tokens, each.cached_tokens, each.tokens) for each in turn] for turn in turns["mock"]]
    assert counts == [[(3, 0, 5), (3, 0, 5)], [(3, 0, 5)]]
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"{url}/health")


def test_a_peer_is_known_by_its_flags_and_each_has_its_own_name(peer):
    assert [each.name for each in identify([peer.program] * 2)] == ["ik_llama.cpp", "ik_llama.cpp (peer 2)"]
    with pytest.raises(SystemExit, match="is not a llama-server"):
        identify([Path(sys.executable)])
    with pytest.raises(SystemExit, match=r"cannot run .*missing"):
        identify([peer.program.with_name("missing")])


def test_a_server_that_does_not_start_is_quoted(peer, tmp_path):
    with pytest.raises(SystemExit, match="failed to load model"), peer.serve(tmp_path / "none.gguf", [], context=256):
        pass


def test_a_build_for_another_instruction_set_is_refused(peer):
    peer.require_kernels("avx2", MOCK)
    with pytest.raises(SystemExit, match="built without AVX-512"):
        peer.require_kernels("avx512", MOCK)


@pytest.mark.parametrize(
    ("theirs", "complaint"),
    [({"prompt_tokens": 4}, "the same prompts"), ({"prompt_tokens": 3, "cached_tokens": 2}, "from its cache")],
)
def test_an_unequal_race_is_refused(theirs, complaint):
    engines = {OURS: lambda *_: Sample("qa", prompt_tokens=3), "peer": lambda *_: Sample("qa", **theirs)}
    with pytest.raises(SystemExit, match=complaint):
        race(engines, [[PROMPT]], max_tokens=1)


def test_only_the_set_ups_that_could_win_enter_a_part():
    fast, slow = Peer("fast", MOCK, ()), Peer("slow", MOCK, ())
    plain, drafting = Setup("plain", ""), Setup("drafting", "--spec-type draft")
    setups = {
        "fast plain": (fast, plain),
        "fast lookup": (fast, drafting),
        "fast draft": (fast, drafting),
        "fast long": (fast, Setup("long", "", long=True)),
        "slow long": (slow, Setup("long", "", long=True)),
        "slow plain": (slow, plain),
        "slow draft": (slow, drafting),
    }
    trial = {
        "fast plain": [timed(10), timed(10)],
        "fast lookup": [timed(10), timed(14)],
        "fast draft": [timed(30, prefill=110), timed(12, prefill=110)],
        "slow plain": [timed(6, prefill=50)] * 2,
        "slow draft": [timed(8, prefill=50)] * 2,
    }
    assert entrants("short", trial, setups) == ["fast plain", "fast draft", "slow draft"]
    assert entrants("long", trial, setups) == ["fast plain", "fast long"]
    assert entrants("streams", trial, setups) == ["fast plain", "fast draft", "slow plain"]
    setups["fast draft"] = setups["fast lookup"] = Peer("fast", MOCK, (), drafts_for_streams=False), drafting
    assert entrants("streams", trial, setups) == ["fast plain", "slow plain"]
    trial["fast lookup"] = [timed(16)] * 2
    assert "fast lookup" in entrants("short", trial, setups)


def test_each_row_of_a_saved_result_is_set_against_its_own_best_peer(tmp_path):
    short = {OURS: [timed(40, 150)], PLAIN: [timed(25, 200)], "a": [timed(20, 50)], "b": [timed(10, 100)]}
    streams = {name: [turns[0] * 2] for name, turns in short.items()}
    parts = {"trial": {"dropped": [timed(5)]}, "short": short, "streams": streams}
    Result(parts, pass_ms=[50, 52, 55, 60, 70, 80]).save(tmp_path / "saved.json")
    result = Result.load(tmp_path / "saved.json")
    summary = against_the_best(result)
    assert "| Decode, 1 prompts | 40.0 | 25.0 | 20.0 | **2.00** | 1.60 | a |" in summary
    assert "| Prefill, the same | 150.0 | 200.0 | 100.0 | **1.50** | 0.75 | b |" in summary
    assert "| 2 streams, in all | 36.0 | 32.3 | 14.0 | **2.57** | 1.11 | " in summary
    assert "4 rows cost **1.20** times" in summary
    assert "| dropped | 5.0 | 100.0 |  |  |  |" in by_setup(result)
