"""One orchestrator in front of several models: a request goes to the one that it names."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import httpx
import pytest

from draftwire.client import Client
from draftwire.errors import ConfigError, InvalidRequestError, OverloadedError, UnavailableError, UnknownModelError
from draftwire.rpc.address import Address
from draftwire.v1.generation_pb2 import GenerationInfoRequest
from draftwire.v1.generation_pb2_grpc import GenerationStub
from orchestrator.replicas import pool
from tests.support.cluster import ANY_PORT, age_targets, eventually
from tests.support.commands import invoke
from tests.support.metrics import metric
from tests.support.models import FIXTURES, TARGET, copy_model
from tests.support.ports import free_address

HEAD = str(FIXTURES / "speculators-eagle3-a")


def answer(client, **options):
    return client.complete("Hello", seed=1, max_tokens=8, ignore_eos=True, **options)


def post(server, **body):
    return httpx.post(f"{server.url}/v1/completions", json={"prompt": "Hello", "max_tokens": 2, **body}, timeout=60)


def drafters_of(client):
    return {part.model.name: [each.address for each in part.drafters] for part in client.info().models}


def test_the_named_model_answers_and_no_other(cluster, other_model):
    first, second = cluster.target(), cluster.target(other_model, private=True, served_model_name=["b", "alias"])
    server = cluster.orchestrator([first, second], http=ANY_PORT)
    client = Client(server.address)
    expected = [answer(cluster.client(each)).token_ids for each in (first, second)]
    assert expected[0] != expected[1]
    assert [answer(client, model=name).token_ids for name in (TARGET, "b", "alias")] == [*expected, expected[1]]
    assert [post(server, model=name).json()["model"] for name in (TARGET, "alias")] == [TARGET, "b"]
    listed = httpx.get(f"{server.url}/v1/models", timeout=60).json()["data"]
    assert [each["id"] for each in listed] == [TARGET, "b", "alias"]

    with pytest.raises(InvalidRequestError, match=f"must name one: {TARGET}, b"):
        answer(client)
    with pytest.raises(UnknownModelError, match="does not exist"):
        answer(client, model=other_model)
    assert [post(server, **body).status_code for body in ({}, {"model": "c"})] == [400, 404]

    second.stop()
    eventually(lambda: client.info().for_model("alias").targets[0].problem)
    down = post(server, model="b")
    assert down.status_code == 503 and second.address in down.text
    assert post(server).status_code == 400
    assert answer(client, model=TARGET).token_ids == expected[0]

    tokens = [metric(server.url, "generation_tokens_total", model_name=name) for name in (TARGET, "b")]
    assert tokens == [8 + 2 + 8, 8 + 8 + 2] and client.info().generated_tokens == sum(tokens)
    assert metric(server.url, "request_failure_total", model_name="b", cause="unavailable") == 1
    assert metric(server.url, "request_failure_total", model_name="", cause="unknown_model") == 2
    serving = {"role": "target", "state": "serving"}
    assert [metric(server.url, "num_replicas", model_name=name, **serving) for name in (TARGET, "b")] == [1, 0]

    status = invoke("status", "--server", server.address)
    assert status.exit_code == 1 and f"model: {TARGET}," in status.stdout and "model: b (also alias)" in status.stdout
    assert invoke("status", "--server", server.address, "--model-name", TARGET).exit_code == 0


@pytest.mark.parametrize("command", [["generate", "Hello"], ["chat"]])
def test_a_command_names_its_model(cluster, other_model, command):
    targets = [cluster.target(), cluster.target(other_model)]
    both, alone = cluster.orchestrator(targets), cluster.orchestrator(targets[1])
    arguments = *command, "--seed", 1, "--max-tokens", 8, "--server"
    named = invoke(*arguments, both.address, "--model-name", other_model, input="Hello\n")
    assert (named.exit_code, named.stdout) == (0, invoke(*arguments, alone.address, input="Hello\n").stdout)
    unnamed = invoke(*arguments, both.address, input="Hello\n")
    assert unnamed.exit_code == 1 and "must name one" in unnamed.output


def test_the_orchestrators_name_leaves_a_target_its_own(cluster, other_model):
    plain, named = cluster.target(), cluster.target(other_model, private=True, served_model_name=["own"])
    client = cluster.client([plain, named], served_model_name="front")
    for name, target in (("front", plain), ("own", named)):
        assert answer(client, model=name).token_ids == answer(cluster.client(target)).token_ids


def test_the_orchestrators_names_are_not_one_for_each_target(cluster, other_model):
    with pytest.raises(ConfigError, match="give each target its own --served-model-name"):
        cluster.orchestrator([cluster.target(), cluster.target(other_model)], served_model_name=["a", "b"])


def test_a_rollout_changes_one_name_even_to_weights_that_another_has_had_for_longer(cluster, other_model, monkeypatch):
    bystander, old = cluster.target(other_model), cluster.target(private=True, served_model_name=["chat"])
    age_targets(monkeypatch)
    new = cluster.target(other_model, private=True, served_model_name=["chat"])
    client = cluster.client([bystander, old, new])
    states = {part.model.name: {each.address: each.state for each in part.targets} for part in client.info().models}
    assert states["chat"] == {old.address: "draining", new.address: "serving"}
    assert states[other_model] == {bystander.address: "serving"}
    assert answer(client, model="chat").token_ids == answer(client, model=other_model).token_ids
    new.stop()  # a rollback
    assert answer(client, model="chat").token_ids == answer(cluster.client(old)).token_ids


def test_the_same_files_in_two_folders_are_one_model(cluster, tmp_path):
    copy = cluster.target(copy_model(TARGET, tmp_path), private=True)
    client = cluster.client([cluster.target(), copy])
    assert [each.state for each in client.info().for_model(None).targets] == ["serving"] * 2
    copy.stop()
    assert answer(client, model=str(tmp_path)).token_ids == answer(client).token_ids


def test_a_model_whose_dns_records_have_gone_is_down_and_not_unknown(cluster, other_model, monkeypatch):
    leaving = Address.parse(cluster.target(other_model).address)
    name, records = Address("localhost", leaving.port), {leaving}

    async def resolve(asked):
        return set(records) if asked == name else {asked}

    monkeypatch.setattr(pool, "_resolve", resolve)
    monkeypatch.setattr(pool, "_RESOLVE_SECONDS", 0.05)
    monkeypatch.setattr(pool, "_HEALTHY_POLL_SECONDS", 0.05)
    monkeypatch.setattr("orchestrator.orchestrator._ADMISSION_SECONDS", 0.5)
    client = cluster.client([cluster.target(), str(name)])
    records.clear()
    eventually(lambda: len(client.info().targets) == 1)
    with pytest.raises(UnavailableError):
        answer(client, model=other_model)


def test_a_drafter_goes_to_the_models_that_it_is_for(cluster, other_model):
    twin = cluster.target(private=True, served_model_name=["twin"], quantization="int8")  # the head fits it too
    targets = [cluster.target(), twin, cluster.target(other_model)]
    head = cluster.drafter(HEAD, target_model=TARGET)
    assigned = cluster.drafter("suffix", private=True, target_model="twin")
    client = cluster.client(targets, [head, assigned], num_speculative_tokens=2)
    assert drafters_of(client) == {TARGET: [head.address], "twin": [head.address, assigned.address], other_model: []}
    assert answer(client, model=TARGET).finish.acceptance.drafts
    assert not answer(client, model=other_model).finish.acceptance.drafts
    assert "none of the available drafters" in client.info().for_model(other_model).resting


def test_a_head_passes_over_a_model_of_the_same_shape(cluster, tmp_path):
    tuned = copy_model(TARGET, tmp_path / "tuned")
    head = cluster.drafter(HEAD, target_model=TARGET)
    client = cluster.client([cluster.target(), cluster.target(tuned, private=True, quantization="int8")], head)
    assert drafters_of(client) == {TARGET: [head.address], tuned: []}


def test_a_head_waits_for_a_model_that_starts_late(cluster, other_model):
    head, late = cluster.drafter(HEAD, target_model=TARGET), free_address()
    client = cluster.client([cluster.target(other_model), late], head, startup_timeout=0.3, num_speculative_tokens=2)
    eventually(lambda: "has not answered yet, since" in client.info().drafters[0].problem)
    cluster.target(private=True, listen=late)
    eventually(lambda: drafters_of(client) == {other_model: [], TARGET: [head.address]})
    assert answer(client, model=TARGET).finish.acceptance.drafts


def test_one_models_backlog_shuts_out_no_other(cluster, other_model):
    gate = threading.Event()
    drafter = cluster.scripted(lambda tokens, budget: gate.wait(120) and [])
    targets = [cluster.target(), cluster.target(other_model)]
    client = cluster.client(targets, drafter, draft_timeout=120, max_num_seqs=1, max_num_queued=1)
    with ThreadPoolExecutor(2) as threads:
        held = [threads.submit(answer, client, model=TARGET, num_speculative_tokens=1) for _ in range(2)]
        try:
            eventually(lambda: (client.info().running, client.info().waiting) == (1, 1))
            with pytest.raises(OverloadedError):
                answer(client, model=TARGET)
            assert len(answer(client, model=other_model, num_speculative_tokens=0, timeout=60).token_ids) == 8
        finally:
            gate.set()
        assert [len(each.result().token_ids) for each in held] == [8, 8]


@pytest.mark.parametrize(
    "field", [{"model": TARGET}, {"user": "ann"}, {"thinking_token_budget": 0}, {"bad_words": "a"}]
)
def test_a_field_is_not_sent_to_a_server_that_would_ignore_it(cluster, monkeypatch, field):
    client = cluster.client()
    without_models = replace(Client(client.address).info(), names=(), models=())
    monkeypatch.setattr(client, "info", lambda: without_models)
    assert answer(client).token_ids
    with pytest.raises(InvalidRequestError, match="would ignore"):
        answer(client, **field)


def test_info_lists_the_features_that_released_clients_look_for(cluster):
    with grpc.insecure_channel(cluster.orchestrator().address) as channel:
        listed = GenerationStub(channel).Info(GenerationInfoRequest()).features
    assert set(listed) == {"tools", "grammars", "prompt_logprobs", "cache_salt", "text_options", "speculation"}
