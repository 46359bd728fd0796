"""A target is healthy only while tokens come out of it."""

import asyncio
import logging
import threading
from pathlib import Path

import grpc
import pytest
import torch
from safetensors.torch import load_file, save_file

from draftwire.engine import health
from draftwire.engine.backends.cpu import cpu_program
from draftwire.engine.backends.torch import torch_cache
from draftwire.engine.runners.paged import PagedRunner
from draftwire.engine.runners.transformers import module as transformers_module
from draftwire.errors import ConfigError, DraftwireError
from draftwire.process import progress
from draftwire.process.progress import count_step
from orchestrator.replicas import pool, services
from target_service import target as target_module
from target_service.server import TargetServicer
from target_service.target import Target
from tests.faults.programs import is_serving
from tests.faults.streams import Stream, seeded_request
from tests.support.cluster import eventually, is_empty, target_load, wait_for_drafter
from tests.support.models import TARGET, copy_model
from tests.support.ports import free_address
from tests.support.service_calls import Verifying, opening

REQUEST = seeded_request(1, 40, 30)
MARK = [261, 261]


@pytest.mark.parametrize("quantization", ["none", "int8"])
@pytest.mark.parametrize("service", ["target", "drafter"])
def test_weights_that_are_nan_stop_the_start_and_are_named(cluster, tmp_path, service, quantization):
    weights, name = Path(copy_model(TARGET, tmp_path), "model.safetensors"), "model.layers.3.mlp.up_proj.weight"
    tensors = load_file(Path(TARGET, "model.safetensors"))
    tensors[name][5, 7] = torch.nan
    save_file(tensors, weights)
    with pytest.raises(ConfigError, match=f"not finite: {name} holds NaN"):
        getattr(cluster, service)(str(tmp_path), private=True, quantization=quantization)


@pytest.fixture
def afflict(monkeypatch):
    """From the call on, and until the event that it gives is set, the next runner to run has the fault."""
    cured, run, victims = threading.Event(), PagedRunner.run, []

    def afflict(fault):
        def faulty_run(self, segments):
            victims.append(self)
            output = run(self, segments)
            if self is victims[0] and not cured.is_set():
                fault(output, cured)
            return output

        monkeypatch.setattr(PagedRunner, "run", faulty_run)
        return cured

    yield afflict
    cured.set()


