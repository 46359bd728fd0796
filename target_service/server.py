"""The Target gRPC service."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from draftwire.errors import DraftwireError, OutOfStepError
from draftwire.hidden_states import HiddenStateIndices, HiddenStates, Rows
from draftwire.limits import MAX_VERIFY_BYTES, SUSPECT_RESULTS
from draftwire.process.reporting import Reporter
from draftwire.process.telemetry.request_ids import observed_stream
from draftwire.rpc.model_service import ModelServicer, read_open, serve_model
from draftwire.rpc.outbox import Outbox
from draftwire.rpc.serving import Context, GrpcServer, errors_as_status
from draftwire.tree import NO_TREE
from draftwire.v1 import target_pb2 as pb
from draftwire.v1 import target_pb2_grpc
from draftwire.verdict import Verdict
from draftwire.wire import common
from draftwire.wire import target as wire
from target_service.lead import Lead
from target_service.options import TargetOptions
from target_service.quarantine import Quarantine

if TYPE_CHECKING:
    from target_service.target import Target
    from target_service.verification import Verification

_STATES_GRACE_SECONDS = 0.5  # how long a finished round's tokens wait behind the prompt's hidden states
_SUSPECT_SECONDS = 10.0  # how long new sequences may be held up for a round that has not come


class TargetServicer(ModelServicer["Target"], target_pb2_grpc.TargetServicer):
    service = "draftwire.v1.Target"
    max_message_bytes = MAX_VERIFY_BYTES

    def __init__(self) -> None:
        super().__init__()
        self.features |= {"lead"}
        self._quarantine = Quarantine()

    def problems(self) -> AsyncIterator[str]:
        return self.model.watchdog.problems()

    def add_to(self, server: GrpcServer) -> None:
        target_pb2_grpc.add_TargetServicer_to_server(self, server.grpc)
        self.carry_in_batches(server, self.Verify, pb.VerifyRequest)

    async def Info(self, request: pb.TargetInfoRequest, context: Context) -> pb.TargetInfoResponse:
        async with errors_as_status(context):
            info = self.model.info()
            return wire.encode_info(replace(info, features=info.features | self.features))

    async def GetTokenizer(self, request: pb.GetTokenizerRequest, context: Context) -> None:  # type: ignore[override]
        async with errors_as_status(context):
            for part in wire.encode_tokenizer(self.model.tokenizer):
                await context.write(part)

    async def Verify(self, requests: AsyncIterator[pb.VerifyRequest], context: Context) -> None:  # type: ignore[override]
        async with errors_as_status(context), observed_stream("Verify", context.invocation_metadata()):
            first: pb.VerifyOpen = await read_open(requests := aiter(requests))
            if first.output_fingerprint not in ("", self.model.info().output_fingerprint):
                raise OutOfStepError("this target is not the one that the sequence began on, and would change its text")
            opening = common.decode_opening(first.opening)
            with ExitStack() as cleanup:
                async with self._first_round(first.suspect, requests, context) as request:
                    verification = cleanup.enter_context(closing(await self.model.open(opening)))
                    if request is None:
                        return
                    await self._answer(verification, request, context, names_tree=first.leads)
                    if first.leads and first.suspect:
                        await self._retrace(verification, request, context)
                if first.leads:
                    await self._lead(verification, request, requests, context)
                    return
                async for request in requests:
                    await self._answer(verification, request, context)

    @asynccontextmanager
    async def _first_round(
        self, suspect: bool, requests: AsyncIterator[pb.VerifyRequest], context: Context
    ) -> AsyncIterator[pb.VerifyRequest | None]:
        if not suspect:
            request = await anext(requests, None)
            async with self._quarantine.with_others():
                yield request
            return
        async with self._quarantine.alone():
            self.model.watchdog.require_working()  # or this suspect would be blamed for what the last one did
            await context.write(pb.VerifyResponse(admitted=True))
            try:
                request = await asyncio.wait_for(anext(requests, None), _SUSPECT_SECONDS)
            except TimeoutError:
                raise OutOfStepError("a suspect's first round did not come in time") from None
            yield request

    async def _answer(
        self, verification: "Verification", request: pb.VerifyRequest, context: Context, names_tree: bool = False
    ) -> None:
        committed, tree, indices, _ = wire.decode_round(request)
        async with self._blaming_the_model():
            verdict = await _verify(partial(verification.round, committed, tree, indices), indices, context)
        tree = verdict.tree or tree
        self.metrics.record_round(verdict.queue_ms + verdict.compute_ms, len(tree))
        for part in wire.encode_prompt_logprobs(verdict):
            await context.write(pb.VerifyResponse(prompt_logprobs=part))
        await context.write(wire.encode_result(replace(verdict, tree=tree) if names_tree else verdict))

    async def _retrace(self, verification: "Verification", first: pb.VerifyRequest, context: Context) -> None:
        """Run the passes that a suspect's last target may have begun beyond its last result."""
        _, _, indices, _ = wire.decode_round(first)
        for _ in range(SUSPECT_RESULTS - 1):
            if not verification.finished:
                plain = wire.encode_round(len(verification.tokens), NO_TREE, indices, 0)
                await self._answer(verification, plain, context, names_tree=True)

    async def _lead(
        self,
        verification: "Verification",
        first: pb.VerifyRequest,
        requests: AsyncIterator[pb.VerifyRequest],
        context: Context,
    ) -> None:
        lead, verdicts = Lead(verification), Outbox[Verdict]()
        lead.steer(*wire.decode_round(first))

        async def steer() -> None:
            async for request in requests:
                lead.steer(*wire.decode_round(request))

        async def run() -> None:
            async with self._blaming_the_model():
                await lead.run(verdicts.put)

        tasks = [asyncio.create_task(steer()), asyncio.create_task(run())]
        for task in tasks:
            task.add_done_callback(lambda _: verdicts.close())
        try:
            async for verdict in verdicts:
                self.metrics.record_round(verdict.queue_ms + verdict.compute_ms, len(verdict.tree or ()))
                await context.write(wire.encode_result(verdict))
            for task in filter(asyncio.Task.done, tasks):
                task.result()  # its error comes last, since gRPC loses a status that overtakes a message
        finally:
            for task in tasks:
                task.cancel()

    @asynccontextmanager
    async def _blaming_the_model(self) -> AsyncIterator[None]:
        """If the model is the cause of an error, another replica can finish the request."""
        try:
            yield
        except DraftwireError as error:
            if error.status == "INTERNAL":
                await self.model.watchdog.trial()
                self.model.watchdog.require_working()
            raise


