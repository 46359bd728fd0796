"""`suffix` on /v1/completions, and llama.cpp's /infill."""

import json
from pathlib import Path

import httpx
import pytest

from draftwire.client import Client, Infill
from draftwire.engine.runners.paged import PagedRunner
from orchestrator.api import event_stream
from tests.support.cluster import ANY_PORT, eventually, is_empty, target_load
from tests.support.commands import invoke
from tests.support.models import TARGET, copy_model

# The fixture's last added tokens become the markers.
PREFIX, SUFFIX, MIDDLE = 259, 260, 261
MARKERS = {PREFIX: "<fim_prefix>", SUFFIX: "<fim_suffix>", MIDDLE: "<fim_middle>"}
SHORT = {"seed": 1, "max_tokens": 12}
GAP = {"input_prefix": "def f(", "input_suffix": "):"}
# As llama.vim sends them.
KEYSTROKE = GAP | {
    "id_slot": 0,
    "input_extra": [{"text": "import os\n" * 9, "time": [1, 2], "filename": "a.py"}],
    "prompt": "a",
    "n_predict": 8,
    "stop": [],
    "n_indent": 0,
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 1000,
    "response_fields": ["content", "timings/prompt_n", "timings/nothing", "truncated", "tokens_cached"],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = Path(copy_model(TARGET, tmp_path_factory.mktemp("coder")))
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    for path in folder.glob("*token*.json"):
        text = path.read_text()
        for token in added:
            text = text.replace(token["content"], MARKERS.get(token["id"], token["content"]))
        path.write_text(text)
    return str(folder)


@pytest.fixture
def server(cluster, model):
    return cluster.orchestrator(cluster.target(model, max_model_len=512), http=ANY_PORT)


def post(server, route="/infill", **body):
    return httpx.post(server.url + route, json=body, timeout=60)


def test_every_way_in_gives_the_continuation_of_the_same_prompt(server, tmp_path):
    client = Client(server.address)
    filled = client.complete(Infill("def f(", "):"), echo=True, **SHORT)
    assert filled.prompt_token_ids[-11:] == [PREFIX, *b"def f(", SUFFIX, *b"):", MIDDLE]
    assert filled.token_ids == client.complete(filled.prompt_token_ids, **SHORT).token_ids

    openai = post(server, "/v1/completions", prompt="def f(", suffix="):", **SHORT).json()
    assert openai["choices"][0]["text"] == filled.text
    assert openai["usage"]["completion_tokens_details"]["rejected_prediction_tokens"] == 0
    first, second = post(server, **GAP, **SHORT, n_cmpl=2, return_tokens=True).json()
    assert (first["content"], first["tokens"], first["stop_type"]) == (filled.text, filled.token_ids, "limit")
    assert second["index"] == 1 and second["generation_settings"]["seed"] == 2

    lines = post(server, **GAP, **SHORT, stream=True).text.split("\n\n")
    *pieces, last = (json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: "))
    assert "".join(piece["content"] for piece in pieces) == filled.text
    assert (last["stop"], last["content"], last["timings"]["predicted_n"]) == (True, "", 12)

    (tmp_path / "in").write_text(json.dumps({"custom_id": 1, "url": "/infill", "body": GAP | SHORT}))
    invoke("batch", tmp_path / "in", tmp_path / "out", "--server", server.address)
    assert json.loads((tmp_path / "out").read_text())["response"]["body"]["content"] == filled.text


def test_an_editors_files_are_cached_ahead_of_its_keystroke(server):
    ahead = KEYSTROKE | dict.fromkeys([*GAP, "prompt"], "") | {"n_predict": 0, "samplers": [], "response_fields": [""]}
    assert post(server, **ahead).json() == {}
    reply = post(server, **KEYSTROKE).json()
    assert list(reply) == ["content", "timings/prompt_n", "truncated", "tokens_cached"]
    assert reply["tokens_cached"] == 96


@pytest.mark.parametrize("stopped_at, cached", [(100, 128), (370, 352)], ids=["in its prompt", "in its output"])
def test_the_next_keystroke_reuses_what_the_request_that_it_cancels_had_computed(
    cluster, model, brake, monkeypatch, stopped_at, cached
):
    monkeypatch.setattr(event_stream, "STATUS_WAIT_SECONDS", 0)
    target = cluster.target(model, max_model_len=512, max_num_batched_tokens=64)
    server = cluster.orchestrator(target, http=ANY_PORT)
    # It does not fit, so it is cut.
    body = {"input_prefix": "x = 1\n" * 99, "input_suffix": "\n", "ignore_eos": True, "cache_salt": str(cached)}
    brake.stop_at(stopped_at)
    lengths, run = [], PagedRunner.run

    def noting_lengths(runner, batch):
        output = run(runner, batch)
        lengths.extend(runner.length(segment.sequence) for segment in batch)
        return output

    monkeypatch.setattr(PagedRunner, "run", noting_lengths)
    with httpx.stream("POST", f"{server.url}/infill", json=body | {"stream": True}, timeout=60):
        eventually(lambda: max(lengths, default=0) >= stopped_at)
    eventually(lambda: is_empty(target_load(target)))
    brake.release()
    assert post(server, **body, prompt="y", stop_token_ids=list(range(262))).json()["tokens_cached"] == cached


def test_the_suffix_is_drafted_from_and_changes_nothing(cluster, model):
    target, infill = cluster.target(model, max_model_len=512), Infill("", "ab" * 9)
    options = {"temperature": 0, "allowed_token_ids": list(b"ab"), "bad_words": ["aa", "bb"], "max_tokens": 9}
    options["logit_bias"] = {ord("a"): 100}
    drafted = cluster.client(target, cluster.drafter("suffix"), num_speculative_tokens=7).complete(infill, **options)
    assert drafted.text == "ababababa" == cluster.client(target).complete(infill, **options).text
    assert drafted.finish.acceptance.rounds == 2


def test_a_marker_or_a_line_outside_the_block_ends_the_output(server):
    assert post(server, **GAP, logit_bias={SUFFIX: 100}).json()["stop_type"] == "eos"
    reply = post(server, **GAP, n_indent=2, logit_bias={ord("\n"): 100}).json()
    assert (reply["content"], reply["stop_type"], reply["truncated"]) == ("\n", "limit", False)


def test_what_cannot_be_filled_in_is_refused_by_name(cluster, server):
    error = post(cluster.orchestrator(http=ANY_PORT), **GAP).json()["error"]
    assert error["code"] == 400 and "no fill-in-the-middle tokens" in error["message"]
    assert "input_suffix" in post(server, input_prefix="a").text
    assert "samplers" in post(server, **GAP, samplers=["mirostat"]).text
    assert "must be text" in post(server, "/v1/completions", prompt=[1], suffix="a").text
    assert "maximum context length" in post(server, "/v1/completions", prompt="a", suffix="b" * 600).text
