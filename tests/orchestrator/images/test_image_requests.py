import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import httpx
import openai
import pytest

from draftwire.client import Chat, Client, Image
from draftwire.errors import OverloadedError
from tests.support.cluster import ANY_PORT
from tests.support.commands import invoke
from tests.support.towers import data_url, picture, saved

DATA = saved(picture(1))
URL = data_url(DATA, "image/jpeg")  # which it is not
BLOCK = {
    "type": "image",
    "source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(DATA).decode()},
}
QUESTION = {"type": "text", "text": "What?"}
GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.fixture
def server(cluster, vision_model):
    target = cluster.target(vision_model("idefics3"))
    return cluster.orchestrator(target, http=ANY_PORT, served_model_name=["m"], allowed_media_domains=["127.0.0.1"])


@pytest.fixture
def expected(server):
    return Client(server.address).complete(
        Chat([{"role": "user", "content": [Image(DATA), "What?"]}]), **GREEDY, echo=True
    )


def chat_body(url):
    return {
        "messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, QUESTION]}],
        **GREEDY,
    }


def answer_to(server, url):
    return httpx.post(f"{server.url}/v1/chat/completions", json=chat_body(url), timeout=300)


def prompt_of(server, messages):
    tokens = httpx.post(f"{server.url}/tokenize", json={"messages": messages}, timeout=300).json()["tokens"]
    return httpx.post(f"{server.url}/detokenize", json={"tokens": tokens}, timeout=300).json()["prompt"]


def test_an_image_becomes_its_tiles_between_the_models_own_marks(expected):
    fence, tile = "<fake_token_around_image>", "<image>" * 16
    rows = ["".join(f"{fence}<row_{row}_col_{column}>{tile}" for column in (1, 2)) for row in (1, 2)]
    assert expected.prompt == f"user:{rows[0]}\n{rows[1]}\n\n{fence}<global-img>{tile}{fence}What?;assistant:"


def test_every_dialect_gives_the_same_answer(server, expected):
    tokens = len(expected.prompt_token_ids)
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    chat = client.chat.completions.create(model="m", **chat_body(URL))
    assert (chat.choices[0].message.content, chat.usage.prompt_tokens) == (expected.text, tokens)
    parts = [{"type": "input_image", "image_url": URL, "detail": "auto"}, {"type": "input_text", "text": "What?"}]
    response = client.responses.create(
        model="m", input=[{"role": "user", "content": parts}], temperature=0, max_output_tokens=8
    )
    assert (response.output_text, response.usage.input_tokens) == (expected.text, tokens)
    messages = anthropic.Anthropic(base_url=server.url, api_key="none").messages
    asked = {"model": "m", "messages": [{"role": "user", "content": [BLOCK, QUESTION]}]}
    assert messages.create(**asked, max_tokens=8, extra_body={"temperature": 0}).content[0].text == expected.text
    assert messages.count_tokens(**asked).input_tokens == tokens


def test_the_commands_give_it_too(server, expected, tmp_path):
    (tmp_path / "a.png").write_bytes(DATA)
    flags = "--server", server.address, "--temperature", "0", "--max-tokens", "8"
    shown = invoke("generate", "What?", "--image", str(tmp_path / "a.png"), *flags)
    assert shown.exit_code == 0 and shown.stdout != invoke("generate", "What?", *flags).stdout
    line = {"custom_id": "a", "url": "/v1/chat/completions", "body": chat_body(URL)}
    (tmp_path / "in").write_text(json.dumps(line))
    invoke("batch", str(tmp_path / "in"), str(tmp_path / "out"), "--server", server.address)
    (choice,) = json.loads((tmp_path / "out").read_text())["response"]["body"]["choices"]
    assert choice["message"]["content"] == expected.text
    refused = invoke("generate", "What?", "--image", str(tmp_path / "in"), *flags)
    assert refused.exit_code and "in is not a JPEG" in " ".join(refused.output.split())


