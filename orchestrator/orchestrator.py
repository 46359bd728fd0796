"""Takes requests from either API, queues their choices, and runs each one's rounds."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from dataclasses import replace

from draftwire.errors import FatalRequestError, OverloadedError, UnavailableError, UnknownModelError
from draftwire.generation import FEATURES, Chunk, Request, ServerInfo
from draftwire.info import ModelInfo
from draftwire.process.telemetry.spans import Span
from orchestrator.choice import Choice
from orchestrator.chunk_buffer import ChunkBuffer
from orchestrator.fatal_requests import FatalRequests
from orchestrator.loop import run_rounds
from orchestrator.metrics import OrchestratorMetrics
from orchestrator.openings import open_choices
from orchestrator.options import OrchestratorOptions
from orchestrator.planning.outlook import Outlook
from orchestrator.planning.planner import Planner
from orchestrator.replicas.identities import ServedModel
from orchestrator.replicas.overview import describe_replicas, want_of_drafter
from orchestrator.replicas.services import Services
from orchestrator.request_record import RequestRecord
from orchestrator.round import Round
from orchestrator.streams.draft_stream import DraftStream
from orchestrator.streams.target_stream import ModelReplacedError, TargetStream
from orchestrator.text.chat.chat_template import read_template
from orchestrator.text.parsing.forms import Parsers
from orchestrator.trace import Trace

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
        self.metrics.model_name = lambda: self.model_name
        self.metrics.watch(self.info)

    @property
    def healthy(self) -> bool:
        return self.ready and bool(self.services.targets.usable())

    @property
    def model_name(self) -> str:
        return self._name_of(self.services.model)

    def answers_to(self, name: str) -> bool:
        """A replaced model's name stays good, or a rollout would fail the clients that send it."""
        return name in (self.options.front.model_names() or self.services.identities.names)

    def require_model(self, name: str | None) -> ServedModel:
        """The one that answers a client who asks for `name`, or for none in particular."""
        model = self.services.model
        if not model:
            raise UnavailableError(f"no target has answered yet ({self.services.targets.problems()})")
        if name and not self.answers_to(name):
            raise UnknownModelError(f"the model {name[:200]} does not exist; this server has {self.model_name}")
        return model

    async def start(self) -> None:
        await self.services.started()
        self.ready = True

    def info(self) -> ServerInfo:
        services, model = self.services, self.services.model
        outlook = self._planner.outlook(model.target) if model else Outlook()
        no_drafter = want_of_drafter(services)
        return ServerInfo(
            replace(model.target.model, name=self.model_name) if model else ModelInfo(),
            bool(model and model.vocabulary.templates),
            describe_replicas(services, services.targets),
            describe_replicas(services, services.drafters),
            self._running,
            self._admitted - self._running,
            self.metrics.acceptance,
            self.metrics.generated_tokens,
            FEATURES,
            None if no_drafter else outlook.speedup,
            no_drafter or outlook.resting,
            services.targets.failovers,
            services.drafters.failovers,
        )

    async def generate(
        self,
        requests: Sequence[Request],
        name: str = "",
        on_model: Callable[[str], None] = lambda name: None,
        span: Span | None = None,
    ) -> AsyncGenerator[Chunk]:
        """The chunks of all the choices, numbered across the requests, as they come. Closing this cancels them.

        All come from one model, whose name `on_model` is told before the first.
        """
        record = RequestRecord(name, self.metrics, span)
        while True:
            self._require_room(1)
            model = await self.services.require_target(_ADMISSION_SECONDS if self.services.model else 0)
            record.model_name = self._name_of(model)
            on_model(record.model_name)
            choices = await asyncio.to_thread(self._open, requests, record, model)
            self._require_room(len(choices))
            with suppress(ModelReplacedError), self._started(choices, model, record) as buffer:
                unfinished = len(choices)
                while unfinished:
                    if not buffer.items:
                        await buffer.arrival(self._running)
                    chunk = buffer.take()
                    unfinished -= chunk.finish is not None
                    yield chunk
                record.finished()
                return

    def close(self) -> None:
        if self._trace:
            self._trace.close()

    def _name_of(self, model: ServedModel | None) -> str:
        names = self.options.front.model_names()
        return names[0] if names else model.target.model.name if model else ""

    def _open(self, requests: Sequence[Request], record: RequestRecord, model: ServedModel) -> list[Choice]:
        target = model.target
        choices = open_choices(requests, record.name, model.vocabulary, target.model, target.features, record.metadata)
        for choice in choices:
            self._fatal.check(choice)
        return choices

    @contextmanager
    def _started(self, choices: Sequence[Choice], model: ServedModel, record: RequestRecord) -> Iterator[ChunkBuffer]:
        """A task for each choice. Leaving with an error cancels them."""
        buffer = ChunkBuffer(_BUFFERED_CHUNKS, _STALL_SECONDS)
        prompt_cached = asyncio.Event()

        async def take_turn(choice: Choice) -> None:
            leading = choice is choices[0]
            if not leading:
                await prompt_cached.wait()  # the other choices find the prompt in the first one's cache
            async with self._turns:
                self._running += 1
                try:
                    await self._run(choice, self._rounds(choice, model, leading), record, buffer, prompt_cached)
                except FatalRequestError:
                    self._fatal.add(choice)
                    raise
                finally:
                    self._running -= 1

        def ended(task: asyncio.Task[None]) -> None:
            self._admitted -= 1
            if not task.cancelled() and (error := task.exception()):
                buffer.put(error)

        self._admitted += len(choices)
        tasks = [asyncio.create_task(take_turn(choice)) for choice in choices]
        for task in tasks:
            task.add_done_callback(ended)
        try:
            yield buffer
        except BaseException:
            for task in tasks:
                task.cancel()
            raise

    def _rounds(self, choice: Choice, model: ServedModel, leading: bool) -> AsyncGenerator[Round]:
        plan = self._planner.plan(model.target, choice.options.speculative_tokens)
        # Any replica may take it over that has what it needs, though the others may have more.
        model = replace(model, target=replace(model.target, features=choice.opening().target_features))
        drafter = DraftStream(self.services, choice, model.target)
        target = TargetStream(self.services, choice, model, leading=leading)
        return run_rounds(choice, plan, drafter, target)

    async def _run(
        self,
        choice: Choice,
        rounds: AsyncGenerator[Round],
        record: RequestRecord,
        buffer: ChunkBuffer,
        prompt_cached: asyncio.Event,
    ) -> None:
        queued, first_token = record.age(), None
        self.metrics.queue_time.observe(queued)
        async with aclosing(rounds):
            async for round in rounds:
                age, first = record.age(), first_token is None
                if first_token is None:
                    first_token = age
                    prompt_cached.set()
                self.metrics.record(round, first, age)
                if self._trace:
                    self._trace.record(round)
                buffer.put(round.chunk)
                if round.chunk.finish:
                    record.choice_finished(choice.name, round.chunk.finish, queued, first_token)
                elif buffer.full:
                    await buffer.room()

    def _require_room(self, choices: int) -> None:
        queued = self.options.front.max_num_queued
        if self._admitted + choices > self.options.services.max_num_seqs + queued:
            raise OverloadedError(f"the queue is full: it holds {queued} choices; try again later")