FAULTS = {
    "a pass never ends": lambda output, cured: cured.wait(),
    "every pass fails": lambda output, cured: 1 / 0,
    "the logits turn to NaN": lambda output, cured: output.logits.fill_(float("nan")),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_useless_target_says_so_loses_its_streams_and_can_recover(cluster, gate, afflict, fault):
    victim, spare = cluster.target(private=True, pass_timeout=1), free_address()
    wait_for_drafter(client := cluster.client([victim, spare], startup_timeout=0, **gate.flags))
    stream = Stream(client, REQUEST)
    gate.wait()
    cluster.target(private=True, listen=spare)  # with no short timeout, which a busy machine could trip
    cured = afflict(FAULTS[fault])
    gate.opened.set()
    stream.wait().assert_undisturbed(cluster.client())
    eventually(lambda: not is_serving(victim.address))
    cured.set()
    eventually(lambda: is_serving(victim.address) and is_empty(target_load(victim)))
    Stream(cluster.client(victim), REQUEST).assert_undisturbed(cluster.client())


def test_a_broken_target_takes_no_request_back_before_its_watchdog_has_looked(cluster, afflict, monkeypatch):
    monkeypatch.setattr(Target, "problems", lambda self: None)
    victim = cluster.target(private=True)
    afflict(FAULTS["every pass fails"])
    with Verifying(victim) as call:
        call.tell(dict.fromkeys((1, 2), opening([1])), limits={1: 1, 2: 1})
        assert call.error(1).status == "UNAVAILABLE"
    with pytest.raises(grpc.RpcError, match="pass failed"):
        target_load(victim)


def test_a_target_that_stays_stuck_ends(cluster, afflict, monkeypatch):
    target = cluster.target(private=True, pass_timeout=0.1)
    client = cluster.client(target, target_grace=0)
    monkeypatch.setattr(health, "_HOPELESS_SECONDS", 0.5)
    afflict(FAULTS["a pass never ends"])
    Stream(client, REQUEST).wait()
    assert "has made no progress for" in str(eventually(target.failure))


@pytest.mark.parametrize(
    ("runner", "module"), [("cpu", cpu_program), ("torch", torch_cache), ("transformers", transformers_module)]
)
def test_a_slow_pass_that_advances_is_logged_and_left_to_finish(cluster, monkeypatch, caplog, runner, module):
    watchdogs, tick, problems = {}, health.Watchdog._watch_pass, []
    monkeypatch.setattr(health.Watchdog, "_watch_pass", lambda self: watchdogs.update({self._engine.thread: self}))
    client = cluster.client(cluster.target(private=True, runner=runner, pass_timeout=0.7))

    def step_of_two_ticks():
        """A watchdog counts time in ticks of 0.25 s. Each step is within the timeout, and any two are beyond it."""
        watchdog = eventually(lambda: watchdogs.get(threading.current_thread()))
        for _ in range(2):
            tick(watchdog)
            problems.append(watchdog.problem)
        count_step()

    monkeypatch.setattr(module, "count_step", step_of_two_ticks)
    monkeypatch.setattr(cpu_program, "_ROW_OPERATIONS", 100)
    monkeypatch.setattr(health, "_REPORT_SECONDS", 1)
    with caplog.at_level(logging.INFO, "draftwire"):
        assert client.complete([*range(12)], max_tokens=1).token_ids
    assert "a pass of 12 rows has run for 2 s" in caplog.text and not any(problems)


def test_a_slow_start_says_what_it_is_doing(cluster, afflict, monkeypatch, caplog):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.01)
    monkeypatch.setattr(target_module, "_TIMING_SECONDS", 0)
    passes = []

    def last_until_reported(output, cured):
        passes.append(stage := "Timing the passes of" if passes else "Trying")
        eventually(lambda: f"{stage} {TARGET}" in caplog.text)

    afflict(last_until_reported)
    with caplog.at_level(logging.INFO, "draftwire"):
        cluster.target(private=True)
    assert len(passes) == 3  # the trial, and no more timing than the planner needs


def test_a_request_whose_pass_fails_gets_the_error_and_its_neighbours_their_tokens(cluster, monkeypatch):
    target, run, shared = cluster.target(private=True), PagedRunner.run, []
    failed_again = threading.Event()

    def fail_on_the_mark(self, segments):
        failed_again.wait(0.01)  # long enough for the streams to share passes
        if any(list(segment.trunk[:2]) == MARK for segment in segments):
            shared.append(len(segments) > 1)
            raise ZeroDivisionError
        return run(self, segments)

    client = cluster.client(target)
    monkeypatch.setattr(PagedRunner, "run", fail_on_the_mark)
    with pytest.raises(DraftwireError, match="pass failed"):
        client.complete(MARK)
    assert shared == [False] and is_serving(target.address)

    neighbours = [Stream(client, seeded_request(seed, 8, 200)) for seed in range(6)]
    eventually(lambda: all(stream.chunks for stream in neighbours))
    with pytest.raises(DraftwireError, match="pass failed"):
        client.complete(MARK)
    failed_again.set()
    for stream in neighbours:
        stream.wait()
    monkeypatch.undo()
    for stream in neighbours:
        stream.assert_undisturbed(cluster.client())


def test_streams_leave_a_target_that_answers_nothing_but_keepalives(cluster, monkeypatch):
    silent, info = set(), TargetServicer.Info

    async def info_unless_silent(self, request, context):
        while self.loaded._scheduler.runner in silent:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        return await info(self, request, context)

    monkeypatch.setattr(TargetServicer, "Info", info_unless_silent)
    targets = [cluster.target(private=True) for _ in range(2)]
    client, run, cured = cluster.client(targets), PagedRunner.run, threading.Event()

    def fall_silent(self, segments):
        if not silent:
            silent.add(self)
            cured.wait()
        return run(self, segments)

    monkeypatch.setattr(services, "INFO_TIMEOUT", 0.3)
    monkeypatch.setattr(pool, "_SILENCES", 2)
    monkeypatch.setattr(PagedRunner, "run", fall_silent)
    stream = Stream(client, REQUEST)
    try:
        eventually(lambda: not stream.running)
    finally:
        cured.set()
    stream.assert_undisturbed(cluster.client())
