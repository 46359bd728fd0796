"""The Draft gRPC service."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace

from draft_service.assignment import assigned
from draft_service.drafters.base.drafter import Drafter
from draft_service.mapping.servicer import MappingServicer
from draft_service.options import DraftOptions
from draft_service.selection import load_drafter
from draftwire.errors import OutOfStepError, require, require_at_most
from draftwire.hidden_states import HiddenStates
from draftwire.limits import MAX_SEQUENCE_TOKENS, MAX_VOCABULARY
from draftwire.process.reporting import Reporter
from draftwire.process.telemetry.request_ids import observed_stream
from draftwire.proposal import Ahead, Budget, Proposal
from draftwire.rpc.model_service import ModelServicer, read_open, serve_model
from draftwire.rpc.outbox import Outbox
from draftwire.rpc.serving import Context, GrpcServer, errors_as_status
from draftwire.sampling import Opening
from draftwire.tree import Path, validate_tokens
from draftwire.v1 import draft_pb2 as pb
from draftwire.v1 import draft_pb2_grpc
from draftwire.wire import common
from draftwire.wire import draft as wire

_FEATURES = frozenset({"prediction", "cache_salt"})


@dataclass(frozen=True)
class _Round:
    tokens: tuple[int, ...]
    budget: Budget
    ahead: Ahead | None
    arrived: float


class DraftServicer(ModelServicer[Drafter], draft_pb2_grpc.DraftServicer):
    service = "draftwire.v1.Draft"

    def add_to(self, server: GrpcServer) -> None:
        draft_pb2_grpc.add_DraftServicer_to_server(self, server.grpc)
        MappingServicer(lambda: self.model).add_to(server)
        self.carry_in_batches(server, self.Propose, pb.ProposeRequest)

    def problems(self) -> AsyncIterator[str] | None:
        watchdog = getattr(self.loaded, "watchdog", None)  # a drafter without a model has none
        return watchdog.problems() if watchdog else None

    async def Info(self, request: pb.DraftInfoRequest, context: Context) -> pb.DraftInfoResponse:
        async with errors_as_status(context):
            return wire.encode_info(
                replace(self.model.info, load=self.model.load(), features=_FEATURES | self.features)
            )

    async def Propose(self, requests: AsyncIterator[pb.ProposeRequest], context: Context) -> None:  # type: ignore[override]
        async with errors_as_status(context), observed_stream("Propose", context.invocation_metadata()):
            first: pb.ProposeOpen = await read_open(requests := aiter(requests))
            opening, vocab_size = (
                common.decode_opening(first.opening),
                first.vocab_size or self.model.info.model.vocab_size or MAX_VOCABULARY,
            )
            require(0 < vocab_size <= MAX_VOCABULARY, f"vocab_size must be from 1 to {MAX_VOCABULARY}")
            opening.validate(vocab_size)
            # Reading goes on while the drafter works, so that one that lags skips to the latest round.
            inbox = Outbox[_Round | HiddenStates]()
            reader = asyncio.create_task(self._read(requests, inbox, opening, vocab_size))
            reader.add_done_callback(lambda _: inbox.close())
            try:
                await self._answer(inbox, context, opening, vocab_size)
                await reader  # its error comes last, since gRPC loses a status that overtakes a reply
            finally:
                reader.cancel()

    async def _read(
        self,
        requests: AsyncIterator[pb.ProposeRequest],
        inbox: Outbox[_Round | HiddenStates],
        opening: Opening,
        vocab_size: int,
    ) -> None:
        info = self.model.info
        committed, states_end = len(opening.tokens), 0
        async for request in requests:
            if request.HasField("hidden_states"):
                states = common.decode_states(request.hidden_states)
                require(info.hidden_state_indices.taps, "this drafter reads no hidden states")
                states.validate(len(info.hidden_state_indices.taps), info.model.hidden_size)
                require(states_end <= states.start, "hidden states must come by ascending position")
                require((states_end := states.end) <= opening.max_length, "the hidden states go past max_length")
                inbox.put(states, len(states.data))
                continue
            require(request.HasField("round"), "only the first message may be an `open`, and none may be empty")
            require_at_most(MAX_SEQUENCE_TOKENS - committed, request.round.tokens, "the round", "tokens")
            tokens, budget = tuple(request.round.tokens), wire.decode_budget(request.round.budget)
            if (committed := committed + len(tokens)) != request.round.committed:
                raise OutOfStepError(
                    f"the round says that {request.round.committed} tokens are committed, not {committed}"
                )
            require(committed <= opening.max_length, "the committed tokens go past max_length")
            validate_tokens(tokens, vocab_size, "the round")
            budget.validate()
            if ahead := wire.decode_ahead(request.round.ahead) if request.round.HasField("ahead") else None:
                ahead.validate(vocab_size)
            inbox.put(_Round(tokens, budget, ahead, time.perf_counter()))

    async def _answer(
        self, inbox: Outbox[_Round | HiddenStates], context: Context, opening: Opening, vocab_size: int
    ) -> None:
        committed = len(opening.tokens)
        prepared: Mapping[Path, Proposal] = {}
        with closing(self.model.open(opening, vocab_size)) as drafting:
            await drafting.advance((), (), Budget())
            async for first in inbox:
                news = [first, *inbox.take_all()]
                states = [item for item in news if isinstance(item, HiddenStates)]
                rounds = [item for item in news if isinstance(item, _Round)]
                latest = rounds[-1] if rounds else _Round((), Budget(), None, 0.0)
                tokens = tuple(token for item in rounds for token in item.tokens)
                committed += len(tokens)
                asked, prepared = Budget() if tokens in prepared else latest.budget, {}
                proposal = await drafting.advance(tokens, states, asked.within(opening.max_length - committed))
                if asked:
                    await self._reply(context, {(): proposal}, committed, latest.arrived)
                # Another message means that the target has finished, and it is too late.
                if (ahead := latest.ahead) and not len(inbox):
                    left_ms = max(ahead.within_ms - 1e3 * (time.perf_counter() - latest.arrived), 1e-3)
                    prepared = await drafting.prepare(replace(ahead, within_ms=ahead.within_ms and left_ms))
                    await self._reply(context, prepared, committed, latest.arrived)

    async def _reply(
        self, context: Context, proposals: Mapping[Path, Proposal], committed: int, arrived: float
    ) -> None:
        elapsed_ms = 1e3 * (time.perf_counter() - arrived)
        self.metrics.record_round(elapsed_ms, sum(len(proposal.tree) for proposal in proposals.values()))
        for assumed, proposal in proposals.items():
            await context.write(wire.encode_proposal(proposal, committed, assumed, elapsed_ms))


async def serve_drafter(options: DraftOptions, reporter: Reporter) -> None:
    def load() -> Drafter:
        return assigned(load_drafter(options, reporter), options.target.target_model)

    await serve_model(
        DraftServicer(), load, options.model, options.listen, options.metrics_listen, options.server, reporter
    )
