"""The flags that give requests their defaults."""

import json
import socket

import pytest

from draftwire.client import Chat, Client
from draftwire.errors import ConfigError
from orchestrator.defaults import RequestDefaults
from orchestrator.options import RoundOptions
from tests.support.cluster import with_flags
from tests.support.models import TARGET, copy_model

HOT = {"temperature": 30.0, "top_k": 50}
SHORT = {"max_tokens": 8, "ignore_eos": True}


def tokens(client, **fields):
    return client.complete("Hi", **{"seed": 1, **SHORT, **fields}).token_ids


def test_an_override_is_what_a_request_gets_unless_it_says_otherwise(cluster):
    plain, overridden = cluster.client(), cluster.client(override_generation_config=json.dumps(HOT))
    assert tokens(overridden) == tokens(plain, **HOT) != tokens(plain)
    assert tokens(overridden, temperature=0) == tokens(plain, temperature=0)


def test_max_new_tokens_is_also_a_limit(cluster):
    client = cluster.client(override_generation_config='{"max_new_tokens": 5}')
    assert [len(tokens(client, max_tokens=asked)) for asked in (None, 3, 9)] == [5, 3, 5]


def test_the_models_own_defaults_can_be_dropped_or_replaced(cluster, tmp_path):
    model = tmp_path / "model"
    copy_model(TARGET, model)
    (model / "generation_config.json").write_text(json.dumps({**HOT, "bos_token_id": 1}))
    hot_model, plain = cluster.target(str(model), private=True), cluster.client()
    assert tokens(cluster.client(hot_model)) == tokens(cluster.client(generation_config=str(model)))
    assert tokens(cluster.client(hot_model, generation_config="vllm")) == tokens(plain, temperature=1)


def test_a_templates_variables_have_defaults(cluster):
    client = cluster.client(chat_template="{{ a }} {{ b }}", default_chat_template_kwargs='{"a": "x", "b": "y"}')
    chat = Chat([{"role": "user", "content": "Hi"}], {"b": "z"})
    expected = client.complete("x z", seed=1, add_special_tokens=False, **SHORT)
    assert client.complete(chat, seed=1, **SHORT).token_ids == expected.token_ids


def test_a_servers_seed_repeats_its_answers_and_still_varies_them(cluster):
    def answers(client):
        return [client.complete("Hi", **HOT, **SHORT).token_ids for _ in range(2)]

    first = answers(cluster.client(seed=7))
    assert first == answers(cluster.client(seed=7)) and first[0] != first[1]


def test_a_default_grpc_port_that_is_taken_gives_way_to_a_free_one(cluster):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = f"127.0.0.1:{taken.getsockname()[1]}"
        server = cluster.orchestrator(listen=busy, any_port_if_taken=True)
        assert server.address != busy and len(tokens(Client(server.address))) == 8


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"temprature": 1}, "'temprature' is not one of temperature"),
        ({"temperature": "hot"}, "temperature must be a number"),
        ({"top_p": 2}, "top_p must be from 0 to 1"),
        ({"max_new_tokens": 0}, "max_new_tokens must be a whole number from 1 up"),
    ],
)
def test_a_wrong_override_is_refused_at_the_start(fields, cause):
    with pytest.raises(ConfigError, match=f"--override-generation-config: {cause}"):
        RequestDefaults(with_flags(RoundOptions(), override_generation_config=json.dumps(fields)))
