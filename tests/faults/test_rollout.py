"""Changing the weights under one name, under load: no request fails, and none mixes the two."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from draftwire.client import Client
from draftwire.errors import UnavailableError
from orchestrator.rounds.dispatch import Dispatcher
from tests.faults.programs import bring_up, orchestrator_program, target_program
from tests.faults.streams import Stream, seeded_request
from tests.support.cluster import ANY_PORT, age_targets, eventually, wait_for_drafter
from tests.support.models import FIXTURES, TARGET, copy_model
from tests.support.ports import free_address

REQUEST = seeded_request(1, 40, 30)


def test_real_targets_are_replaced_one_by_one_under_load(cluster, other_model, tmp_path):
    targets = [target_program(tmp_path / f"target-{index}.log") for index in range(2)]
    orchestrator = orchestrator_program(tmp_path / "orchestrator.log", targets, [cluster.drafter()])
    orchestrator.add_flags("--served-model-name", "chat")
    streams, done = [], threading.Event()

    def send(client):
        for seed in itertools.cycle(range(6)):
            if done.is_set():
                return
            streams.append(stream := Stream(client, seeded_request(seed, 30, 10 + 10 * seed)))
            stream.wait()
            done.wait(0.05)  # leaves the starting target some of the processor

    def wait_for_more():
        count = len(streams)
        eventually(lambda: len(streams) > count + 4, 120)

    with ThreadPoolExecutor(4) as pool:
        try:
            bring_up([*targets, orchestrator])
            client = Client(orchestrator.address)
            senders = [pool.submit(send, client) for _ in range(4)]
            for target in targets:
                wait_for_more()
                target.terminate()
                assert target.process.wait(120) == 0
                target.add_flags("--model", other_model, "--quantization", "int8")
                bring_up([target])
                eventually(lambda: client.info().model.quantization == "int8")
            wait_for_more()
            done.set()
            for sender in senders:
                sender.result()
        finally:
            done.set()
            for program in (orchestrator, *targets):
                program.kill()

    assert [stream.error for stream in streams if stream.error] == []
    references = cluster.client(), cluster.client(cluster.target(other_model, quantization="int8"))
    by_seed = {stream.request[1]["seed"]: stream for stream in streams}
    expected = {seed: [stream.expected(each).token_ids for each in references] for seed, stream in by_seed.items()}
    models = [expected[stream.request[1]["seed"]].index(stream.tokens) for stream in streams]
    assert models[0] == 0 and models[-1] == 1


def test_an_open_stream_stays_while_new_requests_move(cluster, other_model, gate):
    old, address = cluster.target(private=True), free_address()
    client = cluster.client([old, address], startup_timeout=0, served_model_name="chat", **gate.flags)
    wait_for_drafter(client)
    early = Stream(client, REQUEST)
    gate.wait()
    new = cluster.target(other_model, private=True, listen=address)
    states = {old.address: "draining", address: "serving"}
    eventually(lambda: {each.address: each.state for each in client.info().targets} == states)
    late = Stream(client, REQUEST)
    gate.opened.set()
    early.assert_undisturbed(cluster.client(old))
    late.assert_undisturbed(cluster.client(new))

    new.stop()  # a rollback
    Stream(client, REQUEST).assert_undisturbed(cluster.client(old))


@pytest.mark.parametrize("reverse", [False, True])
def test_an_orchestrator_that_starts_in_a_rollout_takes_the_newer_model(cluster, other_model, monkeypatch, reverse):
    old = cluster.target()
    age_targets(monkeypatch)
    new = cluster.target(other_model, private=True)
    head = cluster.drafter(str(FIXTURES / "speculators-eagle3-a"), target_model=TARGET)  # for the old one alone
    client = cluster.client(
        [new, old] if reverse else [old, new], head, num_speculative_tokens=2, served_model_name="chat"
    )
    stream = Stream(client, REQUEST)
    stream.assert_undisturbed(cluster.client(new))
    assert stream.chunks[-1].finish.acceptance.drafts == 0


@pytest.mark.parametrize("difference", ["weights", "quantization", "runner"])
def test_a_started_stream_never_crosses_over_but_a_queued_one_does(cluster, gate, other_model, monkeypatch, difference):
    flags = {"weights": {"model": other_model}, "quantization": {"quantization": "int8"}, "runner": {"runner": "torch"}}
    old = cluster.target(private=True)
    client = cluster.client(old, target_grace=0.1, max_num_seqs=1, served_model_name="chat", **gate.flags)
    before = client.info().model
    started = Stream(client, REQUEST)
    gate.wait()
    queued = Stream(client, REQUEST)
    eventually(lambda: client.info().waiting)
    replaced, choose_target = threading.Event(), Dispatcher._choose_target

    async def choose_once_replaced(*arguments):
        await asyncio.to_thread(replaced.wait, 120)
        return await choose_target(*arguments)

    monkeypatch.setattr(Dispatcher, "_choose_target", choose_once_replaced)
    old.stop()
    new = cluster.target(private=True, listen=old.address, **flags[difference])
    eventually(lambda: client.info().model != before)
    replaced.set()
    gate.opened.set()
    assert isinstance(started.wait().error, UnavailableError) and difference in str(started.error)
    assert len(started.tokens) == 1
    queued.assert_undisturbed(cluster.client(new))


def test_a_new_context_length_takes_effect(cluster):
    long, address = cluster.target(), free_address()
    client = cluster.client([long, address], startup_timeout=0)
    short = cluster.target(private=True, listen=address, max_model_len=64)
    eventually(lambda: client.info().model.max_model_len == 64)
    assert client.complete("Hi", ignore_eos=True).finish.usage.completion_tokens == 62
    short.stop()
    eventually(lambda: client.info().model.max_model_len == 2048)


def test_a_new_template_and_new_defaults_take_effect(cluster, tmp_path):
    edited = copy_model(TARGET, tmp_path, generation_config={"max_new_tokens": 3})
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    old, address = cluster.target(), free_address()
    server = cluster.orchestrator([old, address], http=ANY_PORT, startup_timeout=0, served_model_name="chat")
    client = Client(server.address)
    bare = client.complete("Hi", max_tokens=1).finish.usage.prompt_tokens
    cluster.target(edited, private=True, listen=address)
    eventually(lambda: not any(each.problem for each in client.info().targets))
    body = {"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True}
    usage = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=60).json()["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (bare, 3)
