"""A stream whose first token is long in coming has its headers, and is not silent."""

import anthropic
import httpx
import openai
import pytest

from draftwire.client import Client
from orchestrator.api import event_stream
from tests.faults.streams import Stream, seeded_request
from tests.support.cluster import ANY_PORT, eventually
from tests.support.hostile import with_schema

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(event_stream, "STATUS_WAIT_SECONDS", 0)
    monkeypatch.setattr(event_stream, "KEEP_ALIVE_SECONDS", 0.01)


@pytest.fixture
def busy(cluster, gate):
    """A server whose one turn is taken until the gate opens."""
    server = cluster.orchestrator(http=ANY_PORT, max_num_seqs=1, served_model_name="tiny", **gate.flags)
    Stream(Client(server.address), seeded_request(1, 8, 4))
    gate.wait()
    return server


@pytest.mark.parametrize(
    ("route", "body", "keep_alive", "end"),
    [
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 2}, ": keep-alive", "data: [DONE]"),
        ("/v1/chat/completions", {"messages": CHAT, "max_tokens": 2}, ": keep-alive", "data: [DONE]"),
        ("/v1/messages", {"messages": CHAT, "max_tokens": 2}, "event: ping", "event: message_stop"),
        (
            "/v1/responses",
            {"input": "Hi", "max_output_tokens": 2, "ignore_eos": True},
            "event: response.in_progress",
            "event: response.incomplete",
        ),
    ],
)
def test_each_dialect_repeats_its_keep_alive_until_the_first_token(busy, gate, route, body, keep_alive, end):
    with httpx.stream("POST", busy.url + route, json=body | {"stream": True}, timeout=60) as response:
        assert response.status_code == 200 and response.headers["x-request-id"]
        lines = response.iter_lines()
        assert all(keep_alive in lines for _ in range(3))
        gate.opened.set()
        assert end in lines


def test_the_sdks_read_past_keep_alives(busy, gate):
    ours = openai.OpenAI(base_url=f"{busy.url}/v1", api_key="unused", max_retries=0)
    theirs = anthropic.Anthropic(base_url=busy.url, api_key="unused", max_retries=0)
    extra = {"model": "tiny", "extra_body": {"ignore_eos": True}}
    with (
        ours.chat.completions.create(messages=CHAT, max_tokens=3, stream=True, **extra) as chat,
        ours.responses.stream(input="Hi", max_output_tokens=3, **extra) as response,
        theirs.messages.stream(messages=CHAT, max_tokens=3, **extra) as message,
    ):
        gate.opened.set()
        assert list(chat)[-1].choices[0].finish_reason == "length"
        numbers = [event.sequence_number for event in response]
        assert numbers == list(range(len(numbers)))
        assert message.get_final_message().usage.output_tokens == 3


def test_a_refusal_by_the_orchestrator_or_of_a_grammar_is_still_a_status(cluster):
    server = cluster.orchestrator(http=ANY_PORT)
    route, bad_grammar = with_schema({"type": 5})
    for body in (bad_grammar, {"prompt": [1] * 100_000}):
        assert httpx.post(server.url + route, json=body | {"stream": True}, timeout=60).status_code == 400


def test_a_grammar_that_is_refused_after_the_headers_ends_the_stream_with_its_cause(busy, gate, monkeypatch):
    monkeypatch.setattr(event_stream, "GRAMMAR_STATUS_WAIT_SECONDS", 0)
    api = openai.OpenAI(base_url=f"{busy.url}/v1", api_key="unused", max_retries=0)
    stream = api.completions.create(model="tiny", prompt="Hi", stream=True, extra_body={"guided_regex": "("})
    gate.opened.set()
    with pytest.raises(openai.APIError, match="regex"):
        list(stream)


def test_a_client_that_leaves_while_it_waits_gives_up_its_place(busy):
    client, body = Client(busy.address), {"prompt": "Hi", "stream": True}
    with httpx.stream("POST", f"{busy.url}/v1/completions", json=body, timeout=60):
        assert client.info().waiting == 1
    eventually(lambda: client.info().waiting == 0)
