"""Takes requests from either API, queues their choices, and runs each one's rounds."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace

from draftwire.errors import DeadlineError, FatalRequestError, OverloadedError
from draftwire.generation import FEATURES, Chunk, Request, ServerInfo
from draftwire.info import Load, ModelInfo
from orchestrator.choice import Choice
from orchestrator.fatal_requests import FatalRequests
from orchestrator.loop import run_rounds
from orchestrator.metrics import OrchestratorMetrics
from orchestrator.openings import open_choices
from orchestrator.options import OrchestratorOptions
from orchestrator.planning.planner import Planner
from orchestrator.replicas.identities import ServedModel
from orchestrator.replicas.services import Services
from orchestrator.streams.draft_stream import DraftStream
from orchestrator.streams.target_stream import ModelReplacedError, TargetStream
from orchestrator.text.chat.chat_template import read_template
from orchestrator.text.parsing.forms import Parsers
from orchestrator.trace import Trace

log = logging.getLogger(__name__)

_ADMISSION_SECONDS = 2.0  # a new request waits this long for a target, which covers a replica that is being rechecked
_BUFFERED_CHUNKS = 256
_STALL_SECONDS = 60.0


class Orchestrator:
    def __init__(self, options: OrchestratorOptions) -> None:
        rounds = options.rounds
        self.options = options
        self.ready = False
        self._planner = Planner(rounds)
        template = rounds.chat_template and read_template(rounds.chat_template)
        parsers = Parsers(rounds.reasoning_parser, rounds.tool_call_parser)
        self.services = Services(options.services, template, options.server.supervised, self._planner.check, parsers)
        self.metrics = OrchestratorMetrics()
        self._fatal = FatalRequests()
        self._trace = Trace(rounds.trace) if rounds.trace else None
        self._turns = asyncio.Semaphore(options.services.max_num_seqs)
        self._admitted = self._running = 0
        self.metrics.gauge("num_requests_running", "Choices being generated.", lambda: self._running)
        self.metrics.gauge("num_requests_waiting", "Choices in the queue.", lambda: self._admitted - self._running)
        self.metrics.cache_gauge(self._target_load)

    @property
    def healthy(self) -> bool:
        return self.ready and bool(self.services.targets.usable())

    @property
    def model_name(self) -> str:
        return self._name_of(self.services.model)

    def answers_to(self, name: str) -> bool:
        """A replaced model's name stays good, or a rollout would fail the clients that send it."""
        served = self.options.front.served_model_name
        return name == served if served else name in self.services.identities.names

    async def start(self) -> None:
        await self.services.started()
        self.ready = True

    def info(self) -> ServerInfo:
        services, model = self.services, self.services.model
        return ServerInfo(
            replace(model.target.model, name=self.model_name) if model else ModelInfo(),
            bool(model and model.vocabulary.templates),
            tuple(replica.describe() for replica in services.targets.replicas.values()),
            tuple(replica.describe() for replica in services.drafters.replicas.values()),
            self._running,
            self._admitted - self._running,
            self.metrics.acceptance,
            self.metrics.generated_tokens,
            FEATURES,
        )

    async def generate(
        self, requests: Sequence[Request], name: str = "", on_model: Callable[[str], None] = lambda name: None
    ) -> AsyncGenerator[Chunk]:
        """The chunks of all the choices, numbered across the requests, as they come. Closing this cancels them.

        All come from one model, whose name `on_model` is told before the first.
        """
        name, arrived = name or secrets.token_hex(8), time.monotonic()
        while True:
            self._require_room(1)
            model = await self.services.require_target(_ADMISSION_SECONDS if self.services.model else 0)
            on_model(self._name_of(model))
            choices = await asyncio.to_thread(self._open, requests, name, model)
            self._require_room(len(choices))
            with suppress(ModelReplacedError):
                async with aclosing(self._run_all(choices, name, model, arrived)) as chunks:
                    async for chunk in chunks:
                        yield chunk
                return

    def close(self) -> None:
        if self._trace:
            self._trace.close()

    def _name_of(self, model: ServedModel | None) -> str:
        return self.options.front.served_model_name or (model.target.model.name if model else "")

    def _open(self, requests: Sequence[Request], name: str, model: ServedModel) -> list[Choice]:
        choices = open_choices(requests, name, model.vocabulary, model.target.model, model.target.features)
        for choice in choices:
            self._fatal.check(choice)
        return choices

    async def _run_all(
        self, choices: Sequence[Choice], name: str, model: ServedModel, arrived: float
    ) -> AsyncGenerator[Chunk]:
        prompt_cached = asyncio.Event()
        events: asyncio.Queue[Chunk | BaseException] = asyncio.Queue()
        space = asyncio.Semaphore(_BUFFERED_CHUNKS)

        async def produce(choice: Choice) -> None:
            if choice is not choices[0]:
                await prompt_cached.wait()  # the other choices find the prompt in the first one's cache
            async with aclosing(self._run(choice, model, arrived, choice is choices[0])) as own:
                async for chunk in own:
                    prompt_cached.set()
                    # A turn later, so that the next round's request leaves before this chunk does.
                    asyncio.get_running_loop().call_soon(events.put_nowait, chunk)
                    await _take(space)

        def ended(task: asyncio.Task[None]) -> None:
            self._admitted -= 1
            if not task.cancelled() and (error := task.exception()):
                events.put_nowait(error)

        self._admitted += len(choices)
        tasks = [asyncio.create_task(produce(choice)) for choice in choices]
        for task in tasks:
            task.add_done_callback(ended)
        unfinished = len(tasks)
        try:
            while unfinished:
                if isinstance(event := await events.get(), BaseException):
                    raise event
                space.release()
                unfinished -= event.finish is not None
                yield event
        finally:
            if unfinished:
                log.info("request %s ended early", name)
                for task in tasks:
                    task.cancel()

    async def _run(self, choice: Choice, model: ServedModel, arrived: float, leading: bool) -> AsyncGenerator[Chunk]:
        async with self._turns:
            self.metrics.queue_time.observe(time.monotonic() - arrived)
            self._running += 1
            # Any replica may take it over that has what it needs, though the others may have more.
            model = replace(model, target=replace(model.target, features=choice.opening().target_features))
            drafter = DraftStream(self.services, choice, model.target)
            target = TargetStream(self.services, choice, model, leading=leading)
            rounds = run_rounds(choice, self._planner.plan(model.target), drafter, target)
            prompt_length = len(choice.tokens)
            try:
                async for round in rounds:
                    age = time.monotonic() - arrived
                    self.metrics.record(round, round.committed == prompt_length, age)
                    if self._trace:
                        self._trace.record(round)
                    if finish := round.chunk.finish:
                        counts = prompt_length, choice.generated, finish.acceptance.rounds, age, finish.reason
                        log.info("request %s: %d prompt tokens, %d new in %d rounds, %.2f s, %s", choice.name, *counts)
                    yield round.chunk
            except FatalRequestError:
                self._fatal.add(choice)
                raise
            finally:
                self._running -= 1
                await rounds.aclose()

    def _require_room(self, choices: int) -> None:
        queued = self.options.front.max_num_queued
        if self._admitted + choices > self.options.services.max_num_seqs + queued:
            raise OverloadedError(f"the queue is full: it holds {queued} choices; try again later")

    def _target_load(self) -> Load:
        loads = [replica.info.load for replica in self.services.targets.usable() if replica.info]
        return Load(0, sum(load.cache_tokens for load in loads), sum(load.free_cache_tokens for load in loads))


async def _take(space: asyncio.Semaphore) -> None:
    """Wait while the client is behind, but do not let one that has stopped reading keep its turn for ever."""
    try:
        async with asyncio.timeout(_STALL_SECONDS if space.locked() else None):
            await space.acquire()
    except TimeoutError:
        raise DeadlineError(f"the client read nothing for {_STALL_SECONDS:.0f} seconds") from None
