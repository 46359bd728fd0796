"""`files` has what release 9b6a734's commands wrote, with the test target's path replaced by TARGET."""

import json
import shutil
from pathlib import Path

import pytest

from orchestrator.cli.line_editor import _history
from tests.support.cluster import read_trace
from tests.support.commands import invoke

FILES = Path(__file__).with_name("files")


def test_a_batch_resumes_with_its_answers(cluster, tmp_path):
    results = Path(shutil.copy(FILES / "batch_results.jsonl", tmp_path))
    requests = tmp_path / "requests.jsonl"
    requests.write_text((FILES / "batch_requests.jsonl").read_text().replace("embeddings", "completions"))
    arguments = "batch", requests, results, "--server", cluster.orchestrator().address
    assert invoke(*arguments).stdout.startswith("3 of 3 lines answered (2 by an earlier run)")
    assert read_trace(results)[::2] == read_trace(FILES / "batch_results.jsonl")[::2]
    assert invoke(*arguments).stdout.startswith("3 of 3 lines answered (3 by an earlier run)")
    requests.write_text(requests.read_text().replace("Hi", "Hello"))
    assert "or has changed" in invoke(*arguments).stderr


def places(value):
    """The path to each figure in a JSON value."""
    if not isinstance(value, dict | list):
        return {()}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {(key, *rest) for key, child in items for rest in places(child)}


@pytest.mark.parametrize(("name", "flags"), [("bench", []), ("bench_compare", ["--compare"])])
def test_a_new_bench_report_has_every_figure_of_a_stored_one(cluster, name, flags):
    server = cluster.orchestrator(drafter=cluster.drafter(), num_speculative_tokens=2)
    result = invoke("bench", "--server", server.address, "--num-prompts", 1, "--max-tokens", 4, "--json", "-", *flags)
    assert places(json.loads((FILES / f"{name}.json").read_text())) <= places(json.loads(result.stdout))


def test_a_chats_history_is_recalled(tmp_path):
    history = _history(shutil.copy(FILES / "chat_history", tmp_path))
    assert list(history.load_history_strings()) == ["Two lines,\nand a café", "Why is the sky blue?"]
