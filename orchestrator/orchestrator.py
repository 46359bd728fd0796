"""Takes requests from either API, and admits each to the model that it names."""

import asyncio
import json
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial

from draftwire.errors import FatalRequestError, OverloadedError
from draftwire.generation import Chunk, Prompt, Request, ServerInfo
from draftwire.info import ModelInfo
from draftwire.process.telemetry.spans import Span
from draftwire.verification import PassResult
from orchestrator.choice import Choice, Round
from orchestrator.defaults import RequestDefaults
from orchestrator.fatal_requests import FatalRequests
from orchestrator.images.measuring import with_measured_images
from orchestrator.metrics import OrchestratorMetrics
from orchestrator.openings import open_choices
from orchestrator.options import OrchestratorOptions
from orchestrator.planning.planner import SpeedupEstimate
from orchestrator.replicas.identities import ServedModel
from orchestrator.replicas.overview import combined, describe_drafters, describe_targets, want_of_drafter
from orchestrator.replicas.services import Services
from orchestrator.request_record import RequestRecord
from orchestrator.request_run import RequestRun
from orchestrator.rounds.dispatch import Dispatcher, ModelReplacedError, check_shape
from orchestrator.rounds.sequence import RunningSequence
from orchestrator.rounds.timing import RoundTime
from orchestrator.trace import Trace
from orchestrator.turns import Turns

_ADMISSION_SECONDS = 2.0  # a new request waits this long for a target, which covers a replica that is being rechecked


class Orchestrator:
    def __init__(self, options: OrchestratorOptions) -> None:
        rounds = options.rounds
        self.options = options
        self.ready = False
        self._defaults = RequestDefaults(rounds, options.front.seed)
        self.services = Services(
            options.services,
            make_vocabulary=self._defaults.vocabulary,
            default_names=options.front.model_names(),
            supervised=options.server.supervised,
            check=partial(check_shape, rounds),
        )
        self._dispatcher = Dispatcher(self.services, rounds, self._observe_pass)
        self.metrics = OrchestratorMetrics(self._listed, self._describe)
        self._fatal = FatalRequests()
        self._media_hosts = options.front.media_hosts()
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

    async def measure_images(self, prompt: Prompt, model: ServedModel) -> Prompt:
        """The prompt, ready to be tokenized for this model."""
        return await with_measured_images(prompt, model, self.services.targets_for(model), self._media_hosts)

    async def generate(
        self,
        requests: Sequence[Request],
        name: str = "",
        on_model: Callable[[str], None] = lambda name: None,
        span: Span | None = None,
        on_admitted: Callable[[bool], None] = lambda may_be_refused: None,
    ) -> AsyncGenerator[Chunk]:
        """The chunks of all the choices, numbered across the requests, as they come. Closing this cancels them.

        All come from the model that the first request names, and `on_model` is told the name for the reply.
        `on_admitted` is called once nothing but the target can refuse them, as it may a grammar or an image.
        """
        requests = list(map(self._defaults.apply, requests))
        model_name = self.require_model(requests[0].model).name
        record = RequestRecord(name, model_name, self.metrics.of(model_name), span)
        turns = self._turns[model_name]
        while True:
            self._require_room(turns, 1)
            model = await self.services.require_target(model_name, _ADMISSION_SECONDS)
            on_model(model.name)
            requests = [replace(each, prompt=await self.measure_images(each.prompt, model)) for each in requests]
            choices = await asyncio.to_thread(self._open, requests, record, model)
            self._require_room(turns, len(choices))
            on_admitted(any(choice.options.image_files or choice.opening().constrained for choice in choices))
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
        estimate = self._dispatcher.estimate(model) if model and not no_drafter else SpeedupEstimate(None, no_drafter)
        return ServerInfo(
            model=replace(model.target.model, name=name) if model else ModelInfo(),
            names=names,
            has_chat_template=bool(model and model.vocabulary.templates),
            targets=describe_targets(services, model),
            drafters=describe_drafters(services, model),
            running=turns.running,
            waiting=turns.admitted - turns.running,
            acceptance=metrics.acceptance,
            accepted_by_position=metrics.accepted_by_position(),
            generated_tokens=metrics.generated_tokens,
            speedup=estimate.speedup,
            resting=estimate.resting,
            target_failovers=services.targets.failovers[name],
            draft_failovers=services.drafters.failovers[name],
        )

    def _open(self, requests: Sequence[Request], record: RequestRecord, model: ServedModel) -> list[Choice]:
        requests = [_scoped(request, model, self.options.front.cache_scope) for request in requests]
        choices = open_choices(requests, record.name, model.vocabulary, model.target.model, metadata=record.metadata)
        for choice in choices:
            self._fatal.check(choice)
        return choices

    def _observe_pass(self, sequences: Sequence[RunningSequence | None], result: PassResult, times: RoundTime) -> None:
        if sequence := next(filter(None, sequences), None):
            self.metrics.of(sequence.model.name).record_pass(result, times)
        if self._trace:
            self._trace.record(sequences, result, times)

    async def _rounds(self, model: ServedModel, first: Choice, choice: Choice) -> AsyncGenerator[Sequence[Round]]:
        try:
            async with aclosing(self._dispatcher.rounds(choice, model, leading=choice is first)) as groups:
                async for rounds in groups:
                    yield rounds
        except FatalRequestError:
            self._fatal.add(choice)
            raise

    def _require_room(self, turns: Turns, choices: int) -> None:
        queued = self.options.front.max_num_queued
        if turns.admitted + choices > turns.total + queued:
            raise OverloadedError(f"the queue is full: it holds {queued} choices; try again later")


def _scoped(request: Request, model: ServedModel, width: str) -> Request:
    """With its whole scope as its `cache_salt`. `width` is --cache-scope.

    A cache hit can be seen from outside, so it would confirm one client's guess at another's text.
    The model is part of it, since a drafter may work for several, whose token ids and hidden states differ.
    """
    sharers = {"user": (request.client, request.user), "client": (request.client,), "server": ()}[width]
    salt = json.dumps([model.target.output_fingerprint, sharers, request.cache_salt])
    return replace(request, cache_salt=salt)
