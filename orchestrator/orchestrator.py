"""Takes requests from either API, and admits each to the model that it names."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial

from draftwire.errors import FatalRequestError, OverloadedError
from draftwire.generation import FEATURES, Chunk, Request, ServerInfo
from draftwire.info import ModelInfo
from draftwire.process.telemetry.spans import Span
from orchestrator.choice import Choice
from orchestrator.fatal_requests import FatalRequests
from orchestrator.loop import run_rounds
from orchestrator.metrics import OrchestratorMetrics
from orchestrator.openings import open_choices
from orchestrator.options import OrchestratorOptions
from orchestrator.planning.outlook import Outlook
from orchestrator.planning.planner import Planner
from orchestrator.replicas.identities import ServedModel
from orchestrator.replicas.overview import combined, describe_drafters, describe_targets, want_of_drafter
from orchestrator.replicas.services import Services
from orchestrator.request_record import RequestRecord
from orchestrator.request_run import RequestRun
from orchestrator.round import Round
from orchestrator.scopes import scoped
from orchestrator.streams.draft_stream import DraftStream
from orchestrator.streams.target_stream import ModelReplacedError, TargetStream
from orchestrator.text.chat.chat_template import read_template
from orchestrator.text.parsing.forms import Parsers
from orchestrator.trace import Trace
from orchestrator.turns import Turns

_ADMISSION_SECONDS = 2.0  # a new request waits this long for a target, which covers a replica that is being rechecked


class Orchestrator:
    def __init__(self, options: OrchestratorOptions) -> None:
        rounds = options.rounds
        self.options = options
        self.ready = False
        self._planner = Planner(rounds)
        self.services = Services(
            options.services,
            chat_template=rounds.chat_template and read_template(rounds.chat_template),
            parsers=Parsers(rounds.reasoning_parser, rounds.tool_call_parser),
            default_names=options.front.model_names(),
            supervised=options.server.supervised,
            check=self._planner.check,
        )
        self.metrics = OrchestratorMetrics(self._listed, self._describe)
        self._fatal = FatalRequests()
        self._trace = Trace(rounds.trace) if rounds.trace else None
        # For each model, so that one's backlog shuts out no other.
        self._turns = defaultdict[str, Turns](lambda: Turns(options.services.max_num_seqs))

    @property
    def healthy(self) -> bool:
        return self.ready and bool(self.services.targets.usable())

    @property
    def model_name(self) -> str:
        """Of all its models, for a log line."""
        return ", ".join(self._listed())

    def model_names(self) -> list[str]:
        """Every name that a request may give."""
        return list(dict.fromkeys(name for names in self.services.require_models().values() for name in names))

    def require_model(self, name: str | None) -> ServedModel:
        """The one that answers a client who asks for `name`. Its targets may be down."""
        return self.services.model(name)

    async def start(self) -> None:
        await self.services.started()
        self.ready = True

    def info(self) -> ServerInfo:
        return combined([self._describe(name) for name in self._listed()])

    async def generate(
        self,
        requests: Sequence[Request],
        name: str = "",
        on_model: Callable[[str], None] = lambda name: None,
        span: Span | None = None,
        on_admitted: Callable[[bool], None] = lambda has_grammar: None,
    ) -> AsyncGenerator[Chunk]:
        """The chunks of all the choices, numbered across the requests, as they come. Closing this cancels them.

        All come from the model that the first request names, and `on_model` is told the name for the reply.
        `on_admitted` is called once nothing but the target can refuse them.
        """
        model_name = self.require_model(requests[0].model).name
        record = RequestRecord(name, model_name, self.metrics.of(model_name), span, self._trace)
        turns = self._turns[model_name]
        while True:
            self._require_room(turns, 1)
            model = await self.services.require_target(model_name, _ADMISSION_SECONDS)
            on_model(model.name)
            choices = await asyncio.to_thread(self._open, requests, record, model)
            self._require_room(turns, len(choices))
            on_admitted(any(choice.opening().constrained for choice in choices))
            run = RequestRun(choices, turns, record, partial(self._rounds, model, choices[0]))
            with suppress(ModelReplacedError):
                async with aclosing(run.chunks()) as chunks:
                    async for chunk in chunks:
                        yield chunk
                record.finished()
                return

    def close(self) -> None:
        if self._trace:
            self._trace.close()

    def _listed(self) -> list[str]:
        """Until a target has answered, the replicas and the metrics go under the name that it will have, or none."""
        return list(self.services.identities.models()) or self.options.front.model_names()[:1] or [""]

    def _describe(self, name: str) -> ServerInfo:
        services, turns, metrics = self.services, self._turns[name], self.metrics.of(name)
        names = services.identities.models().get(name, ())
        model = services.model(name) if names else None
        no_drafter = want_of_drafter(services, model)
        outlook = self._planner.outlook(model.target) if model and not no_drafter else Outlook(None, no_drafter)
        return ServerInfo(
            model=replace(model.target.model, name=name) if model else ModelInfo(),
            names=names,
            has_chat_template=bool(model and model.vocabulary.templates),
            targets=describe_targets(services, model),
            drafters=describe_drafters(services, model),
            running=turns.running,
            waiting=turns.admitted - turns.running,
            acceptance=metrics.acceptance,
            generated_tokens=metrics.generated_tokens,
            features=FEATURES,
            speedup=outlook.speedup,
            resting=outlook.resting,
            target_failovers=services.targets.failovers[name],
            draft_failovers=services.drafters.failovers[name],
        )

    def _open(self, requests: Sequence[Request], record: RequestRecord, model: ServedModel) -> list[Choice]:
        requests = [scoped(request, model, self.options.front.cache_scope) for request in requests]
        choices = open_choices(requests, record.name, model.vocabulary, model.target.model, metadata=record.metadata)
        for choice in choices:
            self._fatal.check(choice)
        return choices

    async def _rounds(self, model: ServedModel, first: Choice, choice: Choice) -> AsyncGenerator[Round]:
        plan = self._planner.plan(model.target, choice.options.speculative_tokens)
        drafter = DraftStream(self.services, choice, model)
        target = TargetStream(self.services, choice, model, leading=choice is first)
        try:
            async with aclosing(run_rounds(choice, plan, drafter, target)) as rounds:
                async for round in rounds:
                    yield round
        except FatalRequestError:
            self._fatal.add(choice)
            raise

    def _require_room(self, turns: Turns, choices: int) -> None:
        queued = self.options.front.max_num_queued
        if turns.admitted + choices > turns.total + queued:
            raise OverloadedError(f"the queue is full: it holds {queued} choices; try again later")