async def _verify(run: Callable[..., Awaitable[Verdict]], indices: HiddenStateIndices, context: Context) -> Verdict:
    """Run one round, and meanwhile send whatever hidden states its prefill yields."""
    if indices.rows != Rows.ALL:
        return await run(lambda states: None)

    loop, outbox = asyncio.get_running_loop(), Outbox[HiddenStates]()
    give_up_at = float("inf")

    async def send() -> None:
        async for states in outbox:
            if time.monotonic() < give_up_at:
                await context.write(pb.VerifyResponse(hidden_states=common.encode_states(states)))

    sender = asyncio.create_task(send())
    try:
        return await run(lambda states: loop.call_soon_threadsafe(outbox.put, states, len(states.data)))
    except asyncio.CancelledError:
        sender.cancel()
        raise
    finally:
        give_up_at = time.monotonic() + _STATES_GRACE_SECONDS
        outbox.close()
        await sender  # also before an error, since gRPC loses a status that overtakes a message


async def serve_target(options: TargetOptions, reporter: Reporter) -> None:
    def load() -> "Target":
        from target_service.target import Target  # imports torch, which takes seconds: the port is bound first

        return Target(options, reporter.progress)

    name = (*options.served_names(), options.model)[0]
    await serve_model(TargetServicer(), load, name, options.listen, options.metrics_listen, options.server, reporter)
