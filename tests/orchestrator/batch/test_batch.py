"""The batch command."""

import errno
import json
import os
import subprocess
import threading

import httpx
import pytest

from draftwire.client import Client
from orchestrator.batch import answering
from orchestrator.batch.result_file import ResultFile
from tests.support.cluster import ANY_PORT, eventually, read_trace
from tests.support.commands import invoke
from tests.support.models import TARGET
from tests.support.processes import command

SHORT = {"seed": 1, "max_tokens": 4, "ignore_eos": True}


def line(custom_id, url="/v1/completions", **body):
    fields = {"custom_id": custom_id, "method": "POST", "url": url, "body": SHORT | (body or {"prompt": "é"})}
    return json.dumps(fields, ensure_ascii=False)


@pytest.fixture
def batch(cluster, tmp_path):
    def batch(*lines, encoding="utf-8", newline="\n", server=None, flags=()):
        (tmp_path / "in").write_text("\n".join(lines), encoding, "surrogateescape", newline)
        flags = "--server", server or batch.server.address, "--concurrency", 3, *flags
        return invoke("batch", tmp_path / "in", tmp_path / "out", *flags)

    batch.server = cluster.orchestrator(cluster.target(enable_prefix_caching=False), http=ANY_PORT)
    batch.results = lambda: read_trace(tmp_path / "out")
    return batch


def test_each_route_gets_the_reply_that_it_gets_over_http(batch):
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "name": "ann", "content": "Hi"}]
    bodies = {
        "/v1/chat/completions": {"messages": messages, "n": 2, "return_token_ids": True},
        "/v1/completions": {"prompt": ["a" * 520, "b"], "n": 2, "echo": True},
        "/v1/messages": {"messages": [{"role": "user", "content": "Hi"}]},
        "/v1/responses": {"input": "Hi"},
    }
    bodies["/v1/completions"]["return_token_ids"] = True
    result = batch(*(line(url, url, **body, stream=True) for url, body in bodies.items()))
    assert result.exit_code == 0 and result.stdout.startswith("4 of 4 lines answered, 0 failed")
    for ours, (url, body) in zip(batch.results(), bodies.items(), strict=True):
        theirs = httpx.post(batch.server.url + url, json=SHORT | body, timeout=60).json()
        assert (ours["custom_id"], ours["response"]["status_code"], ours["error"]) == (url, 200, None)
        for name in ("model", "usage", "choices", "prompt_token_ids", "content"):
            assert ours["response"]["body"].get(name) == theirs.get(name)


def test_a_bad_line_fails_alone_and_is_tried_again_once_it_is_mended(batch):
    bad = {
        '{"custom_id": "cut': "invalid_json_line",
        '{"custom_id": "caf\udce9"}': "invalid_json_line",
        "[1]": "missing_required_parameter",
        line("first"): "duplicate_custom_id",
        line("url", "/v1/embeddings"): "invalid_url",
        line("field", prompt="Hi", best_of=3): "unsupported_parameter",
        line("long", prompt="x" * 3000): "context_length_exceeded",
    }
    assert batch(line("first"), *bad, line("last")).stdout.startswith("2 of 9 lines answered, 7 failed")
    first, *failed, last = batch.results()
    assert [(each["error"]["line"], each["error"]["code"]) for each in failed] == list(enumerate(bad.values(), 2))
    assert failed[-1]["response"]["status_code"] == 400

    assert "3 of 3 lines answered (2 by an earlier run)" in batch(line("last"), line("long"), line("first")).stdout
    assert batch.results()[::2] == [last, first]
    assert Client(batch.server.address).info().generated_tokens == 3 * 4


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_the_same_lines_saved_otherwise_are_the_same_batch(batch, encoding, newline):
    batch(line("a"), line("b"))
    again = batch("", line("a"), "  ", line("b"), "", encoding=encoding, newline=newline)
    assert again.stdout == "2 of 2 lines answered (2 by an earlier run), 0 failed\n"


def test_after_a_kill_no_line_is_lost_or_repeated(cluster, batch, tmp_path):
    gate = threading.Event()
    drafter = cluster.scripted(lambda tokens, budget: (ord("!") not in tokens[:2] or gate.wait(120)) and [])
    server = cluster.orchestrator(drafter=drafter, num_speculative_tokens=1, draft_timeout=120)
    lines = [line(str(index), prompt="!" if index in (2, 5) else "a") for index in range(8)]
    (tmp_path / "in").write_text("\n".join(lines))
    out = tmp_path / "out"
    arguments = command("draftwire", "batch", tmp_path / "in", out, "--server", server.address, "--concurrency", 2)
    with subprocess.Popen(arguments) as process:
        try:
            eventually(lambda: out.exists() and out.read_bytes().count(b"\n") == 4, 120)
            assert "another run is writing" in batch(*lines).stderr
        finally:
            process.kill()
            gate.set()
    out.write_bytes(out.read_bytes()[:-20])  # as if the kill had come during a write
    assert "8 of 8 lines answered (3 by an earlier run)" in batch(*lines).stdout
    assert [each["custom_id"] for each in batch.results()] == list("01234567")
    assert Client(batch.server.address).info().generated_tokens == 5 * 4