def test_a_tools_result_may_hold_an_image_in_every_dialect(server):
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    user = {"role": "user", "content": "Look"}
    result = {
        "role": "tool",
        "tool_call_id": "c",
        "content": [QUESTION, {"type": "image_url", "image_url": {"url": URL}}],
    }
    messages = [user, {"role": "assistant", "tool_calls": [call]}, result]
    prompt = prompt_of(server, messages)
    assert "tool:What?<fake_token_around_image>" in prompt and prompt.count("<image>") == 80
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]}
    block = {"type": "tool_result", "tool_use_id": "c", "content": [QUESTION, BLOCK]}
    output = {
        "type": "function_call_output",
        "call_id": "c",
        "output": [QUESTION, {"type": "input_image", "image_url": URL}],
    }
    bodies = {
        "/tokenize": {"messages": messages},
        "/v1/messages/count_tokens": {"messages": [user, use, {"role": "user", "content": [block]}]},
        "/v1/responses/input_tokens": {
            "input": [user, {"type": "function_call", "call_id": "c", **call["function"]}, output]
        },
    }
    replies = [httpx.post(server.url + route, json=body, timeout=300).json() for route, body in bodies.items()]
    assert replies[0]["count"] == replies[1]["input_tokens"] == replies[2]["input_tokens"]


def test_a_template_with_no_place_for_images_gets_them_in_its_text(cluster, vision_model):
    template = "{% for message in messages %}{{ '[' + message.content + ']' }}{% endfor %}"
    server = cluster.orchestrator(cluster.target(vision_model("gemma3")), http=ANY_PORT, chat_template=template)
    soft = "<image_soft_token>" * 16
    assert prompt_of(server, chat_body(URL)["messages"]) == f"[\n\n<start_of_image>{soft}<end_of_image>\n\nWhat?]"


def test_text_that_spells_the_marker_stays_text(server):
    chat = Chat([{"role": "user", "content": ["<image>", Image(DATA)]}])
    assert Client(server.address).complete(chat, max_tokens=1, echo=True).prompt_token_ids.count(262) == 80


def test_only_images_may_make_a_request_large(server, expected):
    padded = DATA + bytes(5 << 20)
    assert answer_to(server, data_url(padded)).json()["choices"][0]["message"]["content"] == expected.text
    client = Client(server.address)
    assert (
        client.complete(Chat([{"role": "user", "content": [Image(padded), "What?"]}]), **GREEDY).text == expected.text
    )
    with pytest.raises(OverloadedError, match="without its images, the request is larger than"):
        client.complete(Chat([{"role": "user", "content": [Image(DATA), "x" * (5 << 20)]}]))
    refusal = httpx.post(
        f"{server.url}/v1/chat/completions", json=chat_body(URL) | {"user": "x" * (5 << 20)}, timeout=60
    )
    assert refusal.status_code == 413


@pytest.fixture
def site():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested.append(self.path)
            moves = {"/moved": "/a.png", "/away": f"http://localhost:{port}/secret", "/loop": "/loop"}
            self.send_response(302 if self.path in moves else 200 if self.path == "/a.png" else 404)
            self.send_header("Location", moves.get(self.path, ""))
            self.end_headers()
            self.wfile.write(DATA)

        def log_message(self, *arguments):
            pass

    requested = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        port = listener.server_port
        threading.Thread(target=listener.serve_forever, args=[0.01], daemon=True).start()
        yield port, requested
        listener.shutdown()


def test_an_image_is_fetched_only_from_an_allowed_host(cluster, vision_model, server, expected, site, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    port, requested = site
    assert (
        answer_to(server, f"http://127.0.0.1:{port}/moved").json()["choices"][0]["message"]["content"] == expected.text
    )
    by_default = cluster.orchestrator(cluster.target(vision_model("idefics3")), http=ANY_PORT)
    for asked, url, cause in [
        (by_default, f"http://127.0.0.1:{port}/secret", "--allowed-media-domains"),
        (server, f"http://localhost:{port}/secret", "not fetched from localhost"),
        (server, f"http://127.0.0.1@localhost:{port}/secret", "not fetched from localhost"),
        (server, f"http://127.0.0.1:{port}/away", "not fetched from localhost"),
        (server, f"http://127.0.0.1:{port}/loop", "redirected more than 5 times"),
        (server, f"http://127.0.0.1:{port}/none", "answered 404"),
        (server, "file:///a.png", "reads no local file"),
    ]:
        refusal = answer_to(asked, url)
        assert refusal.status_code == 400 and cause in refusal.json()["error"]["message"]
    assert "/secret" not in requested
