"""The real services on loopback, all in this process, which makes them quick to start."""

import asyncio
import dataclasses
import json
import threading
import time
from collections import namedtuple
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import grpc

from draft_service.options import DraftOptions
from draft_service.server import serve_drafter
from draftwire.client import Client
from draftwire.info import PROTOCOL
from draftwire.process.reporting import Reporter
from draftwire.v1 import draft_pb2, draft_pb2_grpc, target_pb2, target_pb2_grpc
from draftwire.wire import draft as draft_wire
from orchestrator.options import OrchestratorOptions
from orchestrator.server import serve_orchestrator
from target_service.options import TargetOptions
from target_service.server import serve_target
from tests.support.models import TARGET, VOCAB
from tests.support.ports import free_address

ANY_PORT = "127.0.0.1:0"

Tree = namedtuple("Tree", "tokens parents chances")


def with_flags(group, **flags):
    """A nested group of options, from flags named as on the command line."""

    def fill(group):
        changes = {}
        for field in dataclasses.fields(group):
            if dataclasses.is_dataclass(value := getattr(group, field.name)):
                changes[field.name] = fill(value)
            elif field.name in flags:
                changes[field.name] = flags.pop(field.name)
        return dataclasses.replace(group, **changes)

    filled = fill(group)
    assert not flags, f"unknown flags {flags}"
    return filled


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


class Server(Reporter):
    """One program, running as a task."""

    def __init__(self, loop, serve):
        super().__init__()
        self._loop = loop
        self._ready = Future()
        self._task = self._call(self._start(serve))
        self.announcement = self._ready.result(timeout=300)

    def listening(self, address):
        self.address = address

    def ready(self, message):
        self._ready.set_result(message)

    @property
    def url(self):
        return self.announcement.rpartition(" ")[2]

    def failure(self):
        return self._task.done() and self._task.exception()

    def stop(self):
        async def cancel():
            if self._task.cancel():
                with suppress(asyncio.CancelledError):
                    await self._task

        self._call(cancel())

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(timeout=60)

    async def _start(self, serve):
        task = asyncio.create_task(serve(self))
        task.add_done_callback(lambda _: self._ready.done() or self._ready.set_exception(task.exception()))
        return task


class ScriptedDrafter(draft_pb2_grpc.DraftServicer):
    """Proposes whatever `script(tokens, budget)` returns, unchecked: a list of tokens as a chain, or a `Tree`.

    Each sequence's script runs on a thread of its own, and has a reply of its own.
    """

    def __init__(self, script):
        self._script = script
        self._threads = ThreadPoolExecutor(64)

    async def Info(self, request, context):
        model = {"name": "scripted", "vocab_size": VOCAB}
        return draft_pb2.DraftInfoResponse(method="scripted", model=model, protocol=PROTOCOL)

    async def Propose(self, requests, context):
        sequences, writing = {}, asyncio.Lock()

        async def answer(sequence, tokens, budget):
            tree = await asyncio.get_running_loop().run_in_executor(self._threads, self._script, tokens, budget)
            if not isinstance(tree, Tree):
                tree = Tree(tree, range(-1, len(tree) - 1), [1.0] * len(tree))
            trees = {"sequences": [sequence], "bases": [len(tokens)], "counts": [len(tree.tokens)], **tree._asdict()}
            async with writing:
                await context.write(draft_pb2.ProposeResponse(trees=trees))

        async with asyncio.TaskGroup() as tasks:
            async for message in requests:
                request = draft_wire.decode_request(message)
                sequences |= {each.sequence.id: list(each.sequence.opening.tokens) for each in request.opened}
                for sequence, tokens in request.tokens.items():
                    sequences[sequence] += tokens
                for ask in request.asks:
                    for sequence in ask.sequences:
                        tasks.create_task(answer(sequence, list(sequences[sequence]), ask.budget))

    async def serve(self, reporter):
        server = grpc.aio.server()
        draft_pb2_grpc.add_DraftServicer_to_server(self, server)
        reporter.listening(f"127.0.0.1:{server.add_insecure_port(ANY_PORT)}")
        await server.start()
        reporter.ready("scripted")
        try:
            await asyncio.Future()
        finally:
            await server.stop(0)


class Cluster:
    """Targets and drafters are shared between tests that ask for the same flags, unless they are `private`."""

    def __init__(self):
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._shared = {}
        self._private = []

    def target(self, model=TARGET, private=False, **flags):
        return self._service(serve_target, TargetOptions(), private, model=model, **flags)

    def drafter(self, model=TARGET, private=False, **flags):
        return self._service(serve_drafter, DraftOptions(), private, model=model, **flags)

    def scripted(self, script):
        return self._own(ScriptedDrafter(script).serve)

    def orchestrator(self, target=None, drafter=None, **flags):
        def addresses(servers):
            return [
                getattr(server, "address", server) for server in (servers if isinstance(servers, list) else [servers])
            ]

        flags = {"listen": ANY_PORT, "drain_seconds": 0, "draft": addresses(drafter) if drafter else None, **flags}
        options = with_flags(OrchestratorOptions(), target=addresses(target or self.target()), **flags)
        return self._own(lambda reporter: serve_orchestrator(options, reporter))

    def client(self, target=None, drafter=None, **flags):
        return Client(self.orchestrator(target, drafter, **flags).address)

    def end_test(self):
        while self._private:
            self._private.pop().stop()

    def close(self):
        for server in self._shared.values():
            server.stop()

    def _own(self, serve):
        self._private.append(Server(self._loop, serve))
        return self._private[-1]

    def _service(self, serve, defaults, private, **flags):
        # A private service may be stopped while an orchestrator still calls it, and no other must get its port then.
        listen = free_address() if private else ANY_PORT
        options = with_flags(defaults, **{"listen": listen, "drain_seconds": 0, "threads": 1, "device": "cpu", **flags})
        if private:
            return self._own(lambda reporter: serve(options, reporter))
        if options not in self._shared:
            self._shared[options] = Server(self._loop, lambda reporter: serve(options, reporter))
        return self._shared[options]


def target_load(server):
    with grpc.insecure_channel(server.address) as channel:
        return target_pb2_grpc.TargetStub(channel).Info(target_pb2.TargetInfoRequest()).load


def drafter_load(server):
    with grpc.insecure_channel(server.address) as channel:
        return draft_pb2_grpc.DraftStub(channel).Info(draft_pb2.DraftInfoRequest()).load


def is_empty(load):
    return load.open_sequences == 0 and load.free_cache_tokens == load.cache_tokens


def wait_for_drafter(client):
    """With --startup-timeout 0, an orchestrator serves before it has heard from its drafter."""
    eventually(lambda: any(not each.problem for each in client.info().drafters))


def age_targets(monkeypatch):
    """The running ones become an hour older than the next, so that no slow reply can blur which is the newest."""
    later = SimpleNamespace(monotonic=lambda: time.monotonic() + 3600, perf_counter=time.perf_counter)
    monkeypatch.setattr("target_service.target.time", later)


def read_trace(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