def test_a_server_that_is_lost_stops_the_run_and_fails_no_line(cluster, batch, monkeypatch):
    monkeypatch.setattr(answering, "_PATIENCE_SECONDS", 0)
    server, add = cluster.orchestrator(), ResultFile.add
    monkeypatch.setattr(ResultFile, "add", lambda *arguments: (add(*arguments), server.stop()))
    result = batch(*(line(str(index)) for index in range(8)), server=server.address)
    assert result.exit_code == 1 and "the same command goes on from here" in result.stderr
    assert batch.results() and not any(each["error"] for each in batch.results())


def test_an_output_file_that_holds_something_else_is_left_as_it_is(batch, tmp_path):
    batch(line("a"))
    for text, cause in (((tmp_path / "out").read_text(), 'it answers "a"'), ("notes", "is not a result of a batch")):
        (tmp_path / "out").write_text(text)
        assert cause in batch(line("a", prompt="changed")).stderr
        assert (tmp_path / "out").read_text() == text


def test_an_input_that_is_cut_short_during_the_run_fails_it(batch, tmp_path, monkeypatch):
    lines, add = [line(str(index), prompt="a") + " " * 200_000 for index in range(8)], ResultFile.add
    with monkeypatch.context() as patch:
        patch.setattr(ResultFile, "add", lambda *arguments: (add(*arguments), os.truncate(tmp_path / "in", 0)))
        result = batch(*lines)
    assert result.exit_code == 1 and "changed during the run" in result.stderr
    assert batch(*lines).stdout.startswith("8 of 8 lines answered (")
    assert [each["custom_id"] for each in batch.results()] == list("01234567")


def test_the_order_of_a_schemas_keys_counts_and_that_of_a_bodys_or_a_messages_does_not(batch):
    def asking(names, message):
        schema = {"type": "object", "properties": {name: {"type": "boolean"} for name in names}}
        return {"messages": [dict(message)], "guided_json": schema, "ignore_eos": False}

    url, message = "/v1/chat/completions", [("role", "user"), ("content", "Hi")]
    batch(line("a", url, **asking("xy", message)))
    same = dict(reversed(asking("xy", message[::-1]).items()))
    assert "1 by an earlier run" in batch(line("a", url, **same)).stdout
    assert "or has changed" in batch(line("a", url, **asking("yx", message))).stderr


def test_without_room_for_a_copy_the_answers_stand_and_nothing_is_left(batch, tmp_path, monkeypatch, caplog):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full_disk)
    batch(line("b"), line("a", "/v1/embeddings"))
    batch(line("b"), line("a", "/v1/embeddings"), line("c"))
    result = batch(line("a"), line("c"), line("b"))
    assert result.exit_code == 0 and "could not be put in the input's order: No space left" in caplog.text
    assert [(each["custom_id"], each["error"]) for each in batch.results()] == [(name, None) for name in "bca"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_is_the_same_batch_as_its_lines(batch, indent):
    lines = [line("a"), line("b", prompt="Hi", max_tokens=2.0)]
    assert batch("", json.dumps(list(map(json.loads, lines)), indent=indent)).exit_code == 0
    assert [each["response"]["body"]["usage"]["completion_tokens"] for each in batch.results()] == [4, 2]
    assert "2 by an earlier run" in batch(*lines).stdout


def test_a_line_goes_to_the_model_that_it_names_or_that_the_flag_names(cluster, batch, other_model, tmp_path):
    server = cluster.orchestrator([cluster.target(), cluster.target(other_model)]).address
    lines = [line(str(index), prompt="Hi", model=name) for index, name in enumerate((TARGET, other_model, "gpt-4o"))]
    batch(*lines, server=server)
    first, second, unknown = (each["response"] for each in batch.results())
    assert (first["body"]["model"], second["body"]["model"], unknown["status_code"]) == (TARGET, other_model, 404)
    assert first["body"]["choices"] != second["body"]["choices"]

    flags = "--model-name", other_model
    assert "or --model-name has" in batch(*lines, server=server, flags=flags).stderr
    (tmp_path / "out").unlink()
    batch(*lines, server=server, flags=flags)
    assert [each["response"]["body"]["choices"] for each in batch.results()] == [second["body"]["choices"]] * 3
    assert invoke("bench", "--server", server, "--num-prompts", 1, "--max-tokens", 2, *flags).exit_code == 0
